"""Summarizes the targets of one output, to check them and to infer what `compile` was not told."""

import math
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from fitkit.objectives.outputs import Kind, OutputSpec, axes_that_fit, check_labels, sizes_of

SUM_TOLERANCE = 2e-2  # bfloat16 probabilities are this far from adding up to 1
Sum = Literal["one", "zero", "other"]


class TargetSummary:
    """Tracks the range of the targets that are not ignored, and whether they sum to 1 along each axis."""

    def __init__(self) -> None:
        self.lowest, self.highest = math.inf, -math.inf
        self.fraction: float | None = None  # an example of a target that is not a whole number
        self.shape = torch.Size()  # of the latest targets
        self._sums: dict[int, set[Sum]] = {}

    def note(self, target: Tensor, ignore_index: int | None) -> Tensor | None:
        """Add some targets. Return a mask of the ignored ones, or `None` if there are none."""
        lowest, highest = (extreme.item() for extreme in torch.aminmax(target))
        ignored, self.shape = None, target.shape
        if ignore_index is not None and lowest <= ignore_index <= highest and (target == ignore_index).any():
            ignored = target == ignore_index
            target = target.masked_fill(ignored, 0)
            lowest, highest = (extreme.item() for extreme in torch.aminmax(target))
        self.lowest, self.highest = min(self.lowest, lowest), max(self.highest, highest)
        if target.is_floating_point() and self.fraction is None and (is_fraction := target.frac() != 0).any():
            self.fraction = target.flatten()[is_fraction.flatten().byte().argmax()].item()
        for axis in () if target.ndim < 2 else (1,) if target.ndim == 2 else (1, -1):
            found = self._sums.setdefault(axis, set())
            found |= _kinds_of_sum(target, axis) if self.are_probabilities and target.shape[axis] > 1 else {"other"}
        return ignored

    @property
    def are_probabilities(self) -> bool:
        return self.lowest >= 0 and self.highest <= 1

    @property
    def has_blanks(self) -> bool:
        """Whether the targets may be one-hot, with all zeros where there is no label."""
        return any("zero" in found for found in self._sums.values())

    def one_hot_axes(self, *, with_blanks: bool) -> list[int]:
        """The axes along which the targets add up to 1."""
        allowed = {"one", "zero"} if with_blanks else {"one"}
        return [axis for axis, found in self._sums.items() if found <= allowed]

    def check(self, spec: OutputSpec) -> None:
        """Raise if the targets do not suit the kind of output. For classes, `spec` must be complete."""
        if self.are_probabilities and self.fraction is None:
            return
        stray = self.lowest if self.lowest < 0 else self.highest
        if spec.kind == "binary" and not self.are_probabilities:
            raise ValueError(
                f"Binary cross-entropy needs targets from 0 to 1, got {stray:g}. Encode two classes as 0 and 1, or "
                f"use loss='cross_entropy' for more. If {stray:g} marks padding or void, pass ignore_index to compile."
            )
        if spec.kind != "classes" or spec.class_count is None or spec.class_count < 2:
            return
        if spec.are_probabilities(self.shape):
            if not self.are_probabilities:
                raise ValueError(
                    f"Targets shaped like the output are the probabilities of the classes, from 0 to 1; got {stray:g}. "
                    "Divide masks of 0 and 255 by 255, take the softmax of logits, or pass class labels."
                )
        elif self.fraction is not None:
            raise ValueError(
                f"Class labels must be whole numbers, got {self.fraction:g}. For regression, use loss='mse'."
            )
        else:
            check_labels(self.lowest, self.highest, spec.class_count)


def settled(spec: OutputSpec, output: Tensor, target: Tensor, seen: TargetSummary, width: int | None) -> OutputSpec:
    """Complete `spec` from the first output and its targets. `width` is that of the module's last layer."""
    is_like_output = sizes_of(output) == sizes_of(target) or output.ndim == 0
    if spec.kind is None or spec.is_inferred:
        kind = _kind_of_like_targets(spec, seen) if is_like_output else None
        spec = replace(spec, kind=kind or ("classes" if axes_that_fit(output, target) else None), is_inferred=True)
    if spec.kind != "classes" or output.ndim < 2:
        return replace(spec, ndim=output.ndim)
    if output.ndim == 2:
        return replace(spec, ndim=2, class_count=output.shape[1])
    axes = _one_hot_axes(output, seen, width) if target.shape == output.shape else axes_that_fit(output, target)
    axis = axes[0] if len(axes) == 1 else spec.class_axis or spec.usual_axis
    return replace(spec, ndim=output.ndim, class_axis=axis, class_count=axis and output.shape[axis])


def _kind_of_like_targets(spec: OutputSpec, seen: TargetSummary) -> Kind:
    """Infer the kind from targets shaped like the output: classes if each row sums to 1, else labels or values."""
    if spec.kind == "binary":
        return "binary"
    if seen.one_hot_axes(with_blanks=False):
        return "classes"
    return "binary" if spec.outputs and seen.are_probabilities else "values"


def _one_hot_axes(output: Tensor, seen: TargetSummary, width: int | None) -> list[int]:
    axes = seen.one_hot_axes(with_blanks=True)
    if len(axes) < 2:
        return axes or [1]
    by_width = [axis for axis in axes if output.shape[axis] == width]
    return by_width if len(by_width) == 1 else seen.one_hot_axes(with_blanks=False)


def _kinds_of_sum(target: Tensor, axis: int) -> set[Sum]:
    sums = target.sum(dim=axis, dtype=torch.float32)
    is_one, is_zero = (sums - 1).abs() <= SUM_TOLERANCE, sums == 0
    flags: dict[Sum, Tensor] = {"one": is_one, "zero": is_zero, "other": ~(is_one | is_zero)}
    return {name for name, flag in flags.items() if flag.any()}
