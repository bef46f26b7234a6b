"""Losses by name, object or function, and how much each batch's loss counts in a mean."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from fitkit._utils.checks import one_of
from fitkit.data.batch import Batch, count_rows, target_of
from fitkit.objectives.outputs import IGNORED, OutputSpec

NAMED: dict[str, tuple[type[nn.Module], Any]] = {
    "cross_entropy": (nn.CrossEntropyLoss, functional.cross_entropy),
    "nll": (nn.NLLLoss, functional.nll_loss),
    "bce": (nn.BCELoss, functional.binary_cross_entropy),
    "bce_with_logits": (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits),
    "mse": (nn.MSELoss, functional.mse_loss),
    "mae": (nn.L1Loss, functional.l1_loss),
    "huber": (nn.HuberLoss, functional.huber_loss),
}
_SAME_SHAPE = (
    *(nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.PoissonNLLLoss, nn.KLDivLoss),
    *(nn.SoftMarginLoss, nn.HingeEmbeddingLoss),
)
_MEANINGS: dict[type, tuple[str, str | None]] = {
    nn.CrossEntropyLoss: ("classes", "logits"),
    nn.NLLLoss: ("classes", "log_probs"),
    nn.BCELoss: ("binary", "probs"),
    nn.BCEWithLogitsLoss: ("binary", "logits"),
    nn.MultiLabelSoftMarginLoss: ("binary", "logits"),
    **dict.fromkeys(_SAME_SHAPE, ("values", None)),
}
Count = float | Tensor
LossLike: TypeAlias = str | Callable[..., Tensor] | type[nn.Module] | None


class Loss:
    """Scores a module's output against a batch."""

    def __init__(self, spec: Any, outputs: str | None = None) -> None:
        one_of("outputs", outputs, (None, "logits", "log_probs", "probs"))
        self.function = _resolve(spec)
        self.is_torch = type(self.function) in _MEANINGS
        meanings = (meaning for kind, meaning in _MEANINGS.items() if isinstance(self.function, kind))
        family, implied = next(meanings, ("own" if spec is None else "custom", None))
        if outputs and implied and outputs != implied and self.is_torch:
            raise ValueError(f"{self.name} takes {implied}, but outputs={outputs!r}. Leave outputs out.")
        ignore_index = getattr(self.function, "ignore_index", IGNORED)
        self.output_spec = OutputSpec(family, outputs or implied, ignore_index, not isinstance(spec, str))
        self.heads: dict[Any, OutputSpec] = {}
        self.reduction = getattr(self.function, "reduction", "mean")
        self._counts_items = getattr(self.function, "weight", None) is None
        self.smoothing: float = getattr(self.function, "label_smoothing", 0.0)

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    def __call__(self, output: Any, target: Any, weight: Tensor | None, training: bool) -> Tensor:
        if not self.is_torch:
            if self.output_spec.family == "custom":
                self.output_spec.learn(output, target)
            return reduce_rows(self.function(*self.align(output, target)), weight)
        if isinstance(output, Tensor) and isinstance(target, Tensor):
            return self._score(self.output_spec, output, target, weight, training)
        first, *rest = (self._score(*head, weight, training) for head in self.split(output, target).values())
        return sum(rest, first)

    def split(self, output: Any, target: Any) -> dict[Any, tuple[OutputSpec, Tensor, Tensor]]:
        """Several outputs, each with its own target."""
        if not self._has_heads(output, target):
            raise TypeError(
                f"{self.name} and the named metrics need one tensor of targets for each tensor of outputs, "
                f"but the module returned {_outline(output)} for targets of {_outline(target)}. Return "
                "just those tensors, or pass your own function of (output, target)."
            )
        return {key: (self._head(key), output[key], part) for key, part in parts_of(target).items()}

    def validate_targets(self, target: Any) -> Tensor | None:
        if isinstance(target, Tensor):
            return self.output_spec.validate_targets(target)
        for key, part in parts_of(target).items():
            if isinstance(part, Tensor):
                self._head(key).validate_targets(part)
        return None

    def prepare(self, device: torch.device, dtype: torch.dtype) -> None:
        """Get ready for new data."""
        if isinstance(self.function, nn.Module):
            self.function.to(device, dtype if self.is_torch else None)
        for output_spec in (self.output_spec, *self.heads.values()):
            output_spec.forget_labels()

    def count(self, batch: Batch) -> Count:
        """The divisor of this batch's mean: what it weighs in a mean over many batches."""
        _, target, weight = batch
        if (
            self._counts_items
            and not self.output_spec.has_ignored
            and weight is None
            and type(target) is Tensor
            and target.ndim == 1
        ):
            return target.numel()  # the usual case, on every step
        target, family = target_of(batch), self.output_spec.family
        if not isinstance(target, Tensor) or family == "custom" or self.reduction in ("sum", "batchmean"):
            return count_rows(batch) if weight is None else weight.sum()
        is_uneven = self.output_spec.has_ignored or (family == "classes" and self._class_weights() is not None)
        items = target.numel()
        if family == "classes" and target.is_floating_point() and not self.output_spec.has_ignored and target.ndim > 1:
            items //= target.shape[1]  # probabilities, or one column of labels
            is_uneven &= target.shape[1] == 1
        if is_uneven:
            mass = self._mass(target.long())
            return (mass if weight is None else mass * _spread(weight, mass)).sum()
        return items if weight is None else weight.sum() * (items / weight.numel())

    def _score(
        self, output_spec: OutputSpec, output: Any, target: Any, weight: Tensor | None, training: bool
    ) -> Tensor:
        output, target = output_spec.align(output, target)
        if weight is None and self.reduction != "none" and output_spec is self.output_spec:
            return self._apply(output, target, self.reduction, training)
        values = self._apply(output, target, "none", training)
        if self.reduction == "batchmean":
            values = values.reshape(len(values), -1).sum(dim=1)
        is_labels = output_spec.family == "classes" and not target.is_floating_point()
        mass = self._mass(target) if is_labels else torch.ones_like(values)
        if weight is not None:
            values, mass = values * _spread(weight, values), mass * _spread(weight, values)
        return values.sum() if self.reduction == "sum" else _ratio(values.sum(), mass.sum())

    def _apply(self, output: Tensor, target: Tensor, reduction: str, training: bool) -> Tensor:
        function = self.function
        if training and self.smoothing != getattr(function, "label_smoothing", 0.0):
            if self.output_spec.family == "binary":
                target = target * (1 - self.smoothing) + self.smoothing / 2
            else:  # log-probabilities are their own logits, so this serves NLLLoss too
                options = {"weight": function.weight, "ignore_index": function.ignore_index}
                return functional.cross_entropy(
                    output, target, reduction=reduction, label_smoothing=self.smoothing, **options
                )
        if isinstance(function, nn.NLLLoss) and target.is_floating_point():
            return functional.cross_entropy(output, target, function.weight, reduction=reduction)
        if reduction != function.reduction:
            function = copy.copy(function)
            function.reduction = reduction
        if isinstance(function, nn.BCELoss) and output.dtype != target.dtype:
            with torch.autocast(output.device.type, enabled=False):  # BCELoss refuses half precision
                return function(output.to(target.dtype), target)  # type: ignore[no-any-return]
        return function(output, target)  # type: ignore[no-any-return]

    def _class_weights(self) -> Tensor | None:
        return self.function.weight if self.is_torch and self.reduction == "mean" else None

    def _mass(self, labels: Tensor) -> Tensor:
        kept = labels != self.output_spec.ignore_index
        weights = self._class_weights()
        return kept if weights is None else weights[(labels * kept).clamp(0, len(weights) - 1)] * kept

    def _head(self, key: Any) -> OutputSpec:
        if key not in self.heads:
            self.heads[key] = dataclasses.replace(self.output_spec)
        return self.heads[key]

    def _has_heads(self, output: Any, target: Any) -> bool:
        outputs, targets = parts_of(output), parts_of(target)
        is_flat = all(isinstance(part, Tensor) for part in (*outputs.values(), *targets.values()))
        return bool(targets) and outputs.keys() == targets.keys() and is_flat

    def align(self, output: Any, target: Any) -> tuple[Any, Any]:
        """The pair as the user's own functions get it."""
        if not self._has_heads(output, target):
            return self.output_spec.align(output, target)
        aligned = {key: output_spec.align(*pair)[1] for key, (output_spec, *pair) in self.split(output, target).items()}
        return output, aligned if isinstance(target, Mapping) else tuple(aligned.values())


