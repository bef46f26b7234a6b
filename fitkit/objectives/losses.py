"""The base class of losses, and the wrapper for torch's losses of an output and its targets."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from fitkit.data.batch import Batch, count_rows, outline
from fitkit.objectives.outputs import IGNORED, Kind, Outputs, OutputSpec
from fitkit.objectives.weights import Count, leads, mass_of, mass_of_rows, ratio, weighted_mean

NAMED: dict[str, tuple[type[nn.Module], Any]] = {
    "cross_entropy": (nn.CrossEntropyLoss, functional.cross_entropy),
    "nll": (nn.NLLLoss, functional.nll_loss),
    "bce": (nn.BCELoss, functional.binary_cross_entropy),
    "bce_with_logits": (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits),
    "mse": (nn.MSELoss, functional.mse_loss),
    "mae": (nn.L1Loss, functional.l1_loss),
    "huber": (nn.HuberLoss, functional.huber_loss),
}
_OF_VALUES = (
    *(nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.PoissonNLLLoss, nn.KLDivLoss),
    *(nn.SoftMarginLoss, nn.HingeEmbeddingLoss),
)
MEANINGS: dict[type[nn.Module], tuple[Kind, Outputs | None]] = {
    nn.CrossEntropyLoss: ("classes", "logits"),
    nn.NLLLoss: ("classes", "log_probs"),
    nn.BCELoss: ("binary", "probs"),
    nn.BCEWithLogitsLoss: ("binary", "logits"),
    nn.MultiLabelSoftMarginLoss: ("binary", "logits"),
    **dict.fromkeys(_OF_VALUES, ("values", None)),
}
Scored = tuple[Tensor, Count | None]  # a loss, and the divisor of its mean if the targets do not determine it
LossLike: TypeAlias = str | Callable[..., Tensor] | type[nn.Module] | None


class Loss:
    """The base class of losses. On its own, it stands for a loss that the module or `compute_loss` computes.

    A scalar loss is assumed to be the mean over the targets that are not ignored. In each method, `masks` says
    whether any target may be ignored.

    Attributes:
        kind: The kind of output that the loss expects, if that is known.
        reduction: torch's name for how the function reduces a batch.
        reads_logits: Whether the function takes the logits out of a Hugging Face result itself.
    """

    reads_logits = False

    def __init__(self, function: Any = None) -> None:
        self.function = function
        meanings = (meaning for kind, meaning in MEANINGS.items() if isinstance(function, kind))
        meaning: tuple[Kind | None, Outputs | None] = next(meanings, (None, None))
        self.kind, self.outputs = meaning
        self.reduction = getattr(function, "reduction", "mean")
        self._has_no_class_weights = getattr(function, "weight", None) is None
        self._smoothing = self._function_smoothing = getattr(function, "label_smoothing", 0.0)

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    @property
    def can_smooth(self) -> bool:
        return False

    @property
    def works_in_any_units(self) -> bool:
        """Whether the loss depends only on output minus target, so that the targets can be standardized."""
        return isinstance(self.function, nn.MSELoss | nn.L1Loss | nn.HuberLoss | nn.SmoothL1Loss)

    @property
    def counts_each_target(self) -> bool:
        """Whether the mean divides by the number of targets, when none is ignored or weighted."""
        return self._has_no_class_weights

    @property
    def smoothing(self) -> float:
        """The setting, or the loss object's own `label_smoothing` if that was changed later."""
        own: float = getattr(self.function, "label_smoothing", 0.0)
        return self._smoothing if own == self._function_smoothing else own

    @smoothing.setter
    def smoothing(self, value: float) -> None:
        self._smoothing, self._function_smoothing = value, getattr(self.function, "label_smoothing", 0.0)

    def __call__(self, spec: OutputSpec, output: Any, batch: Batch, training: bool, masks: bool) -> Scored:
        raise NotImplementedError("This loss is computed by the module or by compute_loss.")

    def count(self, spec: OutputSpec, batch: Batch, masks: bool) -> Count:
        """Return the divisor of a batch's mean, which is the batch's weight in a mean over many batches."""
        _, target, weight = batch
        if not isinstance(target, Tensor) or self.reduction in ("sum", "batchmean"):
            return count_rows(batch) if weight is None else weight.sum()
        target = target[:, 1:] if spec.shift and target.ndim > 1 else target
        mass = mass_of(target, counted(spec, target) if masks else None, _shifted(spec, weight))
        return target.numel() if mass is None else mass.sum()

    def reduce(self, spec: OutputSpec, values: Tensor, batch: Batch, masks: bool) -> tuple[Tensor, Count]:
        """Average the losses of single rows or items. Return the mean and its divisor."""
        _, target, weight = batch
        kept = None
        if isinstance(target, Tensor) and target.ndim:
            if spec.shift and target.ndim > 1 and values.numel() != target.numel():
                target, weight = target[:, 1:], _shifted(spec, weight)
            if values.ndim == 1 and len(values) == target.numel():  # as from a loss that flattens
                values = values.view(target.shape)
            kept = counted(spec, target) if masks else None
            if kept is not None and not leads(kept, values):
                kept = kept.reshape(*values.shape, -1).any(dim=-1) if leads(values, kept) else None
        if weight is not None and not leads(weight, values):
            raise ValueError(
                f"Row and class weights need one loss for each weight, in the shape {tuple(weight.shape)}, but the "
                f"loss has shape {tuple(values.shape)}. Return it without taking the mean, as reduction='none' does."
            )
        mass = mass_of(values, kept, weight)
        return weighted_mean(values, mass), values.numel() if mass is None else mass.sum()

    def _variant(self, **options: object) -> Any:
        """Return the loss object with these options. It is copied if any differs, so the user's is never changed."""
        changes = {name: value for name, value in options.items() if getattr(self.function, name, value) != value}
        if not changes:
            return self.function
        function = copy.copy(self.function)
        vars(function).update(changes)
        return function


