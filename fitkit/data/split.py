"""Holding out rows for validation."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fitkit._utils.checks import number, one_of, whole_number
from fitkit.data.batch import Batch, as_batch, map_leaves, named_leaves, target_of
from fitkit.data.columns import is_pandas
from fitkit.data.forms import ArrayLike, Data, is_arrays
from fitkit.data.schema import check_rows_pair_up

Rows = NDArray[np.int64]
Arrays = TypeVar("Arrays", bound=Data)
By: TypeAlias = Literal["random", "tail"]
Groups: TypeAlias = ArrayLike | Sequence[object] | None


def split(
    data: Arrays, fraction: float, by: By = "random", groups: Groups = None, seed: int = 0
) -> tuple[Arrays, Arrays]:
    """Return `(train, val)` in the form of `data`, with `fraction` of the rows in `val`.

    Class labels are stratified, and both parts keep the rows' order.

    Args:
        data: Arrays, as `fit` takes them.
        fraction: The share to hold out, between 0 and 1.
        by: `"random"`, or `"tail"` to hold out the last rows of a time series.
        groups: One label per row. The rows of a group stay on one side.
        seed: Chooses the random rows. The global generators are not used.

    Example:
        ```python
        train, val = fitkit.split((X, y), 0.2)
        ```
    """
    train, val = split_rows(data, fraction, by, groups, seed)
    arrays = tuple(as_batch(data))[: len(data)] if isinstance(data, tuple) and type(data) is tuple else data
    return _take(arrays, train), _take(arrays, val)


def split_rows(
    data: Data, fraction: float, by: By = "random", groups: Groups = None, seed: int = 0
) -> tuple[Rows, Rows]:
    fraction = number("The validation fraction", fraction, below=1, positive=True)
    one_of("by", by, ("random", "tail"))
    check_splittable(data)
    batch = as_batch(data)
    arrays = named_leaves(batch)
    rows = check_rows_pair_up(arrays if groups is None else arrays | {"groups": groups})
    _check_time_order(arrays, by, groups)
    if rows < 2:
        raise ValueError("A split needs at least two rows, got one.")
    wanted = min(max(round(rows * fraction), 1), rows - 1)
    random = np.random.default_rng(whole_number("seed", seed, least=0))
    held_out = np.zeros(rows, dtype=bool)
    if groups is not None:
        held_out = _whole_groups(_as_numpy(groups), wanted, random if by == "random" else None)
    elif by == "tail":
        held_out[-wanted:] = True
    else:
        held_out[_stratified(_classes(batch, rows), wanted, random)] = True
    return np.flatnonzero(~held_out), np.flatnonzero(held_out)


def check_splittable(data: object) -> None:
    if not is_arrays(data):
        raise TypeError(
            f"Only arrays such as (X, y) can be split by a fraction, got a {type(data).__name__}. "
            "Split a Dataset with torch.utils.data.random_split, and pass both parts to fit."
        )


def _check_time_order(arrays: dict[str, Any], by: By, groups: Groups) -> None:
    for name, array in arrays.items():
        if not is_pandas(array):
            continue
        levels = [array.index.get_level_values(level) for level in range(array.index.nlevels)]
        for times in levels:
            if times.inferred_type not in ("datetime64", "datetime", "date", "period", "timedelta64"):
                continue
            if by == "random" and groups is None:
                raise ValueError(
                    f"{name} is indexed by time, so a random split would train on the future. Use "
                    "fitkit.split(data, fraction, by='tail'), or drop the index if order does not matter."
                )
            if by == "tail" and not times.is_monotonic_increasing:
                raise ValueError(f"by='tail' holds out the last rows, but {name} is not sorted by time.")


def _classes(batch: Batch, rows: int) -> Rows:
    """Each row's class, or one class for all where the targets are not class labels."""
    target = target_of(batch)
    one_class = np.zeros(rows, dtype=np.int64)
    if target is None or isinstance(target, tuple | dict):
        return one_class
    labels = _as_numpy(target)
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf":
        is_one_hot = np.isin(labels[0], (0, 1)).all() and (labels.sum(axis=1) == 1).all()
        return labels.argmax(axis=1) if is_one_hot else one_class
    if labels.size != rows or (labels.dtype.kind == "f" and (labels != labels.round()).any()):
        return one_class
    classes = _codes(labels)
    return classes if classes.max() < max(2, rows // 2) else one_class


def _stratified(classes: Rows, wanted: int, random: np.random.Generator) -> Rows:
    """Evenly spaced picks from the rows sorted by class give each class its share, to within one row."""
    order = random.permutation(len(classes))
    has_company = np.bincount(classes)[classes[order]] > 1
    if has_company.sum() > wanted:  # the only row of a class is needed for training
        order = order[has_company]
    order = order[np.argsort(classes[order], kind="stable")]
    return order[(2 * np.arange(wanted) + 1) * len(order) // (2 * wanted)]


def _whole_groups(groups: NDArray[Any], wanted: int, random: np.random.Generator | None) -> NDArray[np.bool_]:
    codes = _codes(groups)
    sizes = np.bincount(codes)
    if len(sizes) < 2 or len(codes) != len(groups):
        raise ValueError("groups must give one label per row, and at least two different ones.")
    if random is None:
        last_row = np.zeros(len(sizes), dtype=np.int64)
        np.maximum.at(last_row, codes, np.arange(len(codes)))
        order = np.argsort(-last_row)
    else:
        order = random.permutation(len(sizes))
    taken = np.abs(np.cumsum(sizes[order])[:-1] - wanted).argmin() + 1
    return np.isin(codes, order[:taken])


def _codes(labels: NDArray[Any]) -> Rows:
    comparable = labels.astype(str) if labels.dtype.kind == "O" else labels
    return np.unique(comparable.ravel(), return_inverse=True)[1]


def _as_numpy(values: Any) -> NDArray[Any]:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _take(data: Any, rows: Rows) -> Any:
    def take(array: Any) -> Any:
        if isinstance(array, list):
            return [array[row] for row in rows]
        return array.iloc[rows] if is_pandas(array) else array[rows]

    return map_leaves(take, data, lists=False)
