"""Finds the operator that last changed the values of a tensor, such as a final softmax."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fitkit._utils import private
from fitkit.data.batch import leaves

# Operators are named in lower case, without underscores. These keep logits as logits, and probabilities as such.
REARRANGING = frozenset(
    "view unsafeview reshape reshapealias squeeze unsqueeze permute transpose t expand select slice index "  # noqa: SIM905
    "indexselect clone tocopy alias detach split splitwithsizes unbind mean cat stack clamp clampmin clampmax".split()
)
_SCALING = ("mul", "div", "nativedropout")  # scaling by a constant or a mask cannot produce log-probabilities


class LastOperators(private.DispatchMode):
    """Records the operator that made each tensor, for passes that build no autograd graph."""

    def __init__(self) -> None:
        super().__init__()
        self.made_by = WeakIdKeyDictionary()

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        name = plain_name(operator.__name__.partition(".")[0])
        tensors = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
        rest = tensors[1:]
        is_bias = name == "add" and any(isinstance(other, nn.Parameter) for other in rest)
        is_scaled = name in _SCALING and not any(other.ndim for other in rest)
        if tensors and (name in REARRANGING or is_bias or is_scaled):
            name = "scaled " * is_scaled + self.made_by.get(tensors[0], "")
        for tensor in leaves(result):
            if isinstance(tensor, Tensor):
                self.made_by[tensor] = name
        return result


@contextmanager
def finding_last_operators() -> Iterator[Callable[[Tensor], str]]:
    """Wrap a forward pass, and yield a function that names the last operator to change an output's values."""
    if torch.is_grad_enabled():
        yield _last_in_graph
        return
    watch = LastOperators()
    with torch.compiler.set_stance("force_eager"), watch:
        yield lambda output: watch.made_by.get(output, "")


def _last_in_graph(output: Tensor) -> str:
    node, prefix = output.grad_fn, ""
    while node is not None:
        name = operator_of(node)
        sources = [source for source, _ in node.next_functions]
        is_bias = name == "add" and hasattr(sources[1], "variable")
        if name in _SCALING and not any(sources[1:]):
            prefix = "scaled "
        elif name not in REARRANGING and not is_bias:
            return prefix + name
        node = sources[0]
    return ""


def operator_of(node: Any) -> str:
    return plain_name(re.sub(r"Backward\d*$", "", node.name()))


def plain_name(name: str) -> str:
    return name.lower().replace("_", "")
