import ast

from support import ROOT

LAYERS = [
    {"_utils"},
    {"data", "history", "diagnosis", "outcome"},
    {"objectives", "optim"},
    {"engine", "accel"},
    {"display"},
    {"callbacks"},
    {"model", "lr_search"},
    {"sklearn", "experiments"},
    {"__init__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def test_imports_point_down():
    upward = set()
    for path in (ROOT / "fitkit").rglob("*.py"):
        place = path.relative_to(ROOT / "fitkit").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "fitkit":
                imported = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward |= {(place, name) for name in imported if HEIGHT[name] > HEIGHT[place]}
    assert upward == {("history", "display"), ("engine", "model")}  # the second only for a type
