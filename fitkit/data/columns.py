"""One array of the user's, read in pieces so that it is neither copied whole nor written to."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fitkit._utils import private
from fitkit.data.frames import arrays_of, check_readable, is_frame

SCAN_BYTES = 8 << 20
SMALL_BYTES = 32 << 20  # arrays up to this size may be copied whole


Rows: TypeAlias = Tensor | slice
ALL = slice(None)


class Column:
    """An array whose rows are read as new tensors of one dtype."""

    def __init__(self, values: Tensor | NDArray[Any], dtype: torch.dtype) -> None:
        self.values = _as_tensor_if_free(values)
        self.dtype = dtype
        self.shape = tuple(values.shape)
        self.row_bytes = max(1, math.prod(self.shape[1:]) * dtype.itemsize)

    def __len__(self) -> int:
        return int(self.shape[0])

    def stored(self) -> list[Any]:
        """The arrays that hold the rows."""
        return [self.values]

    def take(self, rows: Rows, *, copy: bool = True) -> Tensor:
        if not isinstance(self.values, Tensor):
            piece = self.values[rows if isinstance(rows, slice) else rows.cpu().numpy()]
            native = np.array(piece, dtype=piece.dtype.newbyteorder("="), order="C")
            return torch.from_numpy(native).to(self.dtype)
        if isinstance(rows, slice):
            values = self.values if rows is ALL else self.values[rows]
            return values.to(self.dtype, copy=copy, memory_format=torch.contiguous_format)
        values = self.values
        gathered = values.index_select(0, rows if rows.is_cpu and values.is_cpu else rows.to(values.device))
        return gathered if gathered.dtype is self.dtype else gathered.to(self.dtype)

    def take_into(self, tensor: Tensor, rows: Rows) -> None:
        tensor.copy_(self.take(rows, copy=False), non_blocking=tensor.is_cuda)

    def scan(self, rows: Tensor | None = None) -> Iterator[tuple[Rows, Tensor]]:
        """Yield the rows in pieces of bounded size. Do not write to them, since they may share the user's memory."""
        for piece in pieces(len(self), self.row_bytes, rows):
            yield piece, self.take(piece, copy=False).detach()

    def converted(self, device: torch.device) -> "Column":
        """This column as one tensor on `device`, from which rows are quickest to gather."""
        values = self.values
        if (
            type(self) is Column
            and isinstance(values, Tensor)
            and (values.dtype, values.device) == (self.dtype, device)
            and values.is_contiguous()
        ):
            return self
        whole = torch.empty(self.shape, dtype=self.dtype, device=device)
        for rows, piece in self.scan():
            whole[rows] = piece
        return Column(whole, self.dtype)

    def check_whole_numbers(self, name: str, feature_names: list[str] | None) -> None:
        """Refuse a column of whole numbers, which may be ids, if this dtype would round them."""
        exact = Column(self.values, torch.float64)
        limit = 2 / torch.finfo(self.dtype).eps
        is_whole: Any = True
        is_rounded: Any = False
        for _, piece in exact.scan():
            piece = piece.reshape(-1, self.shape[-1] if len(self.shape) > 1 else 1)
            is_whole = is_whole & ~(piece.frac().abs() > 0).any(dim=0)
            is_rounded = is_rounded | ((piece.abs() > limit) & (piece.to(self.dtype) != piece)).any(dim=0)
        if len(places := (is_whole & is_rounded).nonzero()):
            place = int(places[0])
            raise ValueError(
                f"Column {repr(feature_names[place]) if feature_names else place} of {name} has whole numbers above "
                f"{limit:,.0f}, which {self.dtype} cannot keep apart, and the module has an embedding. Pass ids as an "
                "integer input of their own, as in ((ids, features), y). If they are amounts, convert them to float32."
            )

    def check_finite(self, name: str, feature_names: list[str] | None, rows: Tensor | None = None) -> None:
        for span, piece in self.scan(rows) if self.dtype.is_floating_point else ():
            # A sum is the cheapest way to detect NaN or infinity, and allocates nothing.
            if math.isfinite(piece.sum()) or not len(places := (~piece.isfinite()).nonzero()):
                continue
            place, *rest = places[0].tolist()
            row = span.start + place if isinstance(span, slice) else int(span[place])
            column = repr(feature_names[rest[0]]) if feature_names and rest else ", ".join(map(str, rest))
            raise ValueError(
                f"{name} must be finite as {self.dtype}, but has {piece[(place, *rest)].item()} at row "
                f"{row}{f', column {column}' if rest else ''} (counting from 0). Fill in or "
                "drop such values, or pass check_finite=False if the model expects them."
            )


