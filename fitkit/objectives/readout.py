"""Outputs as probabilities or classes, each read as its head says."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from fitkit.data.batch import map_tensors, parts_of
from fitkit.objectives.head import Head
from fitkit.objectives.heads import SOLE_OUTPUT, Heads


def probabilities(heads: Heads, output: Any) -> Any:
    return _read_each(heads, output, lambda head, part: head.spec.probabilities(part, _axis(head, part)))


def classes(heads: Heads, threshold: float | None, output: Any) -> Any:
    return _read_each(heads, output, lambda head, part: head.spec.classes(part, _axis(head, part), threshold))


def _axis(head: Head, output: Tensor) -> int:
    return head.spec.axis_without_targets(output, head.declared.width) if head.spec.outputs else 1


def _read_each(heads: Heads, output: Any, read: Callable[[Head, Tensor], Tensor]) -> Any:
    """Beside an output of classes, one that is of values or has no loss stays as it is."""
    if isinstance(output, Tensor):
        return read(heads.by_name.get("logits") or next(iter(heads.by_name.values())), output)
    parts = parts_of(output, heads.by_name.keys() - {SOLE_OUTPUT})
    of_parts = {name: heads[name] if heads[name].spec.outputs else heads.sole or heads[name] for name in parts}
    for name in [name for name, head in of_parts.items() if head.spec.outputs] or of_parts:
        parts[name] = map_tensors(partial(read, of_parts[name]), parts[name])
    if isinstance(output, Mapping):
        return dict(zip(output, parts.values(), strict=True))
    return getattr(output, "_make", type(output))(parts.values())
