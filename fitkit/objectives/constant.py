"""The loss of the best prediction that ignores the inputs, which any model must beat."""

from typing import Any

import torch
from torch import Tensor, nn

from fitkit.data.batch import Batch
from fitkit.objectives.head import Head
from fitkit.objectives.weights import mass_of

SMALLEST_SHARE = 1e-6


def constant_loss(head: Head, batch: Batch, output: Tensor | None = None) -> float | None:
    """Return the loss of the best constant prediction, or `None` if it cannot be found.

    Each row must have one label or one vector of values. The mean of the model's `output` is also tried as the
    constant, because that works for a custom loss too.
    """
    spec, target = head.spec, batch.y
    if head.loss.function is None or spec.ndim not in (1, 2) or not isinstance(target, Tensor) or target.ndim > 2:
        return None
    rows = [] if output is None else [output.mean(0).expand_as(output)]
    if (best := _from_targets(head, batch)) is not None:
        shape = (len(target), *best.shape) if spec.kind == "classes" else (len(target), -1)[: spec.ndim]
        rows.append(best.expand(len(target), *best.shape).reshape(shape if output is None else output.shape))
    losses = [float(head.loss(spec, each.contiguous(), batch, False, head.has_ignored)[0]) for each in rows]
    if not losses:
        return None
    return min(losses) / len(target) if head.loss.reduction == "sum" else min(losses)


def _from_targets(head: Head, batch: Batch) -> Tensor | None:
    spec = head.spec
    if spec.kind is None or (spec.kind != "values" and spec.outputs is None):
        return None
    target: Any = spec.canonical(batch.y)
    kept = spec.kept(target)
    if spec.kind == "classes" and not target.is_floating_point():
        target = target[:, None] == torch.arange(spec.class_count or 2, device=target.device)
    target = target.to(torch.promote_types(target.dtype, torch.float32))
    if isinstance(head.loss.function, nn.L1Loss):
        return (target if kept is None else target.masked_fill(~kept, torch.nan)).nanmedian(0).values  # type: ignore[no-any-return]
    mass = mass_of(target, kept, batch.weight)
    mean: Tensor = target.mean(0) if mass is None else (target * mass).sum(0) / mass.sum(0).clamp(min=1e-12)
    if spec.kind == "values":
        return mean
    if spec.kind == "classes" and (weight := getattr(head.loss.function, "weight", None)) is not None:
        mean = mean * weight.to(mean) / (mean * weight.to(mean)).sum()
    return spec.outputs_for(mean.clamp(SMALLEST_SHARE, 1 - SMALLEST_SHARE), spec.kind == "binary")
