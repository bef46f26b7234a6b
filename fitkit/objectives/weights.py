"""Weighted means over rows, time steps or pixels."""

from typing import TypeAlias

import torch
from torch import Tensor

from fitkit.objectives.outputs import sizes_of

Count: TypeAlias = float | Tensor  # the divisor of a mean


def leads(weight: Tensor, values: Tensor) -> bool:
    """Whether `weight` has the leading shape of `values`, apart from axes of length 1."""
    sizes = sizes_of(weight)
    return sizes == sizes_of(values)[: len(sizes)]


def spread(weight: Tensor, values: Tensor) -> Tensor:
    """Reshape `weight` so that it broadcasts over the trailing axes of `values`."""
    if weight.shape == values.shape:
        return weight
    if not leads(weight, values):
        raise ValueError(
            f"Weights must have the leading shape of the targets that are scored, {tuple(values.shape)} in this batch: "
            f"one for each row, or for each time step or pixel. Got {tuple(weight.shape)}."
        )
    sizes = iter(sizes_of(weight))
    return weight.reshape([next(sizes, 1) if size != 1 or axis == 0 else 1 for axis, size in enumerate(values.shape)])


def mass_of(items: Tensor, *factors: Tensor | None) -> Tensor | None:
    """Return each item's total weight: the product of the given weights and masks, or `None` without any."""
    given = [spread(factor, items) for factor in factors if factor is not None]
    for factor in given[1:]:
        given[0] = given[0] * factor
    return None if not given else given[0] if given[0].shape == items.shape else given[0].expand_as(items)


def mass_of_rows(mass: Tensor, weight: Tensor | None) -> Tensor:
    """Return each row's weight in a loss that is reported per row. A row without a label has weight 0."""
    is_counted = mass.reshape(len(mass), -1).any(dim=1)
    return is_counted if weight is None else is_counted * weight.reshape(len(weight), -1).sum(dim=1)


def weighted_mean(values: Tensor, mass: Tensor | None) -> Tensor:
    return values.mean() if mass is None else ratio((values * mass).sum(), mass.sum())


def ratio(total: Tensor, count: Tensor) -> Tensor:
    """Divide a total by its count. A mean of no items is 0 rather than NaN."""
    return total / torch.where(count > 0, count, 1)
