"""Signs that rows follow one another in time, so that a random split would validate on what training has seen."""

from collections.abc import Callable
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

from fitkit.data.frames import index_of, is_frame, wrapped

RUNS, RUN_LENGTH = 4, 9  # the neighbouring rows that are looked at
FEWEST_PAIRS = 8
MOST_COLUMNS = 4096
_REMEDY = (
    "Hold out the last rows with fitkit.split(data, fraction, by='tail'). If the order does not matter, say so with "
    "fitkit.split(data, fraction, by='random'). cross_validate and compare take the same by."
)


def times_of(array: object) -> list[Any]:
    """The levels of a pandas index that are times."""
    index = index_of(array)
    levels = [] if index is None else [index.get_level_values(level) for level in range(index.nlevels)]
    return [
        each for each in levels if each.inferred_type in ("datetime64", "datetime", "date", "period", "timedelta64")
    ]


def runs_backwards(array: object) -> bool:
    """Whether a frame has columns of dates, and each of them has its newest first."""
    frame = wrapped(array) if is_frame(array) else None
    columns = frame.iter_columns() if isinstance(frame, nw.DataFrame) else ()
    dates = [column for column in columns if column.dtype in (nw.Date, nw.Datetime) and not column.null_count()]
    return bool(dates) and all(column.is_sorted(descending=True) and column[0] != column[-1] for column in dates)


def check_not_timed(name: str, array: object, remedy: str = _REMEDY) -> None:
    if times_of(array):
        raise ValueError(f"{name} is indexed by time, so a random split would train on the future. {remedy}")


def check_no_overlap(rows: int, read: Callable[[NDArray[np.int64]], dict[str, NDArray[Any]]]) -> None:
    """Refuse windows of a series. `read` gives some rows of each input."""
    if rows <= FEWEST_PAIRS:
        return
    length = min(RUN_LENGTH, rows)
    runs = np.linspace(0, rows - length, min(RUNS, rows // length)).astype(np.int64)[:, None] + np.arange(length)
    for name, values in read(runs.ravel()).items():
        if values.ndim < 2 or not values.size or values.dtype.kind not in "iuf":
            continue
        by_run = values.reshape(*runs.shape, *values.shape[1:])
        earlier, later = (part.reshape(-1, *values.shape[1:]) for part in (by_run[:, :-1], by_run[:, 1:]))
        if _has_lagged_columns(earlier, later) or any(_slides_along(earlier, later, a) for a in range(1, values.ndim)):
            raise ValueError(
                f"The rows of {name} are overlapping windows of a series, so a random split would validate on values "
                f"that training has seen. {_REMEDY}"
            )


def _has_lagged_columns(earlier: NDArray[Any], later: NDArray[Any]) -> bool:
    """Whether a quarter of the columns repeat another column of the row before. Ranks show that at any scale."""
    if earlier[0].size > MOST_COLUMNS:
        return False
    earlier, later = (part.reshape(len(part), -1) for part in (earlier, later))
    before, after = (np.argsort(part, axis=0, kind="stable").T for part in (earlier, later))
    distinct = (np.diff(np.sort(later, axis=0), axis=0) != 0).sum(axis=0)
    is_telling = (distinct >= FEWEST_PAIRS) & (before != after).any(axis=1)  # a trend keeps its ranks anyway
    known = {ranks.tobytes() for ranks in before}
    return 4 * sum(ranks.tobytes() in known for ranks in after[is_telling]) >= len(after) > 0


def _slides_along(earlier: NDArray[Any], later: NDArray[Any], axis: int) -> bool:
    first, second = (np.moveaxis(part, axis, 1).reshape(len(part), part.shape[axis], -1) for part in (earlier, later))
    return _slides(first, second) or _slides(first[:, ::-1], second[:, ::-1])  # lags may be newest first


def _slides(earlier: NDArray[Any], later: NDArray[Any]) -> bool:
    """Whether each `later` window, of shape (time, features), begins in the first three quarters of the one before."""
    length = earlier.shape[1]
    # Neighbours that begin alike, as images with a blank border do, are no evidence.
    is_telling = (earlier[:, 0] != later[:, 0]).any(axis=1)
    if length < 2 or is_telling.sum() < FEWEST_PAIRS:
        return False
    begins_there = (earlier[is_telling, 1 : max(2, 3 * length // 4 + 1)] == later[is_telling, :1]).all(axis=2)
    for stride in np.flatnonzero(begins_there.mean(axis=0) >= 0.5) + 1:
        overlaps = (earlier[:, stride:] == later[:, :-stride]).all(axis=(1, 2))
        # With many different values, a match is no accident. The other pairs then lie where one series ends.
        is_varied = len(np.unique(later[:, 0], axis=0)) > len(later) // 2
        least = 0.5 if is_varied else 0.95
        if overlaps.mean() >= least and overlaps[is_telling].mean() >= least:
            return True
    return False
