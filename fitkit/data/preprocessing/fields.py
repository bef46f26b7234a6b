"""The columns of a raw table, whether that is a frame, a list of records or an array."""

import datetime
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import cached_property
from itertools import chain, count
from numbers import Real
from typing import Any, Literal

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fitkit.data.frames import column_names, is_frame, wrapped

CHUNK_ROWS = 1 << 16
NO_NUMBER = ("", "na", "n/a", "nan", "null", "none", "?")  # how files spell a missing number
_DATE = re.compile(
    r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d?[- ][A-Za-z]{3}[- ]\d\d(\d\d)?)([ T].*)?"
    r"|(19|20)\d\d-(0[1-9]|1[0-2])|\d\d?:\d\d(:\d\d)?"
)
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T].*)?)?")
_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


class Field:
    """One column, which can be read as numbers or as categories. `title` is what an error calls it."""

    def __init__(self, title: str, values: "nw.Series[Any] | NDArray[Any] | list[Any]") -> None:
        self.title, self.values = title, values

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def kind(self) -> Literal["number", "category", "text", "date"]:
        """The kind of values. Only a categorical dtype gives "category". Booleans count as "text"."""
        if self._is_numeric():
            return "number"
        if isinstance(self.values, nw.Series) and self.values.dtype in (nw.Categorical, nw.Enum):
            return "category"
        if isinstance(self.values, nw.Series) and self.values.dtype.is_temporal():
            return "date"
        present = [value for value in self._factorized[1] if _key_of(value) is not None]
        if present and all(isinstance(value, Real | Decimal) and not isinstance(value, bool) for value in present):
            return "number"
        return "date" if 2 * sum(map(_is_date, present)) > len(present) else "text"

    @property
    def holds_text(self) -> bool:
        return not self._is_numeric() and any(isinstance(value, str) for value in self._factorized[1])

    def numbers(self) -> NDArray[np.float64]:
        """The values as floats, with NaN for missing ones. A date becomes its seconds since 1970."""
        if self._is_numeric():
            values = self.values.cast(nw.Float64).to_numpy() if isinstance(self.values, nw.Series) else self.values
            return np.asarray(values, dtype=np.float64)
        codes, distinct = self._factorized
        return np.array([self._number_of(value) for value in distinct], dtype=np.float64)[codes]

    def categories(self) -> tuple[NDArray[np.int32], list[str | None]]:
        """A code for each row, and the distinct values as text that the codes index. `None` means missing."""
        codes, distinct = self._factorized
        keys = list(map(_key_of, distinct))
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        if len(places) < len(keys):  # each library has its own mark for a gap
            codes = np.array([places[key] for key in keys], dtype=np.int32)[codes]
        return codes, list(places)

    def _is_numeric(self) -> bool:
        if isinstance(self.values, nw.Series):
            return self.values.dtype.is_numeric()
        return isinstance(self.values, np.ndarray) and self.values.dtype.kind in "iuf"

    @cached_property
    def _factorized(self) -> tuple[NDArray[np.int32], list[Any]]:
        places: dict[Any, int] = defaultdict(count().__next__)
        try:
            codes = np.fromiter(map(places.__getitem__, chain.from_iterable(self._chunks())), np.int32, len(self))
        except TypeError as error:
            raise TypeError(f"{self.title} must hold one number or one text in each row: {error}.") from error
        return codes, list(places)

    def _chunks(self) -> Iterator[list[Any]]:
        for start in range(0, len(self), CHUNK_ROWS):
            chunk = self.values[start : start + CHUNK_ROWS] if len(self) > CHUNK_ROWS else self.values
            if isinstance(chunk, np.ndarray):
                yield list(chunk) if chunk.dtype.kind in "mM" else chunk.tolist()
            else:
                yield chunk if isinstance(chunk, list) else chunk.to_list()

    def _number_of(self, value: Any) -> float:
        if _key_of(value) is None or (isinstance(value, str) and value.strip().lower() in NO_NUMBER):
            return np.nan
        try:
            if isinstance(value, datetime.datetime):
                return value.replace(tzinfo=value.tzinfo or datetime.timezone.utc).timestamp()
            if isinstance(value, datetime.time):
                return value.hour * 3600.0 + value.minute * 60 + value.second
            if isinstance(value, datetime.timedelta | np.timedelta64):
                return float(np.timedelta64(value) / np.timedelta64(1, "s"))
            if isinstance(value, datetime.date | np.datetime64) or (
                isinstance(value, str) and _ISO_DATE.fullmatch(value)
            ):
                return float(np.array(value, "datetime64[s]").astype(np.int64))
            return float(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.title} must hold numbers, but holds {value!r:.60}.") from error


def is_records(raw: object) -> bool:
    return isinstance(raw, list) and bool(raw) and isinstance(raw[0], Mapping)


def is_raw_table(raw: Any) -> bool:
    """Whether this has names or may hold text, so that each column must be looked at by itself."""
    if isinstance(raw, list) and raw and not isinstance(raw[0], Tensor | np.ndarray | Mapping):
        rows = raw if isinstance(raw[0], list | tuple) else [raw]
        return any(isinstance(item, str | bool | None) for row in rows for item in row)
    return is_frame(raw) or is_records(raw) or (isinstance(raw, np.ndarray) and raw.dtype.kind in "OUT")


def names_of(raw: Any) -> list[str] | None:
    """The names of the columns, if they have any."""
    return list(map(str, dict.fromkeys(chain.from_iterable(raw)))) if is_records(raw) else column_names(raw)


def fields_of(name: str, raw: Any, names: list[str] | None = None) -> dict[str, Field]:
    """Each column by name. Unnamed columns are called by `names`, or else by their positions."""
    own = names_of(raw)
    columns: list[Any]
    if is_records(raw):
        columns = [[record.get(key) for record in raw] for key in dict.fromkeys(chain.from_iterable(raw))]
    elif is_frame(raw):
        columns = [frame] if isinstance(frame := wrapped(raw), nw.Series) else list(frame.iter_columns())
    else:
        array = raw.numpy(force=True) if isinstance(raw, Tensor) else raw
        array = np.array(array, dtype=object) if isinstance(array, list) else np.asarray(array)
        if array.ndim not in (1, 2):
            raise ValueError(f"{name} must be a table of rows and columns, got shape {array.shape}.")
        columns = list(array.reshape(len(array), -1).T)
    if own is None and names is not None and len(names) != len(columns):
        raise ValueError(
            f"{name} must have the {len(names)} columns that the model was fitted on, got {len(columns)}. "
            "A single row needs a list around it."
        )
    keys = own if own is not None else names or list(map(str, range(len(columns))))
    if len(set(keys)) < len(keys):
        repeated = next(key for key in keys if keys.count(key) > 1)
        raise ValueError(f"Columns are matched by name, but {name} has several named {repeated!r}. Rename them.")
    return {key: Field(f"Column {key!r} of {name}", column) for key, column in zip(keys, columns, strict=True)}


def _is_date(value: Any) -> bool:
    is_written = isinstance(value, str) and _DATE.fullmatch(value) is not None
    return is_written or isinstance(value, _TIMES) or type(value).__name__ == "Period"


def _key_of(value: Any) -> str | None:
    """A value as text, or `None` if it is missing. 7 and 7.0 share a key, since a NaN turns integers into floats."""
    if isinstance(value, str):
        return str(value) if value.strip() else None
    if value is None or type(value).__name__ == "NAType" or value != value:
        return None
    return str(int(value)) if isinstance(value, float | np.floating) and value.is_integer() else str(value)
