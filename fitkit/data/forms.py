"""Recognising each form of data, and choosing the source that reads it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fitkit._utils.checks import whole_number
from fitkit.data.arrays import ArraySource, batch_sizes
from fitkit.data.batch import Batch, as_batch
from fitkit.data.dist import SINGLE_PROCESS, DistContext
from fitkit.data.loaders import LoaderSource
from fitkit.data.schema import InputSchema, is_nested_numbers
from fitkit.data.source import Source
from fitkit.data.table import Table

DEFAULT_BATCH_SIZE = 32
BatchSize: TypeAlias = int | Literal["full"] | None


class ArrayLike(Protocol):
    """A tensor, a NumPy array, or a frame or series of any library."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Indexable(Protocol):
    """A map-style data set, whether or not it subclasses `Dataset`."""

    def __len__(self) -> int: ...

    def __getitem__(self, row: int, /) -> object: ...


# A tuple such as `(X, y)`, a Batch, a dict, a list and a DataLoader are all iterables.
Data: TypeAlias = ArrayLike | Dataset[Any] | Indexable | Iterable[object]


@dataclass(frozen=True)
class Batching:
    """How rows become batches."""

    size: BatchSize = None
    shuffle: bool = False
    join_lone_row: bool = False
    dist: DistContext = SINGLE_PROCESS

    def __post_init__(self) -> None:
        if self.size is not None and self.size != "full":
            whole_number("batch_size, unless it is 'full',", self.size)

    def size_for(self, rows: int | None) -> int:
        if self.size != "full":
            return int(self.size or DEFAULT_BATCH_SIZE)
        if rows is None:
            raise ValueError("batch_size='full' needs data of a known length. Give a number instead.")
        return rows


def is_arrays(data: object) -> bool:
    is_table = hasattr(data, "shape") and not isinstance(data, Dataset)
    return isinstance(data, tuple | Mapping) or is_table or is_nested_numbers(data)


def open_source(data: Data, schema: InputSchema, batching: Batching) -> Source:
    if is_arrays(data):
        return array_source(Table(as_batch(data), schema), batching)
    if isinstance(data, Dataset) or _is_indexable_rows(data):
        data = _loader_for(data, batching)
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise TypeError(
            f"Data must be arrays such as (X, y), a Dataset, a DataLoader or an iterable of batches; got {data!r:.80}."
        )
    return LoaderSource(data, schema, batching.dist, batching.join_lone_row)


def array_source(table: Table, batching: Batching, subset: Tensor | None = None) -> ArraySource:
    rows = table.rows if subset is None else len(subset)
    sizes = batch_sizes(rows, batching.size_for(rows), join_lone_row=batching.join_lone_row)
    order = partial(_shuffled, rows) if batching.shuffle and len(sizes) > 1 else lambda: None
    return ArraySource(table, sizes, order, subset, batching.dist)


def check_repeatable(name: str, data: object) -> None:
    if isinstance(data, Iterator) and not isinstance(data, Dataset):
        remedy = ", or give steps_per_epoch if it is endless" if name == "train" else ""
        raise ValueError(
            f"{name} is read more than once, but a {type(data).__name__} is empty after one pass. "
            f"Pass list({name}) or a DataLoader{remedy}."
        )


def _is_indexable_rows(data: object) -> bool:
    """A map-style data set that does not subclass Dataset, or a list of `(x, label)` samples."""
    if isinstance(data, list) and data and isinstance(data[0], tuple) and len(data[0]) == 2:
        return isinstance(data[0][1], Number) or getattr(data[0][1], "ndim", None) == 0
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, Iterable)


def _loader_for(dataset: Any, batching: Batching) -> DataLoader[Any]:
    rows = None if isinstance(dataset, IterableDataset) else len(dataset)
    if rows == 0:
        raise ValueError("The data is empty: it has no rows.")
    shuffle = batching.shuffle and rows is not None
    return DataLoader(dataset, batching.size_for(rows), shuffle=shuffle, collate_fn=collate)


def collate(items: list[Any]) -> Any:
    if isinstance(items[0], Batch):  # default_collate cannot take its missing parts
        parts = zip(*items, strict=True)
        return Batch(*(None if part[0] is None else torch_data.default_collate(list(part)) for part in parts))
    return torch_data.default_collate(items)


def _shuffled(rows: int) -> Tensor:
    """The order of DataLoader(shuffle=True), so that one seed gives both the same batches."""
    draw_seed()
    return torch.randperm(rows, generator=torch.Generator().manual_seed(draw_seed()))


def draw_seed(generator: torch.Generator | None = None) -> int:
    """A seed, drawn as a DataLoader draws it."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))
