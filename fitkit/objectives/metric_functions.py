"""The user's metric functions and scikit-learn's, which see the outputs of a whole pass at once."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fitkit._utils.types import StateDict
from fitkit.data.batch import Batch, count_rows, leaves, map_tensors
from fitkit.data.dist import DistContext
from fitkit.objectives.columns import ColumnRule
from fitkit.objectives.head import Head
from fitkit.objectives.joining import Pair, joined_pass, with_more_padding
from fitkit.objectives.scores import quotient
from fitkit.objectives.sklearn_metrics import for_sklearn, reading_of

MOST_BYTES = 2 << 30
MOST_TRIAL_CLASSES = 1000
_MISFITS = (RuntimeError, IndexError, ValueError, AssertionError)


@dataclass(frozen=True)
class PerBatch:
    """A metric function that `per_batch` has marked."""

    func: Callable[..., object]

    def __call__(self, *arguments: object, **options: object) -> object:
        return self.func(*arguments, **options)


def per_batch(function: Callable[..., object]) -> Callable[..., object]:
    """Mark a metric function to be called on each batch, so that no outputs are kept.

    The metric is then the mean over the batches, each weighted by its size. That is exact only if the
    function is itself a mean.

    Example:
        ```python
        top_2 = fitkit.per_batch(lambda output, target: (output.topk(2).indices == target[:, None]).sum(1))
        model.compile("adam", "cross_entropy", metrics={"top_2": top_2})
        ```
    """
    if isinstance(function, torch.nn.Module | type) or not callable(function):
        raise TypeError(f"per_batch takes a function of (output, target), got {function!r}.")
    return PerBatch(function)


def without_ignored(head: Head, output: Any, target: Any) -> Pair | None:
    """Return the items that are not ignored, one in each row, or `None` if no item is ignored."""
    spec = head.spec
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)) or spec.kind is None:
        return None
    kept = spec.kept(spec.unshifted(target))
    if not head.is_shift_implied and (kept is None or kept.all()):
        return None
    scores, truth = spec.align(output, target)
    kept = spec.kept(truth)
    assert kept is not None
    if spec.kind != "classes":
        rows = kept.reshape(len(kept), -1)
        if torch.equal(rows.all(dim=1), rows.any(dim=1)) and not spec.shift:  # whole rows, which keep their shape
            return output[rows[:, 0]], target[rows[:, 0]]
        return scores[kept], truth[kept]
    return scores.movedim(1, -1)[kept], (truth.movedim(1, -1) if truth.is_floating_point() else truth)[kept]


class FunctionTracker:
    """Holds a pass on the CPU and calls the function on all of it, or with `per_batch` keeps only a mean."""

    def __init__(self, name: str, function: Callable[..., Any], head: Head, device: torch.device) -> None:
        self.name, self.function, self.head, self.device = name, function, head, device
        self._reading = reading_of(function)
        self._columns = ColumnRule()
        self.reset()

    def reset(self) -> None:
        self._held: list[Pair] = []
        self._sums: tuple[Any, ...] = (0.0, 0)
        self._bytes = self._rows = 0

    def update(self, output: Any, target: Any) -> None:
        pair = for_sklearn(self.name, self._reading, self.head, output, target) if self._reading else (output, target)
        if isinstance(self.function, PerBatch):
            if rows := self._count(*pair):
                value = self._value(*pair)
                if not isinstance(value, float):
                    raise TypeError(
                        f"With per_batch, the metric {self.name!r} must give one number; got {value!r:.80}."
                    )
                self._sums = self._sums[0] + value * rows, self._sums[1] + rows
            return
        self._bytes += sum(part.nbytes for part in leaves(pair) if isinstance(part, Tensor))
        self._rows += count_rows(Batch(output, target))
        self._check_size(self._bytes)
        self._held.append(map_tensors(Tensor.cpu, pair))

    def try_out(self, pass_rows: int | None) -> None:
        """Call the function on the first batch, so that a wrong one fails early.

        One batch may lack a class or have constant targets, so errors that this could cause are avoided or ignored.
        """
        if not self._held:
            return
        self._check_size(self._bytes * (pass_rows or 0) / self._rows)
        output, target = self._held[0]
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            if not self._reading:
                with suppress(ValueError, ZeroDivisionError):
                    self._value(*map_tensors(lambda part: part.to(self.device), (output, target)))
            elif len(target) and (classes := self.head.spec.class_count or 2) <= MOST_TRIAL_CLASSES:
                rows = torch.arange(max(len(target), 2 * classes))
                output, target = output[rows % len(target)], target[rows % len(target)]
                if not target.is_floating_point():
                    target = (rows % classes).reshape(-1, *[1] * (target.ndim - 1)).expand_as(target)
                self._value(output, target)

    def compute(self, dist: DistContext) -> object:
        states = dist.gather(self.state_dict())
        held = [pair for state in states for pair in state["held"]]
        total, rows = (sum(state["sums"][place] for state in states) for place in (0, 1))
        if not held:
            return quotient(total, rows)
        pair = joined_pass(self.name, held, None if self._reading else self.head.spec)
        if not self._reading:
            pair = map_tensors(lambda part: part.to(self.device), pair)
        if not (count := self._count(*pair)):
            return math.nan
        value = self._value(*pair)
        # A version 1 checkpoint has only the mean of the batches before it.
        return quotient(total + value * count, rows + count) if rows and isinstance(value, float) else value

    def state_dict(self) -> StateDict:
        return {"held": self._held, "sums": self._sums}

    def load_state_dict(self, state: StateDict) -> None:
        self._held, self._sums = list(state.get("held", ())), state["sums"]

    def _check_size(self, size: float) -> None:
        if size > MOST_BYTES:
            raise ValueError(
                f"The metric {self.name!r} sees the outputs of a whole pass at once, and they would take at least "
                f"{size / 2**30:,.1f} GB, above the limit of {MOST_BYTES >> 30} GB. If it is a mean, wrap it as "
                "fitkit.per_batch(function). Otherwise use a named metric or a torchmetrics object."
            )

    def _count(self, output: Any, target: Any) -> int:
        if self._reading or not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            return count_rows(Batch(output, target))
        spec = self.head.spec
        labels = spec.canonical(target)
        kept = spec.kept(labels) if spec.kind else None
        return labels.numel() if kept is None else int(kept.sum())

    def _value(self, output: Any, target: Any) -> Any:
        """Call the function so that no ignored label affects its result."""
        if self._reading:
            try:
                return self._as_numbers(self.function(target.numpy(force=True), output.numpy(force=True)))
            except (TypeError, AttributeError) as error:
                raise TypeError(
                    f"The metric {self.name!r} got NumPy arrays, as scikit-learn's do, and failed: {error}. "
                    "To get tensors, write it as a function of (output, target)."
                ) from error
        given, items = self.head.for_functions(output, target), without_ignored(self.head, output, target)
        if items is None:
            return self._call(*given)
        # If the function leaves out the padding itself, extra padding does not change its result.
        value = None
        if self.head.spec.unshifted(target).ndim > 1:
            with suppress(*_MISFITS):
                padded = self.head.for_functions(*with_more_padding(self.head.spec, output, target))
                first, second = self._call(*given), self._call(*padded)
                value = first if np.allclose(leaves(first), leaves(second), rtol=1e-6, atol=0) else None
        if any(leaves(value)):  # a result of 0 proves nothing, since padding may leave it at 0 either way
            return value
        try:
            if self._is_the_same_on_items(output, target):
                return self._call(*items)
            reason = "its value depends on which items belong to one row."
        except _MISFITS as error:
            if value is not None:
                return value
            if self.head.is_shift_implied and (target != self.head.spec.ignore_index).all():
                return self._call(*given)
            reason = str(error)
        raise ValueError(
            f"The metric {self.name!r} does not leave out the label {self.head.spec.ignore_index} itself, and cannot "
            f"take only the labelled items, in the shapes {items[0].shape[:]} and {items[1].shape[:]}: {reason}"
        )

    def _is_the_same_on_items(self, output: Tensor, target: Tensor) -> bool:
        """Whether the function gives the same result for unpadded sequences as for their items in one flat batch."""
        spec = self.head.spec
        if spec.kind != "classes" or spec.ignore_index is None or not 1 < target.ndim < output.ndim:
            return True
        labels = torch.where(target == spec.ignore_index, output.argmax(spec.axis), target)
        try:
            whole = self._call(output, labels)
        except _MISFITS:
            return True  # it was written for items
        by_item = self._call(output.movedim(spec.axis, -1).flatten(0, -2), labels.flatten())
        return bool(np.allclose(leaves(whole), leaves(by_item), rtol=1e-3, equal_nan=True))

    def _call(self, output: Any, target: Any) -> Any:
        return self._as_numbers(self._columns(self.function, output, target))

    def _as_numbers(self, value: Any) -> Any:
        """Convert a result to floats. A tensor is averaged. A dict, or an array from scikit-learn, gives several."""
        if isinstance(value, Mapping):
            return {key: self._as_numbers(part) for key, part in value.items()}
        if isinstance(value, Tensor):
            return float(value.double().mean())
        if self._reading and np.ndim(value):
            return np.asarray(value, dtype=float).tolist()
        try:
            return float(value)
        except (TypeError, ValueError):
            raise TypeError(f"The metric {self.name!r} must give a number, got {value!r:.80}.") from None
