"""Converts a module's outputs to probabilities, classes or the user's units, according to each output's head."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from fitkit.data.batch import map_leaves, map_tensors, parts_of
from fitkit.data.preprocessing.labels import LabelEncoder
from fitkit.data.preprocessing.scaling import Scaler
from fitkit.objectives.head import Head
from fitkit.objectives.heads import SOLE_OUTPUT, Heads

E = TypeVar("E")


def probabilities(heads: Heads, output: Any) -> Any:
    return _read_each(heads, output, lambda head, part: head.spec.probabilities(part, _axis(head, part)))


def classes(heads: Heads, threshold: float | None, output: Any) -> Any:
    return _read_each(heads, output, lambda head, part: head.spec.classes(part, _axis(head, part), threshold))


def for_averaging(heads: Heads, output: Any) -> Any:
    """Convert classification outputs to probabilities, and leave the others unchanged."""
    return probabilities(heads, output) if has_classes(heads) else output


def outputs_for(heads: Heads, averaged: Any) -> Any:
    """The reverse of `for_averaging`."""
    if not has_classes(heads):
        return averaged
    return _read_each(heads, averaged, lambda head, part: head.spec.outputs_for(part, head.spec.is_binary(part)))


def in_users_units(heads: Heads, output: Any, are_targets: bool = False) -> Any:
    if are_targets and heads.encoders and isinstance(output, tuple | Mapping) and heads.are_several(output):
        output = heads.targets_for_metrics(output)  # under the names of their outputs
    return _decode_each(
        heads, output, Scaler, lambda s, part: map_tensors(partial(s.restore, are_targets=are_targets), part)
    )


def in_models_units(heads: Heads, output: Any) -> Any:
    return _decode_each(heads, output, Scaler, lambda scaler, part: map_tensors(scaler.standardize, part))


def has_classes(heads: Heads) -> bool:
    return any(head.spec.outputs for head in heads.by_name.values())


def as_text(heads: Heads, classes: Any) -> Any:
    return _decode_each(heads, classes, LabelEncoder, lambda labels, part: map_leaves(labels.decode, part))


def _decode_each(heads: Heads, output: Any, kind: type[E], decode: Callable[[E, Any], Any]) -> Any:
    encoders = {name: each for name, each in heads.encoders.items() if isinstance(each, kind)}
    if not encoders:
        return output
    if SOLE_OUTPUT in encoders or not (parts := parts_of(output, encoders)):
        return decode(next(iter(encoders.values())), output)
    return _like(output, [decode(encoders[name], part) if name in encoders else part for name, part in parts.items()])


def _like(output: Any, parts: Iterable[Any]) -> Any:
    if isinstance(output, Mapping):
        return dict(zip(output, parts, strict=True))
    return getattr(output, "_make", type(output))(parts)


def _axis(head: Head, output: Tensor) -> int:
    return head.spec.axis_without_targets(output, head.declared.width) if head.spec.outputs else 1


def _read_each(heads: Heads, output: Any, read: Callable[[Head, Tensor], Tensor]) -> Any:
    """Apply `read` to each classification output and leave the others unchanged. If there is none, apply it to all."""
    if isinstance(output, Tensor):
        return read(heads.by_name.get("logits") or next(iter(heads.by_name.values())), output)
    parts = parts_of(output, heads.by_name.keys() - {SOLE_OUTPUT})
    of_parts = {name: heads[name] if heads[name].spec.outputs else heads.sole or heads[name] for name in parts}
    for name in [name for name, head in of_parts.items() if head.spec.outputs] or of_parts:
        parts[name] = map_tensors(partial(read, of_parts[name]), parts[name])
    return _like(output, parts.values())
