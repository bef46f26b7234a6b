"""Recognising each form of data, and choosing the source that reads it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from fitkit._utils.checks import whole_number
from fitkit.data.arrays import ArraySource, batch_sizes
from fitkit.data.batch import as_batch
from fitkit.data.caching import Room, cached
from fitkit.data.dist import SINGLE_PROCESS, DistContext
from fitkit.data.frames import check_readable
from fitkit.data.loaders import LoaderSource, with_all_rows
from fitkit.data.rows import Collate, CollateRecords, collate, holds_rows, is_hugging_face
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
    collate_fn: Collate | None = None
    needs_all_rows: bool = False  # overrides a loader's drop_last
    cache: Room | None = None  # for the items of a Dataset, if they are to be read only once

    def __post_init__(self) -> None:
        if self.collate_fn is not None and not callable(self.collate_fn):
            raise TypeError(f"collate_fn must be a function from a list of rows to a batch, got {self.collate_fn!r}.")
        if self.size is not None and self.size != "full":
            whole_number("batch_size, unless it is 'full',", self.size)

    def size_for(self, rows: int | None) -> int:
        if self.size != "full":
            return int(self.size or DEFAULT_BATCH_SIZE)
        if rows is None:
            raise ValueError("batch_size='full' needs data of a known length. Give a number instead.")
        return rows


def is_arrays(data: object) -> bool:
    if is_hugging_face(data):
        return False
    is_table = hasattr(data, "shape") and not isinstance(data, Dataset)
    return isinstance(data, tuple | Mapping) or is_table or is_nested_numbers(data)


def open_source(data: Data, schema: InputSchema, batching: Batching) -> Source:
    if is_arrays(data) and not (batching.collate_fn and isinstance(data, list)):
        return array_source(open_table(data, schema, batching), batching)
    return loader_source(batches_of(data, schema, batching), schema, batching)


def batches_of(data: Data, schema: InputSchema, batching: Batching) -> Iterable[Any]:
    """A loader, or another iterable of batches, for data that is not arrays."""
    if hasattr(type(data), "num_nodes") and not isinstance(data, Dataset):  # one graph iterates over its attributes
        data = [data]
    if holds_rows(data) or (batching.collate_fn and isinstance(data, list)):
        data = row_loader(data, schema, batching)
    elif batching.collate_fn:
        raise ValueError(
            f"collate_fn is for a Dataset or a list of rows, but a {type(data).__name__} makes its own batches."
        )
    elif batching.needs_all_rows and isinstance(data, DataLoader):
        data = with_all_rows(data)
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        check_readable(data)
        raise TypeError(
            f"Data must be arrays such as (X, y), a Dataset, a DataLoader or an iterable of batches; got {data!r:.80}."
        )
    return data


def loader_source(batches: Iterable[Any], schema: InputSchema, batching: Batching) -> LoaderSource:
    if batching.cache is None or isinstance(batches, list):
        return LoaderSource(batches, schema, batching.dist, batching.join_lone_row)
    return LoaderSource(cached(batches, batching.cache), schema, batching.dist, batching.join_lone_row, batches)


def open_table(data: Data, schema: InputSchema, batching: Batching) -> Table:
    if batching.collate_fn:
        raise ValueError("collate_fn is for a Dataset or a list of rows, but this data is arrays. Leave it out.")
    return Table(schema.with_named_targets(as_batch(data)), schema)


def row_loader(dataset: Any, schema: InputSchema, batching: Batching) -> DataLoader[Any]:
    rows = None if isinstance(dataset, IterableDataset) else len(dataset)
    if rows == 0:
        raise ValueError("The data is empty: it has no rows.")
    whole = dataset
    while type(whole) is Subset:
        whole = whole.dataset
    is_records = (isinstance(whole, list) or is_hugging_face(whole)) and schema.prepare is None
    collate_fn = batching.collate_fn or collate
    # The user's own function may read any column. Hugging Face's collators fail on text.
    if is_records and (collate_fn is collate or type(collate_fn).__module__.startswith("transformers")):
        collate_fn = CollateRecords(schema.module, collate_fn)
    return DataLoader(dataset, batching.size_for(rows), batching.shuffle and rows is not None, collate_fn=collate_fn)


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


def _shuffled(rows: int) -> Tensor:
    """The order of DataLoader(shuffle=True), so that one seed gives both the same batches."""
    draw_seed()
    return torch.randperm(rows, generator=torch.Generator().manual_seed(draw_seed()))


def draw_seed(generator: torch.Generator | None = None) -> int:
    """A seed, drawn as a DataLoader draws it."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))