def reduce_rows(values: Any, weight: Tensor | None) -> Tensor:
    """The mean of a loss that the user's code computed."""
    if not isinstance(values, Tensor):
        raise TypeError(f"The loss must be a tensor, got {_outline(values)}.")
    if weight is None:
        return values.mean() if values.ndim else values
    if values.shape[: weight.ndim] != weight.shape:
        raise ValueError(
            f"Row and class weights need one loss per row, of shape {tuple(weight.shape)}, but the loss has "
            f"shape {tuple(values.shape)}. Return it without taking the mean, as reduction='none' does."
        )
    weight = _spread(weight, values).expand_as(values)
    return _ratio((values * weight).sum(), weight.sum())


def parts_of(tree: Any) -> dict[Any, Any]:
    if isinstance(tree, Mapping):
        return dict(tree)
    return dict(enumerate(tree)) if isinstance(tree, tuple | list) else {}


def _resolve(spec: Any) -> Any:
    if isinstance(spec, str):
        one_of("A loss given by name", spec.lower(), NAMED)
        return NAMED[spec.lower()][0]()
    if isinstance(spec, type):
        return spec()
    if spec is not None and not callable(spec):
        raise TypeError(
            f"loss must be a name, a torch loss, a function or None; got {spec!r}. One loss is summed over "
            "several outputs. To give each its own, pass a function of (outputs, targets)."
        )
    return next((kind() for kind, function in NAMED.values() if spec is function), spec)


def _spread(weight: Tensor, values: Tensor) -> Tensor:
    return weight.reshape(weight.shape + (1,) * (values.ndim - weight.ndim))


def _ratio(total: Tensor, mass: Tensor) -> Tensor:
    return total / torch.where(mass > 0, mass, 1)


def _outline(value: Any) -> str:
    parts = parts_of(value)
    return f"a {type(value).__name__}" + (f" with parts {list(parts)}" if parts else "")
