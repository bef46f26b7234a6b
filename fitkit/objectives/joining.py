"""Joins the outputs and targets of many batches for the metrics."""

from collections.abc import Mapping
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fitkit.data.batch import leaves, map_tensors, with_leaves
from fitkit.objectives.outputs import OutputSpec

Pair = tuple[Any, Any]  # outputs and their targets


def joined_runs(pairs: list[Pair]) -> list[Pair]:
    """Concatenate each run of consecutive batches whose shapes match, and widen 16-bit floats to float32."""
    if len(pairs) == 1:
        return [_joined(pairs)]
    return [_joined(list(alike)) for _, alike in groupby(pairs, key=_trailing_shapes)]


def joined_pass(name: str, pairs: list[Pair], spec: OutputSpec | None) -> Pair:
    """Join all batches for the metric `name`. Sequences of different lengths are padded or put end to end."""
    if spec and len(set(map(_trailing_shapes, pairs))) > 1 and all(isinstance(p, Tensor) for p in chain(*pairs)):
        if spec.kind == "classes" and spec.ignore_index is not None:
            sizes = [max(column) for column in zip(*(output.shape[1:] for output, _ in pairs), strict=True)]
            pairs = [_padded(spec, output, target, sizes) for output, target in pairs]
        elif spec.kind != "classes" and spec.kind is not None and not spec.shift:
            last = pairs[0][0].shape[-1:] if len({output.shape[-1] for output, _ in pairs}) == 1 else ()
            pairs = [(output.reshape(-1, *last), target.reshape(-1, *last)) for output, target in pairs]
    outputs, targets = zip(*pairs, strict=True)
    try:
        return _concatenated(list(outputs), is_output=True), _concatenated(list(targets), is_output=False)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"The metric {name!r} sees a whole pass at once, but its batches cannot be joined: {error}. If it is a "
            "mean, wrap it as fitkit.per_batch(function). Otherwise use a torchmetrics object."
        ) from error


def with_more_padding(spec: OutputSpec, output: Tensor, target: Tensor) -> Pair:
    """Append one ignored position with arbitrary outputs, to test whether a metric leaves padding out."""
    axis = output.ndim - 1 - ((spec.kind == "classes" and spec.axis == -1) or output.shape[-1] == 1)
    sizes = [size + (place == axis) for place, size in enumerate(output.shape)][1:]
    longer, target = _padded(spec, output, target, sizes)
    longer.select(axis, -1).copy_(-1 - 3 * output.select(axis, -1) - output.abs().amax())
    return longer, target


def _padded(spec: OutputSpec, output: Tensor, target: Tensor, sizes: list[int]) -> Pair:
    """Pad the output's trailing axes to `sizes`, and pad the targets to match with ignored labels."""
    growth = [size - present for size, present in zip(sizes, output.shape[1:], strict=True)]
    of_target = list(growth)
    if target.ndim < output.ndim:
        del of_target[0 if (spec.axis == 1 if spec.kind == "classes" else output.shape[1] == 1) else -1]
    is_dense = spec.kind == "classes" and spec.are_probabilities(target.shape)
    if not (is_dense or target.is_floating_point()):
        target = target.long()
    return _grown(output, growth, 0), _grown(target, of_target, 0 if is_dense else spec.ignore_index)


def _grown(tensor: Tensor, growth: list[int], value: int | None) -> Tensor:
    return functional.pad(tensor, [side for more in reversed(growth) for side in (0, more)], value=value)


def _concatenated(parts: list[Any], is_output: bool) -> Any:
    """Concatenate nested batches. A list is read as rows, unless it is a module's list of output tensors."""
    first = parts[0]
    if first is None or len(parts) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat(parts) if first.ndim else torch.stack(parts)
    if isinstance(first, Mapping):
        return {key: _concatenated([part[key] for part in parts], is_output) for key in first}
    if isinstance(first, list) and not (is_output and all(isinstance(item, Tensor) for item in first)):
        return list(chain(*parts))
    if not isinstance(first, tuple | list):
        raise TypeError(f"they hold a {type(first).__name__}")
    items = [_concatenated(list(column), is_output) for column in zip(*parts, strict=True)]
    return getattr(first, "_make", type(first))(items)


def _trailing_shapes(pair: Pair) -> object:
    """Return a key that is equal for batches that can be concatenated."""
    output, target = pair
    if type(output) is type(target) is Tensor and (shape := tuple(output.shape)) and (labels := tuple(target.shape)):
        return shape[1:], labels[1:], target.dtype
    parts = leaves(pair)
    is_by_row = not isinstance(target, list)
    if is_by_row and all(isinstance(part, Tensor) and part.ndim and len(part) == len(parts[0]) for part in parts):
        return tuple(part.shape[1:] for part in parts)
    return object()


def _joined(pairs: list[Pair]) -> Any:
    if type(pairs[0][0]) is type(pairs[0][1]) is Tensor:
        return [_widened(torch.cat(column) if len(pairs) > 1 else column[0]) for column in zip(*pairs, strict=True)]
    if len(pairs) == 1:
        return map_tensors(_widened, pairs[0])
    columns = zip(*map(leaves, pairs), strict=True)
    return with_leaves(pairs[0], [_widened(torch.cat(column)) for column in columns])


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values
