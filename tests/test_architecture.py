"""The shape of the code, as docs/architecture.md describes it."""

import ast
import inspect
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, classes, fit, model, network
from torch.utils.data import DataLoader, TensorDataset

import fitkit

LAYERS = [
    {"_utils"},
    {"outcome", "diagnosis"},
    {"history"},
    {"data"},
    {"objectives"},
    {"optim"},
    {"config"},
    {"saving"},
    {"engine"},
    {"accel"},
    {"display"},
    {"callbacks"},
    {"lr_search", "row_scores", "data_facts", "model_state"},
    {"inference"},
    {"model"},
    {"ensemble"},
    {"experiments"},
    {"sklearn"},
    {"__init__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
PACKAGE = ROOT / "fitkit"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}


def place_of(path):
    return path.parts[0].removesuffix(".py")


def imports_of(node):
    """The parts of fitkit that some code imports when it runs, as `engine.loop.FitLoop`."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return set()
    names = set()
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "a relative import would get past these tests"
        names = {f"{node.module}.{alias.name}" for alias in node.names}
    elif isinstance(node, ast.Import):
        names = {alias.name for alias in node.names}
    own = {name.removeprefix("fitkit.") for name in names if name.startswith("fitkit.")}
    return own.union(*map(imports_of, ast.iter_child_nodes(node)))


IMPORTS = {(place_of(path), name) for path, tree in TREES.items() for name in imports_of(tree)}
BETWEEN_PLACES = {(place, name.partition(".")[0]) for place, name in IMPORTS}


def test_imports_point_down():
    assert {pair for pair in BETWEEN_PLACES if HEIGHT[pair[1]] > HEIGHT[pair[0]]} == {("history", "display")}


def test_only_the_facade_imports_the_shortcuts():
    assert {place for place, imported in BETWEEN_PLACES if imported == "accel"} == {
        "accel",
        "experiments",
        "inference",
        "model",
    }


@pytest.mark.parametrize(("fast", "is_plain"), [(False, True), (True, False)])
def test_the_plain_library_runs_no_shortcut(fast, is_plain):
    files, data = set(), classes(600)
    fitted = model(network(0.2), metrics=["accuracy"], fast=fast)
    sys.setprofile(lambda frame, event, _: files.add(Path(frame.f_code.co_filename)))
    try:
        fit(fitted, DataLoader(TensorDataset(*data), 200), data, 2)
        fitted.evaluate(data), fitted.predict(data[0])
    finally:
        sys.setprofile(None)
    shortcuts = {path.stem for path in files if path.parent == PACKAGE / "accel"}
    assert shortcuts.isdisjoint({"step", "fused", "inference", "loaders", "trace_cache", "guards"}) is is_plain


def test_the_engine_stays_short():
    assert sum(len(path.read_text("utf-8").splitlines()) for path in (PACKAGE / "engine").glob("*.py")) <= 1600


def test_built_in_callbacks_use_only_what_users_have():
    from_engine = {name for place, name in IMPORTS if place in ("callbacks", "display") and name.startswith("engine")}
    assert {name.rpartition(".")[2] for name in from_engine} <= set(fitkit.__all__)
    for path, tree in TREES.items():
        for node in ast.walk(tree) if place_of(path) in ("callbacks", "display") else ():
            if isinstance(node, ast.Attribute) and re.fullmatch(r"_[a-z].*", node.attr):
                assert ast.unparse(node.value) == "self", f"{path} reaches for {ast.unparse(node)}"


def test_every_class_says_what_it_is_for():
    definitions = [(path, node) for path, tree in TREES.items() for node in ast.walk(tree)]
    classes = [(path, node) for path, node in definitions if isinstance(node, ast.ClassDef)]
    assert classes and not [f"{path}: {node.name}" for path, node in classes if not ast.get_docstring(node)]


def test_no_public_argument_is_of_any_type():
    untyped = []
    for name in fitkit.__all__:
        public = getattr(fitkit, name)
        members = vars(public).items() if inspect.isclass(public) else [(name, public)]
        for member, function in members:
            if inspect.isfunction(function) and (member == "__init__" or not member.startswith("_")):
                arguments = inspect.signature(function).parameters.values()
                untyped += [f"{name}.{member}({each})" for each in arguments if str(each.annotation) == "typing.Any"]
    assert not untyped and fitkit.Callback.__annotations__["model"] == "Model"
