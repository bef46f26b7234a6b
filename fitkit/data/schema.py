"""The rules that turn the user's arrays and batches into what one module takes."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from fitkit._utils.layers import first_width, has_embedding
from fitkit.data.batch import Batch, as_batch, count_rows, map_leaves, named_leaves, outline, target_of
from fitkit.data.columns import SMALL_BYTES, Column, column_of, is_sparse, numbers_of
from fitkit.data.frames import column_names, columns_of, index_of, is_frame, order_of
from fitkit.data.preprocessing.preprocessor import Findings, Preprocessor, TargetUses
from fitkit.data.preprocessing.tables import TableEncoder

NO_TARGETS = (
    "The loss needs targets, but the data has inputs only. Pair them in one tuple: "
    "fit((X, y)) or evaluate((X, y)), not fit(X, y). For an autoencoder, use fit((X, X))."
)


@dataclass
class InputSchema:
    """Converts and checks data for one module.

    Floats take the module's dtype, labels become int64, and frames are matched by column name.
    """

    module: nn.Module
    device: torch.device
    feature_names: dict[str, list[str]] = field(default_factory=dict)
    check_finite: bool = True
    needs_targets: bool = False
    # Checks targets before they reach the device, and flags the rows that have only ignored labels.
    validate_targets: Callable[[Any], Tensor | None] | None = None
    prepare: Callable[[Any], object] | None = None  # turns what a loader yields into a batch
    output_names: Collection[str] = ()  # of the outputs that have a loss of their own
    preprocessor: Preprocessor = field(default_factory=Preprocessor)
    target_uses: TargetUses = lambda names: {}
    probe: Callable[[Any], Findings] = lambda x: Findings()  # makes a trial call of the module

    def __post_init__(self) -> None:
        floats = (tensor.dtype for tensor in self.module.parameters() if tensor.is_floating_point())
        self.dtype = next(floats, torch.get_default_dtype())
        self.target_dtype = torch.promote_types(self.dtype, torch.float32)  # bfloat16 cannot tell 2019 from 2016
        self._fitted_names = dict(self.feature_names)
        self.keeps_integers = has_embedding(self.module)
        self.encoded_tables: WeakSet[Any] = WeakSet()  # these are reopened if the preprocessor changes

    def with_named_targets(self, data: Batch) -> Batch:
        """A frame of targets whose columns are named after the outputs serves as a dict."""
        is_named = self.output_names and set(self.output_names) <= set(column_names(data.y) or ())
        return data._replace(y={name: columns_of(data.y)[name] for name in self.output_names}) if is_named else data

    def columns(self, data: Batch, rows: Tensor | None = None) -> dict[str, Column]:
        """Every array of `data` by name, checked in the `rows` that will be read."""
        self._check_targets_present(data)
        raw = named_leaves(data)
        columns = {name: self.column(name, values) for name, values in raw.items()}
        check_rows_pair_up({name: raw[name] if is_frame(raw[name]) else columns[name] for name in raw})
        if self.check_finite:
            for name, column in columns.items():
                if not isinstance(self.preprocessor.encoders.get(name), TableEncoder):  # that has checked its own
                    column.check_finite(name, self.feature_names.get(name) if is_frame(raw[name]) else None, rows)
        # A frame is stored column by column, from which rows are slow to gather.
        slow = [name for name in raw if is_frame(raw[name]) or type(columns[name]) is not Column]
        small = [name for name in slow if len(columns[name]) * columns[name].row_bytes <= SMALL_BYTES]
        return columns | {name: columns[name].converted(torch.device("cpu")) for name in small}

    def raw_batch(self, raw: Any) -> Batch:
        """One batch of a loader or a list, with its parts as they came."""
        if self.prepare and (raw := self.prepare(raw)) is None:
            raise TypeError("prepare must return (x, y), a bare x or a Batch, but it returned None.")
        x, y, weight = self.with_named_targets(as_batch(tuple(raw) if isinstance(raw, list) else raw))
        y = _as_tuple_if_collated(y, None)
        return Batch(_as_tuple_if_collated(x, y), y, weight)

    def batch(self, raw: Any, *, copy: bool) -> Batch:
        """One batch of a loader or a list, converted to the module's dtypes."""
        x, y, weight = self.raw_batch(raw)
        batch = Batch(self._part("x", x, copy), self._part("y", y, copy), self._part("weight", weight, copy))
        if batch.weight is not None and batch.weight.shape[1:] == (1,):
            batch = batch._replace(weight=batch.weight[:, 0])
        self._check_targets_present(batch)
        return batch

    def inputs(self, x: Any) -> Any:
        """Inputs alone, converted and on the device."""
        return self.to_device(Batch(self._part("x", x, True))).x

    def check_batch(self, batch: Batch) -> None:
        """Refuse NaN and infinity before they reach the weights. One of several inputs may be a mask with -inf."""
        if not self.check_finite:
            return
        is_flat = type(batch.x) is Tensor and not isinstance(batch.y, tuple | dict)
        for name, part in zip(batch._fields, batch, strict=True) if is_flat else named_leaves(batch).items():
            is_floats = isinstance(part, Tensor) and part.is_floating_point() and part.layout is torch.strided
            if is_floats and not part.is_nested and not math.isfinite(part.detach().sum()):
                part = part.detach().masked_fill(part == -math.inf, 0) if name.startswith("x[") else part.detach()
                Column(torch.atleast_1d(part), part.dtype).check_finite(f"{name} of a batch", None)

    def to_device(self, batch: Batch) -> Batch:
        def move(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.to(self.device, non_blocking=self.device.type == "cuda")
            return leaf.to(self.device) if hasattr(leaf, "to") else leaf

        return batch if self.device.type == "cpu" else map_leaves(move, batch)

    def ignored_rows(self, batch: Batch) -> Tensor | None:
        """Check targets and weights, and flag the rows with only ignored labels. `None` if there are none."""
        if (weight := batch.weight) is not None:
            if not isinstance(weight, Tensor) or weight.shape[:1] != (count_rows(batch),):
                raise ValueError(
                    f"weight must be one array, with a number for each row, time step or pixel; got {outline(weight)}."
                )
            if not (lowest := weight.min().item()) >= 0:
                raise ValueError(f"Row weights must be 0 or more, got {lowest}.")
        return self.validate_targets(target_of(batch)) if self.validate_targets else None

    def _check_targets_present(self, batch: Batch) -> None:
        if self.needs_targets and target_of(batch) is None:
            hint = " A Dataset must return (inputs, target), or a dict with the key 'labels'."
            raise ValueError(NO_TARGETS + hint * isinstance(batch.x, Mapping))

    def _part(self, name: str, part: Any, copy: bool) -> Any:
        if self.preprocessor.encoders.get(name) or (name == "x" and self.preprocessor.is_waiting):
            return self.column(name, part).take(slice(None))
        if isinstance(part, Tensor):
            dtype = self._dtype(name, part)
            if dtype is not part.dtype and part.ndim:
                self._check_ids(name, Column(part, dtype), None)
            return part.to(dtype, copy=copy)
        if isinstance(part, Mapping):
            return {key: self._part(f"{name}[{key!r}]", item, copy) for key, item in part.items()}
        if type(part) is tuple:
            return tuple(self._part(f"{name}[{index}]", item, copy) for index, item in enumerate(part))
        if isinstance(part, np.ndarray) or is_frame(part) or is_sparse(part) or is_nested_numbers(part):
            return self.column(name, part).take(slice(None))
        if name in ("y", "x['labels']") and isinstance(part, list) and part and isinstance(part[0], str):
            numbers_of(name, part)
        return part

    def column(self, name: str, raw: Any) -> Column:
        dtype = self.dtype if name[0] == "x" else self.target_dtype
        if (encoded := self.preprocessor.column(name, raw, self.module, dtype)) is not None:
            return encoded
        # The name of a lone target column says nothing about order.
        names, order = column_names(raw), None
        if names is not None and (name.startswith("x") or len(names) > 1):
            order = order_of(name, names, names := self._known_names(name, names))
        values = numbers_of(name, raw, order)
        if name == "weight" and values.shape[1:] == (1,):
            values = values[:, 0]
        if name == "x" and values.ndim == 1 and (width := first_width(self.module)):
            if width > 1:
                raise ValueError(
                    f"The first layer takes rows of {width} features, but x has shape {tuple(values.shape)}. "
                    "A single sample needs an axis for its row: x[None]."
                )
            values = values[:, None]
        column = column_of(values, self._dtype(name, values))
        self._check_ids(name, column, names)
        return column

    def _check_ids(self, name: str, column: Column, feature_names: list[str] | None) -> None:
        is_narrowed = column.dtype.is_floating_point and column.values.dtype.itemsize > column.dtype.itemsize
        if self.keeps_integers and is_narrowed and name.startswith("x") and len(column):
            column.check_whole_numbers(name, feature_names)

    def _known_names(self, name: str, feature_names: list[str]) -> list[str]:
        """The column names that this input was fitted with, even if it came in a tuple then and in a dict now."""
        earlier = [known for other, known in self._fitted_names.items() if other[0] == name[0]]
        alike = [known for known in earlier if sorted(known) == sorted(feature_names)]
        return self.feature_names.setdefault(name, [*alike, *earlier, feature_names][0])

    def _dtype(self, name: str, values: Any) -> torch.dtype:
        is_tensor = isinstance(values, Tensor)
        is_target = name.startswith("y") or name == "x['labels']"
        if name == "weight" or (values.is_floating_point() if is_tensor else values.dtype.kind == "f"):
            is_scored = (is_target and values.dtype != self.dtype) or name == "weight"
            return self.target_dtype if is_scored else self.dtype
        if values.is_complex() if is_tensor else values.dtype.kind == "c":
            return self.dtype.to_complex()
        if is_tensor:
            return torch.int64 if is_target and values.dtype != torch.bool else values.dtype
        if is_target:
            return torch.int64
        if self.keeps_integers:
            return torch.bool if values.dtype.kind == "b" else torch.int64
        return self.dtype


def check_rows_pair_up(arrays: dict[str, Any]) -> int:
    """The number of rows, which every array must share, as must the indexes of pandas objects."""
    lengths = {name: array.shape[0] if is_sparse(array) else len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(
            f"All arrays must have the same number of rows, but {found}. "
            "Several inputs go in a tuple, not a list: ((x1, x2), y)."
        )
    if not any(lengths.values()):
        raise ValueError("The data is empty: it has no rows.")
    indexes = [(name, index) for name, array in arrays.items() if (index := index_of(array)) is not None]
    for name, index in indexes[1:]:
        if not index.equals(indexes[0][1]):
            raise ValueError(
                f"The index of {name} differs from that of {indexes[0][0]}, so their rows may not belong "
                f"together. Align them with {name}.loc[{indexes[0][0]}.index], or pair them by position "
                f"with {name}.to_numpy()."
            )
    return max(lengths.values())


def is_nested_numbers(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, int | float | np.number | np.bool_)


def _as_tuple_if_collated(part: Any, target: Any) -> Any:
    """default_collate turns a tuple of inputs into a list. A list of ragged items stays one argument."""
    if isinstance(part, list) and part and all(isinstance(item, Tensor) and item.ndim for item in part):
        lengths = {len(item) for item in part} | ({len(target)} if isinstance(target, Tensor) else set())
        if len(lengths) == 1:
            return tuple(part)
    return part
