"""Frames and series of any library, through narwhals."""

from typing import Any, NamedTuple, TypeAlias

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

from fitkit._utils.names import abridged

Frame: TypeAlias = "nw.DataFrame[Any] | nw.Series[Any]"


class _Kind(NamedTuple):
    """What narwhals makes of the objects of one type."""

    wrapper: type | None
    is_pandas: bool


_KINDS: dict[type, _Kind] = {}  # asking narwhals takes longer than converting a small batch


def is_frame(value: object) -> bool:
    """Whether this is a frame or a series."""
    return _kind_of(value).wrapper in (nw.DataFrame, nw.Series)


def check_readable(value: object) -> None:
    """Refuse a lazy frame, and any table whose columns narwhals cannot match by name."""
    if _kind_of(value).wrapper is nw.LazyFrame:
        raise TypeError(f"The data is a {type(value).__name__}, which has no rows yet. Collect it first.")
    if hasattr(type(value), "columns"):
        raise TypeError(f"A {type(value).__name__} cannot be read by name. Make it a pandas, polars or PyArrow table.")


def wrapped(native: Any) -> Frame:
    if _kind_of(native) == (nw.DataFrame, True):  # narwhals takes neither repeated names nor numbers as names
        native = native.set_axis([str(place) for place in range(native.shape[1])], axis=1)
    return nw.from_native(native, eager_only=True, allow_series=True)  # type: ignore[no-any-return]


def column_names(native: Any) -> list[str] | None:
    """The names of a frame's columns. A series, or anything else, has none."""
    wrapper, is_pandas = _kind_of(native)
    if wrapper is not nw.DataFrame:
        return None
    return [str(name) for name in (native if is_pandas else nw.from_native(native)).columns]


def columns_of(native: Any) -> dict[str, Any]:
    """A frame's columns by name, each as a series of its library."""
    frame, names = wrapped(native), column_names(native)
    assert isinstance(frame, nw.DataFrame) and names is not None
    return {name: series.alias(name).to_native() for name, series in zip(names, frame.iter_columns(), strict=True)}


def index_of(value: Any) -> Any:
    """The index of a pandas object, or `None`."""
    return value.index if _kind_of(value).is_pandas else None


def take_rows(native: Any, rows: NDArray[np.int64]) -> Any:
    return native.iloc[rows] if index_of(native) is not None else wrapped(native)[rows].to_native()


def arrays_of(name: str, native: Any, order: list[int] | None) -> list[tuple[str, NDArray[Any]]]:
    """The values of a frame or series, each with its name for error messages.

    A frame of one numeric dtype is one array, which shares its memory where the library allows. Any other is an
    array for each column. `order` reorders the columns, unless it is `None`.
    """
    frame, names = wrapped(native), column_names(native)
    if isinstance(frame, nw.Series):
        return [(f"Column {frame.name!r} of {name}" if frame.name else name, _values(frame))]
    if not names:
        raise ValueError(f"{name} must have at least one column, but this frame has no columns.")
    frame = frame if order is None else frame.select(nw.nth(order))
    dtype, *others = set(frame.schema.dtypes())
    if not others and dtype.is_numeric() and (whole := frame.to_numpy()).dtype.kind in "iuf":
        return [(name, whole)]
    pairs = zip(order or range(len(names)), frame.iter_columns(), strict=True)
    return [(f"Column {names[place]!r} of {name}", _values(series)[:, None]) for place, series in pairs]


def order_of(name: str, present: list[str], known: list[str]) -> list[int] | None:
    """The position in `present` of each of the `known` columns, or `None` if the order is the same."""
    if present == known:
        return None
    if sorted(present) != sorted(known) or len(set(known)) < len(known):
        missing = abridged([column for column in known if column not in present]) or "none"
        extra = abridged([column for column in present if column not in known]) or "none"
        raise ValueError(
            f"{name} must have the columns that the model was fitted on, each once. Missing: {missing}. "
            f"Unexpected: {extra}. To go by position instead, pass {name}.to_numpy()."
        )
    places = {column: place for place, column in enumerate(present)}
    return [places[column] for column in known]


def _kind_of(value: Any) -> _Kind:
    if type(value) not in _KINDS:
        if nw.dependencies.is_pandas_like_dataframe(value):
            _KINDS[type(value)] = _Kind(nw.DataFrame, True)
        else:
            found = nw.from_native(value, allow_series=True, pass_through=True)
            wrapper = next((kind for kind in (nw.DataFrame, nw.Series, nw.LazyFrame) if isinstance(found, kind)), None)
            _KINDS[type(value)] = _Kind(wrapper, nw.dependencies.is_pandas_like_series(value))
    return _KINDS[type(value)]


def _values(series: "nw.Series[Any]") -> NDArray[Any]:
    values = series.to_numpy()
    if values.dtype.kind == "O" and series.null_count():  # each library has its own marker for a missing value
        return np.where(series.is_null().to_numpy(), np.nan, values)
    return values