class TorchLoss(Loss):
    """One of torch's losses of an output and its targets, which can also be computed item by item."""

    @property
    def can_smooth(self) -> bool:
        return self.kind != "values"

    def __call__(self, spec: OutputSpec, output: Any, batch: Batch, training: bool, masks: bool) -> Scored:
        if not (isinstance(output, Tensor) and isinstance(batch.y, Tensor)):
            raise TypeError(
                f"{self.name} needs one tensor of targets for one tensor of outputs, but the module returned "
                f"{outline(output)} for targets of {outline(batch.y)}. Give each output its loss, or None, as in "
                "loss=['cross_entropy', None], or pass your own function of (output, target)."
            )
        output, target, is_labels = self._aligned(spec, output, batch.y)
        smoothing = self.smoothing if training else 0.0
        if batch.weight is None and self.reduction != "none" and (is_labels or not masks):
            return self._apply(spec, output, target, self.reduction, smoothing), None
        values, mass = self._of_items(spec, output, target, batch.weight, smoothing, masks)
        total = (values if mass is None else values * mass).sum()
        if self.reduction == "sum":
            return total, None
        count = self._divisor(values if mass is None else mass, mass, target if is_labels else None, batch.weight)
        return ratio(total, count) if isinstance(count, Tensor) else total / count, None

    def by_row(self, spec: OutputSpec, output: Tensor, batch: Batch, masks: bool) -> Tensor:
        """Return a (2, rows) tensor: each row's summed loss, and its contribution to the divisor of the mean."""
        output, target, is_labels = self._aligned(spec, output, batch.y)
        values, mass = self._of_items(spec, output, target, batch.weight, 0.0, masks)
        mass = torch.ones_like(values) if mass is None else mass
        totals, rows = values * mass, len(values)
        if self.reduction in ("sum", "batchmean"):
            mass = mass_of_rows(mass, batch.weight)
        elif is_labels and self.reduction == "mean" and self.function.weight is not None:
            mass = mass * weights_of(self.function.weight, target)
        return torch.stack([each.reshape(rows, -1).to(totals.dtype).sum(dim=1) for each in (totals, mass)])

    def count(self, spec: OutputSpec, batch: Batch, masks: bool) -> Count:
        _, target, weight = batch
        if not isinstance(target, Tensor) or spec.ndim is None:
            return super().count(spec, batch, masks)
        target = spec.canonical(target)
        is_labels = self.kind == "classes" and not target.is_floating_point()
        items = target[:, 0] if self.kind == "classes" and not is_labels else target
        mass = mass_of(items, spec.kept(target) if masks else None, spec.canonical_weight(weight))
        return self._divisor(items, mass, target if is_labels else None, weight)

    def _aligned(self, spec: OutputSpec, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, bool]:
        """Return the output and targets in the form that the loss takes, and whether the targets are labels."""
        output, target = spec.align(output, target)
        is_labels = self.kind == "classes" and not target.is_floating_point()
        if not is_labels and output.dtype != target.dtype:
            dtype = torch.promote_types(torch.promote_types(output.dtype, target.dtype), torch.float32)
            output, target = output.to(dtype), target.to(dtype)
        return output, target, is_labels

    def _of_items(
        self, spec: OutputSpec, output: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, masks: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the loss and the weight of each item."""
        is_labels = self.kind == "classes" and not target.is_floating_point()
        kept = spec.kept(target) if masks or is_labels else None
        if kept is not None and not is_labels:  # zero the ignored targets, which may be out of the loss's range
            target = target * (kept.unsqueeze(1) if self.kind == "classes" else kept)
        values = self._apply(spec, output, target, "none", smoothing)
        if kept is not None and not leads(kept, values):
            raise ValueError(f"{self.name} cannot ignore single labels. Use loss='bce_with_logits'.")
        return values, mass_of(values, kept, spec.canonical_weight(weight))

    def _divisor(self, items: Tensor, mass: Tensor | None, labels: Tensor | None, weight: Tensor | None) -> Count:
        if self.reduction in ("sum", "batchmean"):
            return len(items) if mass is None else mass_of_rows(mass, weight).sum()
        if labels is not None and self.reduction == "mean" and self.function.weight is not None:
            mass = mass_of(items, mass, weights_of(self.function.weight, labels))
        return items.numel() if mass is None else mass.sum()

    def _apply(self, spec: OutputSpec, output: Tensor, target: Tensor, reduction: str, smoothing: float) -> Tensor:
        if self.kind == "classes":
            return self._apply_to_classes(spec, output, target, reduction, smoothing)
        if smoothing:
            target = target * (1 - smoothing) + smoothing / 2
        function = self._variant(reduction=reduction)
        if isinstance(function, nn.BCELoss):
            return _binary_cross_entropy(function, output, target)
        return function(output, target)  # type: ignore[no-any-return]

    def _apply_to_classes(
        self, spec: OutputSpec, output: Tensor, target: Tensor, reduction: str, smoothing: float
    ) -> Tensor:
        is_soft = target.is_floating_point()
        if output.ndim > 2 and spec.class_axis == -1:  # torch is fastest when the class axis is contiguous
            shape, output = output.shape[:1] + output.shape[2:], output.movedim(1, -1).flatten(0, -2)
            target = target.movedim(1, -1).flatten(0, -2) if is_soft else target.flatten()
            values = self._apply_to_classes(spec, output, target, reduction, smoothing)
            return values.view(shape) if reduction == "none" else values
        ignore_index = IGNORED if is_soft or spec.ignore_index is None else spec.ignore_index
        weight = self.function.weight
        if weight is not None and weight.dtype != output.dtype:
            weight = weight.to(output.dtype)
        if isinstance(self.function, nn.NLLLoss) and not (is_soft or smoothing):
            return functional.nll_loss(output, target, weight, ignore_index=ignore_index, reduction=reduction)
        # log_softmax leaves log-probabilities unchanged, so this is also right for NLLLoss.
        return functional.cross_entropy(
            output, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
        )


def _binary_cross_entropy(function: nn.BCELoss, output: Tensor, target: Tensor) -> Tensor:
    """Apply BCELoss so that a NaN output gives a NaN loss, as it does under every other loss.

    BCELoss itself raises on NaN, and on CUDA that leaves the device unusable. Nothing here branches on a tensor's
    values, so the step can still be replayed.
    """
    numbers = output.nan_to_num()
    with torch.autocast(output.device.type, enabled=False):  # BCELoss refuses to run under autocast
        loss: Tensor = function(numbers, target)
    zero_or_nan = output.detach() - numbers.detach()
    return loss + (zero_or_nan if loss.ndim else zero_or_nan.sum())


def weights_of(class_weights: Tensor, labels: Tensor) -> Tensor:
    """Look up the weight of each label. An ignored label gets an arbitrary one."""
    return class_weights[labels.clamp(0, len(class_weights) - 1)]


def counted(spec: OutputSpec, target: Tensor) -> Tensor | None:
    """Return a mask of the targets that are not ignored. Any negative class label counts as ignored."""
    kept = None if spec.ignore_index is None else target != spec.ignore_index
    return kept & (target >= 0) if kept is not None and spec.kind == "classes" else kept


def _shifted(spec: OutputSpec, weight: Tensor | None) -> Tensor | None:
    return weight[:, 1:] if weight is not None and weight.ndim > 1 and spec.shift else weight