class DerivedColumn(Column):
    """A column that is computed from other columns as its rows are read, so it is never in memory all at once."""

    def __init__(
        self, parts: list[Column], derive: Callable[..., Tensor], shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self.parts, self.derive, self.values, self.shape, self.dtype = parts, derive, parts[0].values, shape, dtype
        self.row_bytes = max(1, math.prod(shape[1:]) * dtype.itemsize)

    def stored(self) -> list[Any]:
        return [array for part in self.parts for array in part.stored()]

    def take(self, rows: Rows, *, copy: bool = True) -> Tensor:
        return self.derive(*(part.take(rows, copy=False) for part in self.parts)).to(self.dtype).contiguous()

    def check_finite(self, name: str, feature_names: list[str] | None, rows: Tensor | None = None) -> None:
        if not (isinstance(self.parts[0], SparseColumn) and self.parts[0].is_finite()):
            super().check_finite(name, feature_names, rows)


class SparseColumn(Column):
    """One of SciPy's matrices in CSR format, whose rows become dense only as they are read."""

    def stored(self) -> list[Any]:
        return [self.values.data, self.values.indices, self.values.indptr]

    def take(self, rows: Rows, *, copy: bool = True) -> Tensor:
        piece = self.values[rows if isinstance(rows, slice) else rows.cpu().numpy()]
        piece = piece.astype(np.float32) if self.dtype is torch.float32 else piece
        return torch.from_numpy(piece.toarray()).to(self.dtype)

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values.data).all())

    def check_whole_numbers(self, name: str, feature_names: list[str] | None) -> None:
        """A sparse matrix holds no ids."""

    def check_finite(self, name: str, feature_names: list[str] | None, rows: Tensor | None = None) -> None:
        if not self.is_finite():
            super().check_finite(name, feature_names, rows)


def column_of(values: Any, dtype: torch.dtype) -> Column:
    return (SparseColumn if is_sparse(values) else Column)(values, dtype)


def is_sparse(values: object) -> bool:
    return hasattr(type(values), "tocsr")


def pieces(length: int, row_bytes: int, rows: Tensor | None = None) -> Iterable[Rows]:
    """The given `rows`, or else all of an array of `length`, in pieces of a bounded size."""
    size = max(1, SCAN_BYTES // row_bytes)
    return (slice(start, start + size) for start in range(0, length, size)) if rows is None else rows.split(size)


def is_trainable(tensor: Tensor) -> bool:
    """Whether the data is itself trained, as latent codes are. A stored output that requires grad is not."""
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and private.base_of(tensor).is_leaf)


def numbers_of(name: str, raw: Any, order: list[int] | None = None) -> Any:
    """`raw` as a tensor or a NumPy or SciPy array, without a copy if possible. `order` reorders a frame's columns."""
    values: Any
    if isinstance(raw, Tensor):
        values = raw if is_trainable(raw) else raw.detach()
    elif is_frame(raw):
        arrays = [_numeric(label, array) for label, array in arrays_of(name, raw, order)]
        if len(arrays) > 1:
            arrays = [np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)]
        values = arrays[0]
    elif is_sparse(raw):
        return raw.tocsr()
    elif isinstance(raw, np.ma.MaskedArray):
        values = np.ma.filled(raw.astype(float), np.nan) if np.ma.is_masked(raw) else raw.data
    else:
        check_readable(raw)
        try:
            is_tensors = isinstance(raw, list) and raw and isinstance(raw[0], Tensor)
            values = torch.stack(raw).detach() if is_tensors else np.asarray(raw)
        except (ValueError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"The rows of {name} must all have one shape. Pad them, or use a DataLoader with a "
                "collate_fn. Several inputs go in a tuple, not a list: ((x1, x2), y)."
            ) from error
    if values.ndim == 0:
        raise TypeError(f"{name} must be an array with one entry per row, got {raw!r:.80}.")
    return values if isinstance(values, Tensor) else _numeric(name, values)


def _numeric(name: str, values: Any) -> Any:
    if values.dtype.kind in "biufc":
        return values
    if values.dtype.kind == "O" and not any(isinstance(item, str | bytes) for item in values.flat):
        try:
            unpacked = np.array(values.tolist())
            return unpacked if unpacked.dtype.kind in "biuf" else unpacked.astype(float)
        except (ValueError, TypeError):
            pass
    if len({len(item) for item in values.flat if isinstance(item, list | np.ndarray)}) > 1:
        raise ValueError(
            f"The rows of {name} differ in length. Pad them to one, or pass a list of rows and a collate_fn."
        )
    sample = next((item for item in values.flat if isinstance(item, str)), next(iter(values.flat), None))
    raise TypeError(
        f"{name} must hold numbers, but holds values such as {str(sample)!r:.60}. For text among the inputs, use "
        "Model(net, preprocess=True). Text labels need a loss for classes, and those of a Dataset or a loader "
        "must be named first: model.classes = [...]."
    )


def _as_tensor_if_free(values: Any) -> Any:
    """Wrap a NumPy array as a tensor where that needs no copy, since torch gathers rows on several threads."""
    if not isinstance(values, np.ndarray):
        return values
    flags = values.flags
    is_plain = flags.writeable and flags.c_contiguous and min(values.strides) >= 0 and values.dtype.isnative
    is_wide_unsigned = values.dtype.kind == "u" and values.dtype.itemsize > 1
    return torch.from_numpy(values) if is_plain and not is_wide_unsigned else values
