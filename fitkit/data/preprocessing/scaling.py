"""Standardizing arrays of numbers: by column, by channel or as a whole."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fitkit.data.columns import Column, DerivedColumn, SparseColumn, column_of, numbers_of
from fitkit.data.frames import column_names, order_of


def scale_of(mean: Any, spread: Any, of_constant: float) -> Any:
    """The standard deviation, or `of_constant` for a constant column. Infinity keeps such an input at 0."""
    return np.where(spread > 1e-14 * np.abs(mean), spread, of_constant)


def filled(values: Tensor, flagged: list[int]) -> Tensor:
    """Standardized values with the mean in each gap, followed by a flag for each of the `flagged` columns."""
    whole = values.nan_to_num(0, torch.inf, -torch.inf)
    return torch.cat([whole, values[..., flagged].isnan()], dim=-1) if flagged else whole


@dataclass
class Scaler:
    """Accumulates a mean and a standard deviation, piece by piece, and standardizes with them.

    Attributes:
        axis: Each place along this axis has its own statistics. With `None`, all values share theirs.
        is_target: In targets, missing values and the `ignore_index` are left unchanged.
        moments: The count, the mean and the sum of squared deviations.
        gaps: The number of missing values.
    """

    axis: int | None
    is_target: bool = False
    ignore_index: int | None = None
    names: list[str] | None = None
    ndim: int = 0
    moments: list[NDArray[np.float64]] = field(default_factory=list)
    gaps: Any = 0

    @property
    def feature_names(self) -> list[str] | None:
        if self.ndim > 2:
            return None
        names = list(map(str, range(self.moments[0].size)))
        return names + [f"{names[place]} is missing" for place in self._flagged()]

    def observe(self, name: str, raw: Any, rows: Tensor | None) -> None:
        self.names = self.names or (column_names(raw) if self.axis is not None else None)
        column = self._column(name, raw)
        self.ndim = len(column.shape)
        if isinstance(column, SparseColumn):
            # Dividing a rare word by its tiny spread would make it huge, so sparse columns are scaled to -1 to 1.
            matrix = column.values if rows is None else column.values[rows.numpy()]
            largest = np.zeros(column.shape[1])
            np.fmax.at(largest, matrix.indices, np.abs(matrix.data.astype(np.float64)))
            self.moments = [np.ones_like(largest), np.zeros_like(largest), largest**2]
            return
        for _, piece in column.scan(rows):
            self._add(piece.cpu().double().nan_to_num(torch.nan, torch.nan, torch.nan))  # infinity is refused later

    def encode(self, name: str, raw: Any, dtype: torch.dtype) -> Column:
        column = self._column(name, raw)
        shape, size = column.shape, self.moments[0].size
        if self.axis is not None and (len(shape) != self.ndim or shape[self.axis] != size):
            raise ValueError(
                f"{name} must have {self.ndim} axes and {size} {'columns' if self.axis == -1 else 'channels'}, as in "
                f"the first fit; got shape {shape}. A single sample needs an axis for its row: x[None]."
            )
        return DerivedColumn([column], self._encoded, (*shape[:-1], shape[-1] + len(self._flagged())), dtype)

    def restore(self, values: Tensor, are_targets: bool = False) -> Tensor:
        """Outputs or targets in the user's units, in float64, which keeps large, close values apart."""
        mean, scale = self._statistics(wide := values.double())
        return self._keeping_ignored(wide, wide * scale + mean) if are_targets else wide * scale + mean

    def standardize(self, values: Tensor) -> Tensor:
        mean, scale = self._statistics(values)
        return (values - mean) / scale

    def _encoded(self, values: Tensor) -> Tensor:
        standard = self.standardize(values)
        return self._keeping_ignored(values, standard) if self.is_target else filled(standard, self._flagged())

    def _keeping_ignored(self, given: Tensor, changed: Tensor) -> Tensor:
        return changed if self.ignore_index is None else torch.where(given == self.ignore_index, given, changed)

    def _statistics(self, like: Tensor) -> list[Tensor]:
        count, mean, squares = self.moments
        scale = scale_of(mean, np.sqrt(squares / np.maximum(count, 1)), 1 if self.is_target else np.inf)
        shape = () if self.axis is None else (-1, *[1] * (like.ndim - 2) * (self.axis == 1))
        return [torch.from_numpy(each).to(like).view(shape) for each in (mean, scale)]

    def _flagged(self) -> list[int]:
        return np.flatnonzero(self.gaps * self.moments[0]).tolist() if self.axis == -1 and not self.is_target else []

    def _column(self, name: str, raw: Any) -> Column:
        present = column_names(raw)
        values = numbers_of(name, raw, order_of(name, present, self.names) if present and self.names else None)
        is_narrow = str(values.dtype).removeprefix("torch.") in ("uint8", "float16", "bfloat16", "float32")
        values = values[:, None] if values.ndim == 1 and not self.is_target else values
        return column_of(values, torch.float32 if is_narrow else torch.float64)

    def _add(self, piece: Tensor) -> None:
        """Update the moments by Chan's formula, which stays accurate when the mean is large."""
        piece = piece.reshape(-1, 1) if self.axis is None else piece.movedim(self.axis, -1).flatten(0, -2)
        if self.ignore_index is not None:
            piece = piece.masked_fill(piece == self.ignore_index, torch.nan)
        count = len(piece) - piece.isnan().sum(0)
        mean = piece.nansum(0) / count.clamp(min=1)
        new = [each.double().numpy() for each in (count, mean, (piece - mean).square_().nansum(0))]
        self.gaps = self.gaps + len(piece) - new[0]
        old = self.moments or [np.zeros_like(new[0])] * 3
        total, step = old[0] + new[0], new[1] - old[1]
        share = new[0] / np.maximum(total, 1)
        self.moments = [total, old[1] + step * share, old[2] + new[2] + step**2 * old[0] * share]
