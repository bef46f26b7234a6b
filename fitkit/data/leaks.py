"""Signs that rows follow one another in time, so that a random split would validate on what training has seen."""

from typing import Any

import narwhals as nw

from fitkit.data.frames import index_of, is_frame, wrapped
from fitkit.data.windows import ReadRows, input_with_windows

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


def check_no_overlap(rows: int, read: ReadRows) -> None:
    """Refuse rows that are overlapping windows of a series."""
    if name := input_with_windows(rows, read):
        raise ValueError(
            f"The rows of {name} are overlapping windows of a series, so a random split would validate on values "
            f"that training has seen. {_REMEDY} Shuffled windows must be put back in time order for by='tail'."
        )
