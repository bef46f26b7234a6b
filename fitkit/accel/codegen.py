"""Turning a recording into a Python function with one line for each node.

A loop over the nodes would spend longer on finding their arguments than on the operators themselves.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fitkit._utils import private
from fitkit.accel.recording import Node, Recording, Value, replace_values, values_in

aten = torch.ops.aten
# torch's own functions for these operators parse their arguments faster than `torch.ops` does.
_BINDINGS: dict[object, Callable[..., Any]] = {
    **dict.fromkeys([aten.addmm.default, aten.addmm.out], torch.addmm),
    **dict.fromkeys([aten.mm.default, aten.mm.out], torch.mm),
    **dict.fromkeys([aten.bmm.default, aten.bmm.out], torch.bmm),
    **dict.fromkeys([aten.mul.Tensor, aten.mul.out], torch.mul),
    **dict.fromkeys([aten.add.Tensor, aten.add.out], torch.add),
    **dict.fromkeys([aten.sum.dim_IntList, aten.sum.IntList_out], torch.sum),
    aten.relu.default: torch.relu,
    aten.relu_.default: torch.relu_,
    aten.t.default: torch.t,
    aten.view.default: Tensor.view,
    aten.transpose.int: torch.transpose,
    aten.native_layer_norm.default: torch.native_layer_norm,
    aten.native_batch_norm.default: torch.native_batch_norm,
    **private.SOFTMAX_BINDINGS,
}


def as_function(recording: Recording, context: Callable[[], object] = private.below_autograd) -> Callable[..., Any]:
    """A function of the recording's inputs. A list of constants in its output is the same list in every call."""
    names = _Names()
    parameters = ", ".join(map(names.of, recording.inputs))
    lines = [f"return {names.of(recording.output)}"]
    needed = set(values_in(recording.output))
    for node in reversed(recording.nodes):
        variables = [value for value in (*node.reads, *values_in(node.results)) if value.constant is None]
        if finished := [value for value in dict.fromkeys(variables) if value not in needed]:
            lines.append(f"del {', '.join(map(names.of, finished))}")  # frees memory as early as autograd would
        needed.update(variables)
        lines.append(_line(node, names))
    header = f"def replay({parameters}):\n    with {names.of(context)}():"
    source = "\n        ".join([header, *reversed(lines)])
    exec(compile(source, "<fitkit recording>", "exec"), names.scope)
    function: Callable[..., Any] = names.scope.pop("replay")  # left there, it would form a reference cycle
    return function


class _Names:
    """Writes values and arguments as Python, and keeps the objects that this source refers to."""

    def __init__(self) -> None:
        self.scope: dict[str, Any] = {}
        self._variables: dict[Value, str] = {}

    def of(self, tree: object) -> str:
        if isinstance(tree, Value) and tree.constant is None:
            return self._variables.setdefault(tree, f"v{len(self._variables)}")
        if isinstance(tree, dict):
            return f"{{{', '.join(f'{self.of(key)}: {self.of(item)}' for key, item in tree.items())}}}"
        if isinstance(tree, list | tuple) and any(value.constant is None for value in values_in(tree)):
            items = "".join(f"{self.of(item)}, " for item in tree)
            maker = self.of(tree._make) if hasattr(tree, "_make") else ""
            return f"[{items}]" if isinstance(tree, list) else f"{maker}(({items}))"
        name = f"c{len(self.scope)}"
        self.scope[name] = replace_values(tree, lambda value: value.constant)
        return name

    def of_results(self, results: object) -> str:
        if isinstance(results, list):
            return f"[{', '.join(map(self.of_results, results))}]"
        return "_" if results is None else self.of(results)


def _line(node: Node, names: _Names) -> str:
    is_bindable = node.operator in _BINDINGS and isinstance(node.args[0], Value)
    function = node.kernel or (_BINDINGS[node.operator] if is_bindable else private.entry_point(node.operator))
    arguments = [*map(names.of, node.args), *(f"{name}={names.of(value)}" for name, value in node.kwargs.items())]
    call = f"{names.of(function)}({', '.join(arguments)})"
    return f"{names.of_results(node.results)} = {call}" if values_in(node.results) else call
