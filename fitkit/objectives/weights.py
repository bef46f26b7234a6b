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
    """`weight` in the shape that broadcasts over the axes of `values` that it lacks."""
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
    """What each of the `items` weighs: the product of weights and masks. `None` if there are none."""
    given = [spread(factor, items) for factor in factors if factor is not None]
    for factor in given[1:]:
        given[0] = given[0] * factor
    return None if not given else given[0] if given[0].shape == items.shape else given[0].expand_as(items)


def mass_of_rows(mass: Tensor, weight: Tensor | None) -> Tensor:
    """What each row weighs in a loss that is given per row. One without a label weighs nothing, in any batch."""
    is_counted = mass.reshape(len(mass), -1).any(dim=1)
    return is_counted if weight is None else is_counted * weight.reshape(len(weight), -1).sum(dim=1)


def weighted_mean(values: Tensor, mass: Tensor | None) -> Tensor:
    return values.mean() if mass is None else ratio((values * mass).sum(), mass.sum())


def ratio(total: Tensor, count: Tensor) -> Tensor:
    """The quotient, or 0 for a mean of nothing."""
    return total / torch.where(count > 0, count, 1)
