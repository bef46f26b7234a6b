"""Describes one output, and converts its targets to the canonical form that the loss and the metrics read."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

IGNORED = -100  # torch's and Hugging Face's label for padding
Kind: TypeAlias = Literal["classes", "binary", "values"]
Outputs: TypeAlias = Literal["logits", "log_probs", "probs"]


class Items(NamedTuple):
    """The rows, time steps or pixels that are scored, flattened to one in each row.

    Attributes:
        scores: The outputs, of shape (items, columns).
        labels: The class of each item, or with `is_binary` a yes or no for each of its columns.
        kept: A mask of the entries that are not ignored, or `None` if all count.
    """

    scores: Tensor
    labels: Tensor
    is_binary: bool = False
    kept: Tensor | None = None


@dataclass(frozen=True)
class OutputSpec:
    """The meaning of one output. `compile` declares it, and the first batch fills in the rest.

    Attributes:
        kind: "classes" (one among several), "binary" (each entry a yes or no) or "values".
        is_inferred: Whether the kind comes from the targets, because the loss does not say.
        class_axis: 1 or -1, for an output with more than two axes.
        usual_axis: The class axis to take where both would fit.
        shift: Whether position t is scored against label t + 1.
        ndim: The number of the output's axes, once one has been seen.
    """

    kind: Kind | None = None
    outputs: Outputs | None = None
    is_inferred: bool = False
    class_axis: int | None = None
    usual_axis: int | None = None
    ignore_index: int | None = None
    shift: bool = False
    ndim: int | None = None
    class_count: int | None = None

    @property
    def axis(self) -> int:
        """The axis of the output that holds the classes."""
        if self.ndim == 2:
            return 1
        if self.class_axis is None:
            raise ValueError(
                "Either axis of the output, the second or the last, could hold the classes. If it is the second, pass "
                "loss=torch.nn.CrossEntropyLoss(). If it is the last, also return output.movedim(-1, 1) from forward."
            )
        return self.class_axis

    def are_probabilities(self, shape: torch.Size) -> bool:
        """Whether targets of this shape hold a number for each class, rather than a label."""
        if len(shape) != self.ndim or shape[self.axis] == 1:
            return False
        return shape[self.axis] == self.class_count or shape[-self.axis] > 1

    def unshifted(self, target: Tensor) -> Tensor:
        """Convert class targets to int64 labels, or to float probabilities with the classes on the second axis."""
        if self.kind != "classes":
            return target
        if self.are_probabilities(target.shape):
            return target.movedim(self.axis, 1).to(torch.promote_types(target.dtype, torch.float32))
        if target.ndim == self.ndim:
            target = target.squeeze(self.axis if target.shape[self.axis] == 1 else -self.axis)
        return target.long()

    def canonical(self, target: Tensor) -> Tensor:
        """Convert targets to the form that losses and metrics read.

        Shifted class labels are padded with an ignored label, so that the logits need not be sliced and copied.
        """
        target = self.unshifted(target)
        if not self.shift:
            return target
        if self.kind != "classes":
            return target[:, 1:]
        if target.is_floating_point():
            return _advanced(target, 2, 0)
        return _advanced(target, 1, IGNORED if self.ignore_index is None else self.ignore_index)

    def canonical_weight(self, weight: Tensor | None) -> Tensor | None:
        """Shift the weights of time steps together with their labels."""
        if weight is None or weight.ndim < 2 or not self.shift:
            return weight
        return _advanced(weight, 1, 0) if self.kind == "classes" else weight[:, 1:]

    def align(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output with its classes second, and canonical targets. Raise if the shapes would broadcast."""
        if self.kind == "classes":
            return self._align_classes(output, target)
        if output.ndim == 0 and target.numel() == 1:  # a module that squeezes, on a batch of one
            output = output.unsqueeze(0)
        if output.shape != target.shape:
            if sizes_of(output) != sizes_of(target):
                raise ValueError(
                    f"Outputs and targets must have one shape, got {tuple(output.shape)} and {tuple(target.shape)} in "
                    "a batch. Reshape the targets or change the last layer; for class labels, use loss='cross_entropy'."
                )
            target = target.reshape(output.shape)
        return output[:, :-1] if self.shift else output, self.canonical(target)

    def kept(self, target: Tensor) -> Tensor | None:
        """Return a mask of the canonical targets that count, or `None` for all. An all-zero one-hot row does not."""
        if self.kind == "classes" and target.is_floating_point():
            highest, labels = target.max(dim=1)
            is_labelled = (highest > 0) & (highest <= 1)
            return is_labelled if self.ignore_index is None else is_labelled & (labels != self.ignore_index)
        return None if self.ignore_index is None else target != self.ignore_index

    def as_classifier(self, output: Tensor) -> "OutputSpec":
        """Adapt this spec for a classification metric, which reads the output's columns as class scores."""
        if self.kind in ("classes", "binary"):
            return self
        if _is_one_column(output):
            return replace(self, kind="binary", is_inferred=True)
        axis = self.class_axis or 1
        return replace(self, kind="classes", class_axis=axis, class_count=output.shape[axis])

    def as_regressor(self) -> "OutputSpec":
        """Adapt this spec for a regression metric."""
        return self if self.kind != "classes" else replace(self, kind="values")

    def items(self, output: Tensor, target: Tensor, masks: bool = True) -> Items:
        """Return the scores and labels for classification metrics. With `masks`, ignored items are left out."""
        spec = self.as_classifier(output)
        output, target = spec.align(output, target)
        kept = spec.kept(target) if masks else None
        kept = None if kept is None or kept.all() else kept
        if spec.kind == "binary":
            columns = output.shape[1] if output.ndim == 2 else 1
            scores, labels = output.reshape(-1, columns), target.reshape(-1, columns) >= 0.5
            if kept is None or columns > 1:
                return Items(scores, labels, True, kept)
            return Items(scores[kept.flatten()], labels[kept.flatten()], True)
        scores, labels = output.movedim(1, -1), target.argmax(dim=1) if target.is_floating_point() else target
        items = Items(scores.flatten(0, -2), labels.flatten()) if kept is None else Items(scores[kept], labels[kept])
        if len(items.labels):
            check_labels(int(items.labels.min()), int(items.labels.max()), output.shape[1])
        return items

    def probabilities(self, output: Tensor, axis: int = 1) -> Tensor:
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        if self._known_outputs() == "logits":
            return output.sigmoid() if self.is_binary(output) else output.softmax(axis)
        return output.exp() if self.outputs == "log_probs" else output

    def outputs_for(self, probabilities: Tensor, is_binary: bool) -> Tensor:
        """Convert probabilities back to the kind of output that the module gives."""
        if self._known_outputs() == "probs":
            return probabilities
        limits = torch.finfo(probabilities.dtype)
        inside = probabilities.clamp(limits.tiny, 1 - limits.eps)
        return inside.logit() if is_binary and self.outputs == "logits" else inside.log()

    def log_probabilities(self, scores: Tensor) -> Tensor:
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        if self._known_outputs() == "logits":
            return scores.log_softmax(1)
        return scores.log() if self.outputs == "probs" else scores

    def says_yes(self, output: Tensor, threshold: float = 0.5) -> Tensor:
        edges = {"logits": math.log(threshold / (1 - threshold)), "log_probs": math.log(threshold), "probs": threshold}
        return output > edges[self._known_outputs()]

    def classes(self, output: Tensor, axis: int, threshold: float | None = None) -> Tensor:
        self._known_outputs()
        if self.is_binary(output):
            labels = self.says_yes(output, threshold or 0.5).long()
            return labels.squeeze(1) if labels.shape[1:] == (1,) else labels
        if threshold is None:
            return output.argmax(dim=axis)
        if output.shape[axis] != 2:
            raise ValueError(
                f"A threshold decides between two classes, but the output has {output.shape[axis]}. "
                "Leave it out, or compare the columns of predict_proba yourself."
            )
        return (self.probabilities(output, axis).select(axis, 1) > threshold).long()

    def axis_without_targets(self, output: Tensor, width: int | None) -> int:
        """The class axis of a prediction. Before any fit, the `width` of the module's last layer shows it."""
        if output.ndim <= 2 or self.is_binary(output):
            return 1
        axes = [axis for axis in (1, -1) if output.shape[axis] == width]
        found = self.class_axis or (axes[0] if len(axes) == 1 else self.usual_axis)
        return replace(self, class_axis=found, ndim=output.ndim).axis

    def is_binary(self, output: Tensor) -> bool:
        return self.kind == "binary" or _is_one_column(output)

    def _known_outputs(self) -> Outputs:
        if self.outputs is None:
            raise ValueError(
                "The loss does not say whether the module's outputs are logits or probabilities. If they "
                "are either, pass outputs='logits', 'log_probs' or 'probs' to compile."
            )
        return self.outputs

    def _align_classes(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if _is_one_column(output):
            raise ValueError(
                f"Class labels need one output per class, got an output of shape {tuple(output.shape)}. "
                "For a single yes-or-no output, use loss='bce_with_logits'."
            )
        if target.shape != output.shape and not axes_that_fit(output, target):
            raise _misfit(output, target, self.class_axis or self.usual_axis or 1)
        scores, labels = output.movedim(self.axis, 1) if output.ndim > 2 else output, self.canonical(target)
        if labels.shape != (scores.shape if labels.is_floating_point() else scores.shape[:1] + scores.shape[2:]):
            raise _misfit(output, target, self.axis)
        return scores, labels


def axes_that_fit(output: Tensor, labels: Tensor) -> list[int]:
    """The axes of an output that could hold the classes of these labels, which may have an axis of length 1."""
    shapes: list[tuple[int, ...]] = [labels.shape]
    if labels.ndim == output.ndim > 1:
        if in_place := [a for a in (1, -1) if labels.shape[a] == 1 and _without(labels, a) == _without(output, a)]:
            return in_place
        shapes = [_without(labels, axis) for axis in (1, -1) if labels.shape[axis] == 1]
    return [axis for axis in (1, -1) if output.ndim > 1 and _without(output, axis) in shapes]


def sizes_of(tensor: Tensor) -> list[int]:
    """Return the shape without axes of length 1, except the first. (N, 1) and (N,) both give [N]."""
    return [size for axis, size in enumerate(tensor.shape) if size != 1 or axis == 0]


def check_labels(lowest: float, highest: float, class_count: int) -> None:
    if lowest < 0 or highest >= class_count:
        label = lowest if lowest < 0 else highest
        raise ValueError(
            f"The module has {class_count} outputs, so labels must run from 0 to {class_count - 1}; got label "
            f"{label:g}. Renumber them with numpy.unique(y, return_inverse=True)[1], or widen the last layer. "
            f"If {label:g} marks padding or void, pass ignore_index={label:g} to compile."
        )


def _without(tensor: Tensor, axis: int) -> tuple[int, ...]:
    return tensor.shape[:-1] if axis == -1 else tensor.shape[:1] + tensor.shape[2:]


def _is_one_column(output: Tensor) -> bool:
    return output.ndim <= 1 or output.shape[1:] == (1,)


def _advanced(tensor: Tensor, axis: int, last: int) -> Tensor:
    """Shift the entries one step towards the start of an axis, and put `last` at the end."""
    return functional.pad(tensor, (0, 0) * (tensor.ndim - axis - 1) + (-1, 1), value=last)


def _misfit(output: Tensor, target: Tensor, axis: int) -> ValueError:
    return ValueError(
        f"An output of shape {tuple(output.shape)} needs class labels of shape {tuple(_without(output, axis))}, "
        f"or probabilities of its own shape; got {tuple(target.shape)}."
    )
