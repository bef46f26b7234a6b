"""Holding out rows for validation."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, Literal, TypeAlias, TypeVar

import narwhals as nw
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from fitkit._utils.checks import number, one_of, whole_number
from fitkit._utils.rng import RNGState
from fitkit.data.batch import as_batch, leaves, map_leaves, named_leaves, target_of
from fitkit.data.columns import is_sparse
from fitkit.data.forms import ArrayLike, Data, is_arrays
from fitkit.data.frames import is_frame, take_rows, wrapped
from fitkit.data.leaks import check_no_overlap, check_not_timed, runs_backwards, times_of
from fitkit.data.loaders import length_of
from fitkit.data.rows import holds_rows, is_hugging_face
from fitkit.data.schema import check_rows_pair_up
from fitkit.data.strata import Rows, classes_of, group_folds, stratified, stratified_folds, whole_groups

Splittable = TypeVar("Splittable", bound=Data)
By: TypeAlias = Literal["random", "tail"]
Groups: TypeAlias = ArrayLike | Sequence[object] | None
# The sizes of this process's splits for which fitkit 0.1.0 chose other rows. Its checkpoints cannot resume on them.
CHANGED_SINCE_VERSION_1: set[tuple[int, int]] = set()


def split(
    data: Splittable, fraction: float, by: By | None = None, groups: Groups = None, seed: int = 0
) -> tuple[Splittable, Splittable]:
    """Return `(train, val)` in the form of `data`, with `fraction` of the rows in `val`.

    Class labels are stratified, and both parts keep the rows' order. Every process and run gets the same split.

    Args:
        data: Arrays, a list of rows, or a Dataset that has a length. A torch Dataset gives two `Subset`s.
        fraction: The share to hold out, between 0 and 1.
        by: `"tail"` holds out the last rows of a time series, and `"random"` any rows. Left out, it is random too,
            but refuses a frame indexed by time and overlapping windows.
        groups: One label per row. The rows of a group stay on one side. With `by="tail"`, the groups that begin last
            are held out, and later rows of the other groups are in neither part.
        seed: Chooses the random rows. The global generators are not used.

    Example:
        ```python
        train, val = fitkit.split((X, y), 0.2)
        ```
    """
    splitter = Splitter(data, fraction, by, groups, seed)
    splitter.check_no_leak()
    train, val = splitter.rows()
    if not np.array_equal(val, splitter.rows(are_classes=True)[1]):
        CHANGED_SINCE_VERSION_1.add((len(train), len(val)))
    return take(data, train), take(data, val)


class Splitter:
    """Checks the arguments of `split`, and chooses its rows."""

    def __init__(self, data: Any, fraction: float, by: By | None = None, groups: Groups = None, seed: int = 0) -> None:
        fraction = number("The validation fraction", fraction, below=1, positive=True)
        one_of("by", by, (None, "random", "tail"))
        self.data, self.by, self.seed = data, by, whole_number("seed", seed, least=0)
        _check_splittable(data)
        arrays = named_leaves(as_batch(data)) if is_arrays(data) else {"the data": range(len(data))}
        if isinstance(groups, str) or math.prod(getattr(groups, "shape", ())[1:]) > 1:
            raise ValueError("groups must be one column with a label for each row, such as table['patient'].")
        self.length = check_rows_pair_up(arrays if groups is None else arrays | {"groups": groups})
        if self.length < 2:
            raise ValueError("A split needs at least two rows, got one.")
        self.fraction = fraction
        self.wanted = min(max(round(self.length * fraction), 1), self.length - 1)
        self.groups = None if groups is None else _as_numpy(groups)
        self.labels = _labels_of(data) if groups is None and by != "tail" else None
        for name, array in arrays.items():
            if by is None and groups is None:
                check_not_timed(name, array)
            is_in_order = by != "tail" or all(times.is_monotonic_increasing for times in times_of(array))
            if not is_in_order or (by == "tail" and runs_backwards(array)):
                raise ValueError(f"by='tail' holds out the last rows, but {name} is not sorted by time.")

    def check_no_leak(self) -> None:
        if self.by is None and self.groups is None:
            check_no_overlap(self.length, partial(_inputs_at, self.data))

    def rows(self, are_classes: bool | None = None) -> tuple[Rows, Rows]:
        """The rows to train on and to hold out. `are_classes` says whether whole-number targets are labels."""
        random = np.random.default_rng(self.seed)
        held_out = np.zeros(self.length, dtype=bool)
        if self.groups is not None:
            held_out = whole_groups(self.groups, self.wanted, None if self.by == "tail" else random)
            if self.by == "tail":
                val = np.flatnonzero(held_out)
                return _rows_before(val, val, self.length), val
        elif self.by == "tail":
            held_out[-self.wanted :] = True
        else:
            held_out[stratified(classes_of(self.labels, self.length, are_classes), self.wanted, random)] = True
        return np.flatnonzero(~held_out), np.flatnonzero(held_out)

    def folds(self, count: int) -> list[tuple[Rows, Rows]]:
        """The training and held-out rows of disjoint folds. With `by="tail"`, each trains on earlier rows only."""
        random, everything = np.random.default_rng(self.seed), np.arange(self.length)
        if self.length < count + (self.by == "tail"):
            raise ValueError(f"{self.length} rows are too few for {count} folds. Use fewer folds.")
        if self.by == "tail":
            held_out = (
                group_folds(self.groups, self.fraction, count, None)
                if self.groups is not None
                else _last_runs(self.length, self.fraction, count)
            )
            later = [np.concatenate(held_out[: place + 1]) for place in range(count)]
            return [(_rows_before(rows, gone, self.length), rows) for gone, rows in zip(later, held_out, strict=True)][
                ::-1
            ]
        if self.groups is not None:
            held_out = group_folds(self.groups, self.fraction, count, random)
        else:
            held_out = stratified_folds(classes_of(self.labels, self.length, None), self.fraction, count, random)
        return [(np.delete(everything, rows), np.sort(rows)) for rows in held_out]


def _rows_before(val: Rows, excluded: Rows, length: int) -> Rows:
    """The training rows for a tail: those before the first row of `val`, other than the `excluded` ones."""
    train, available = np.setdiff1d(np.arange(val.min()), excluded), length - len(excluded)
    if 2 * len(train) < available:
        raise ValueError(
            "by='tail' trains on the rows from before the held-out groups begin, but these groups run side by side in "
            f"time, which leaves {len(train):,} of {available:,} rows. Leave out groups to validate on the future, "
            "leave out by to validate on new groups, or group the rows by their day or period."
        )
    return train


def _last_runs(length: int, share: float, count: int) -> list[Rows]:
    ends = [length - round(place * share * length) for place in range(count + 1)]
    return [np.arange(start, end) for end, start in pairwise(ends)]


def take(data: Any, rows: Rows) -> Any:
    """Some rows of `data`, in its own form."""
    if is_arrays(data):
        arrays = tuple(as_batch(data))[: len(data)] if type(data) is tuple else data
        return map_leaves(lambda array: _rows_of(array, rows), arrays, lists=False)
    if isinstance(data, list):
        return _rows_of(data, rows)
    return data.select(rows) if is_hugging_face(data) else Subset(data, rows.tolist())


def can_split(data: Any) -> bool:
    """Whether single rows can be taken from `data`. They cannot be from a loader or a list of batches."""
    return is_arrays(data) or (
        holds_rows(data) and not isinstance(data, IterableDataset) and length_of(data) is not None
    )


def _check_splittable(data: Any) -> None:
    if not (can_split(data) or isinstance(data, list)):
        remedy = "Pass its dataset instead" if isinstance(data, DataLoader) else "Give the validation data itself"
        raise TypeError(
            f"Only arrays, a list of rows or a Dataset with a length can be split by a fraction; got a "
            f"{type(data).__name__}. {remedy}."
        )


def _labels_of(data: Any) -> NDArray[Any] | None:
    """The targets, if they are one array that is available without reading the inputs."""
    if type(data) is Subset:
        labels = _labels_of(data.dataset)
        return None if labels is None else labels[np.asarray(data.indices, dtype=np.int64)]
    if type(data) is TensorDataset:
        return _labels_of(tuple(data.tensors)) if len(data.tensors) == 2 else None
    if is_arrays(data):
        target = target_of(as_batch(data))
        return None if target is None or isinstance(target, tuple | Mapping) or is_sparse(target) else _as_numpy(target)
    if is_hugging_face(data):
        name = next((name for name in ("labels", "label") if name in data.column_names), None)
        is_plain = name is not None and np.ndim((column := data.select_columns(name).with_format(None))[0][name]) == 0
        return np.asarray(column[:][name]) if is_plain else None
    targets = list(map(_label_of, data)) if isinstance(data, list) else getattr(data, "targets", None)
    if not isinstance(targets, list | Tensor | np.ndarray) or len(targets) != len(data):
        return None
    return _as_numpy(targets) if np.ndim(targets[0]) == 0 and targets[0] is not None else None


def _label_of(row: Any) -> Any:
    if isinstance(row, Mapping):
        return row.get("labels", row.get("label"))
    return row[1] if isinstance(row, tuple) and len(row) == 2 else None


def _inputs_at(data: Any, rows: Rows) -> dict[str, NDArray[Any] | list[NDArray[Any]]]:
    """Some rows of each input that has several numbers in a row."""
    if is_arrays(data):
        inputs = named_leaves(as_batch(data).x, "x").items()
        columns = {name: _rows_of(array, rows) for name, array in inputs if not is_sparse(array)}
    else:
        with RNGState(torch.device("cpu")).seeded(0):  # the Dataset may have a random transform
            items = [data[row] for row in rows.tolist()]
        parts = [leaves(item[:-1] or item if isinstance(item, tuple) else item, lists=False) for item in items]
        columns = {f"input {place}": list(column) for place, column in enumerate(zip(*parts, strict=False), start=1)}
    return {name: found for name, column in columns.items() if (found := _numeric_rows(column)) is not None}


def _numeric_rows(column: Any) -> NDArray[Any] | list[NDArray[Any]] | None:
    """One array, or a list of arrays if the rows differ in shape. `None` for text, scalars and other objects."""
    if is_frame(column) and isinstance(frame := wrapped(column), nw.DataFrame):
        column = frame.select(nw.selectors.numeric()).to_numpy()
    if isinstance(column, list) and not isinstance(column[0], Tensor | np.ndarray | list):
        return None
    with suppress(ValueError, TypeError, RuntimeError):
        values = column if isinstance(column, list) else _as_numpy(column)
        if not isinstance(values, list) and values.dtype.kind != "O":
            return values if values.ndim > 1 and values.size and values.dtype.kind in "iuf" else None
        rows = list(map(_as_numpy, values))
        if all(row.dtype.kind in "iuf" and row.ndim == rows[0].ndim > 0 for row in rows) and any(r.size for r in rows):
            return np.stack(rows) if len({row.shape for row in rows}) == 1 else rows
    return None


def _as_numpy(values: Any) -> NDArray[Any]:
    if isinstance(values, list) and values and isinstance(values[0], Tensor):
        values = torch.stack(values)
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return wrapped(values).to_numpy() if is_frame(values) else np.asarray(values)


def _rows_of(array: Any, rows: Rows) -> Any:
    if isinstance(array, list):
        return [array[row] for row in rows]
    return take_rows(array, rows) if is_frame(array) else (array.tocsr() if is_sparse(array) else array)[rows]
