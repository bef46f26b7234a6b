"""A raw table as numbers: standardized amounts, flags for their gaps, and one-hot categories."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fitkit._utils.names import abridged
from fitkit.data.columns import Column, DerivedColumn
from fitkit.data.preprocessing.column_roles import Role, role_of
from fitkit.data.preprocessing.fields import Field, fields_of, is_records
from fitkit.data.preprocessing.scaling import filled, scale_of

MOST_CATEGORIES = 100
FEWEST_ROWS = 2  # of a category that gets a feature of its own


@dataclass
class TableEncoder:
    """What the training rows showed about each column.

    Attributes:
        columns: The names of all columns, in their first order, the dropped ones included.
        numbers: The mean and the scale of each column of numbers.
        flagged: The columns of numbers that had missing values.
        categories: The values that have a feature each, where `None` is a gap. All others share one more.
        shares: For each column without rare values, the fraction of the training rows that has each value.
    """

    declared: Mapping[str, Role]
    columns: list[str] = field(default_factory=list)
    numbers: dict[str, tuple[float, float]] = field(default_factory=dict)
    flagged: list[str] = field(default_factory=list)
    categories: dict[str, list[str | None]] = field(default_factory=dict)
    shares: dict[str, list[float]] = field(default_factory=dict)

    @property
    def roles(self) -> dict[str, Role]:
        return {
            k: "number" if k in self.numbers else "category" if k in self.categories else "drop" for k in self.columns
        }

    @property
    def feature_names(self) -> list[str]:
        names = [*self.numbers, *(f"{name} is missing" for name in self.flagged)]
        for name, values in self.categories.items():
            names += [f"{name} is missing" if value is None else f"{name}={value}" for value in values]
            names.append(f"{name} is rare or new")
        return names

    def observe(self, name: str, raw: Any, rows: Tensor | None) -> None:
        if self.numbers or self.categories:
            raise TypeError(f"preprocess needs a table whole, but {name} comes in batches. Pass it as in fit((X, y)).")
        fields, chosen = fields_of(name, raw), slice(None) if rows is None else rows.numpy()
        self.columns = self.columns or list(fields)
        fields |= {key: Field(key, [None] * len(raw)) for key in self.columns if key not in fields}
        for key in self.columns:
            column = fields.pop(key)  # which frees what it has cached
            role = self.declared.get(key) or role_of(key, column)
            if role == "number":
                values = _finite(column)[chosen]
                present = values[~np.isnan(values)]
                mean, spread = (present.mean(), present.std()) if len(present) else (0.0, 0.0)
                self.numbers[key] = float(mean), float(scale_of(mean, spread, math.inf))
                self.flagged += [key] * (0 < len(present) < len(values))
            elif role == "category":
                codes, keys = column.categories()
                self.categories[key] = kept = _commonest(
                    keys, counts := np.bincount(codes[chosen], minlength=len(keys))
                )
                if len(kept) == np.count_nonzero(counts):
                    self.shares[key] = [float(counts[keys.index(value)] / counts.sum()) for value in kept]
        if not (self.numbers or self.categories):
            raise ValueError(f"{name} has no columns to train on. Keep at least one that is not 'drop'.")

    def encode(self, name: str, raw: Any, dtype: torch.dtype) -> Column:
        """Categories are kept as codes, and become one-hot only as rows are read."""
        fields = self._fields(name, raw)
        rows, width = len(next(iter(fields.values()))), len(self.feature_names)
        numbers = np.empty((rows, len(self.numbers)), np.float64 if dtype is torch.float64 else np.float32)
        for place, (key, (mean, scale)) in enumerate(self.numbers.items()):
            numbers[:, place] = (_finite(fields.pop(key)) - mean) / scale
        hot = np.empty((rows, len(self.categories)), np.int16 if width < 2**15 else np.int32)
        first, spread = len(self.numbers) + len(self.flagged), {}
        for place, (key, values) in enumerate(self.categories.items()):
            codes, keys = fields.pop(key).categories()
            places = _places_among(values, keys)
            hot[:, place] = (first + np.array(places, hot.dtype))[codes]
            if key in self.shares and len(values) in places:
                spread[first] = torch.tensor([*self.shares[key], 0], dtype=dtype)
            first += len(values) + 1
        flagged = [place for place, key in enumerate(self.numbers) if key in self.flagged]
        parts = [Column(torch.from_numpy(numbers), dtype), Column(torch.from_numpy(hot), torch.int64)]
        return DerivedColumn(parts, partial(_expanded, flagged, width, spread), (rows, width), dtype)

    def _fields(self, name: str, raw: Any) -> dict[str, Field]:
        """The columns of `raw`, checked for missing ones. Extra columns, such as an id or the target, are allowed."""
        fields = fields_of(name, raw, self.columns)
        missing = [key for key in (*self.numbers, *self.categories) if key not in fields]
        unexpected = [key for key in fields if key not in self.columns]
        if missing and (unexpected or not is_records(raw)):  # a dict may omit a value, but not misspell a key
            raise ValueError(
                f"{name} must have the columns that the model was fitted on. Missing: {abridged(missing)}. "
                f"Unexpected: {abridged(unexpected) or 'none'}. Give None for a value that is not known."
            )
        return fields | {key: Field(key, [None] * len(raw)) for key in missing}


def _finite(column: Field) -> NDArray[np.float64]:
    values = column.numbers()
    if len(rows := np.flatnonzero(np.isinf(values))):
        raise ValueError(
            f"{column.title} must be finite, but has {values[rows[0]]} at row {rows[0]} (counting from 0). "
            "Replace such values with a number, or with NaN to mark them as missing."
        )
    return values


def _commonest(keys: list[str | None], counts: NDArray[np.intp]) -> list[str | None]:
    """The categories that get a feature each, in an order that does not depend on the order of the rows."""
    ranked = sorted(zip((-counts).tolist(), keys, strict=True), key=lambda pair: (pair[0], pair[1] or ""))
    kept = [key for negative, key in ranked[:MOST_CATEGORIES] if -negative >= FEWEST_ROWS]
    return sorted(kept, key=lambda key: (key is None, key))


def _places_among(values: list[str | None], keys: list[str | None]) -> list[int]:
    """Each key's position in `values`, or `len(values)` if it is new. 1 also matches True, and 2134 "02134"."""
    exact, loose = {value: place for place, value in enumerate(values)}, list(map(_loosely, values))
    counts = Counter(loose)
    alike = {value: place for place, value in enumerate(loose) if counts[value] == 1}
    return [exact[key] if key in exact else alike.get(_loosely(key), len(values)) for key in keys]


def _loosely(key: str | None) -> str | None:
    if key is None:
        return None
    text = {"true": "1", "false": "0"}.get(key.strip().lower(), key.strip())
    return text.lstrip("0") if text.isdigit() else text


def _expanded(flagged: list[int], width: int, spread: dict[int, Tensor], numbers: Tensor, hot: Tensor) -> Tensor:
    """Build the features. Where "rare or new" was never trained, a new value gets the shares in `spread` instead."""
    features = filled(numbers, flagged)
    if features.shape[1] == width:
        return features
    features = torch.nn.functional.pad(features, (0, width - features.shape[1])).scatter_(1, hot, 1)
    for first, shares in spread.items():
        block = features[:, first : first + len(shares)]
        block.copy_(torch.where(block[:, -1:] == 1, shares, block))
    return features
