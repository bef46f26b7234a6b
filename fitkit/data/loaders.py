"""Batches from a DataLoader or any other iterable."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import count
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from fitkit._utils import private
from fitkit.data.batch import Batch, Inputs, count_rows, entry_lengths, target_of
from fitkit.data.dist import SINGLE_PROCESS, DistContext
from fitkit.data.fingerprint import of_loader
from fitkit.data.schema import InputSchema
from fitkit.data.source import Source

_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class LoaderSource(Source):
    """Converts each batch as it comes. The user's code may change the loader between passes.

    Where the loader reads a copy in memory, `original` is the user's own.
    """

    def __init__(
        self,
        iterable: Iterable[Any],
        schema: InputSchema,
        dist: DistContext = SINGLE_PROCESS,
        join_lone_row: bool = False,
        original: Iterable[Any] | None = None,
    ) -> None:
        self.original, self.is_cached = iterable if original is None else original, original is not None
        self.iterable, self.schema, self.dist, self.join_lone_row = iterable, schema, dist, join_lone_row
        self._rebatched: DataLoader[Any] | None = None
        self._rows_read: int | None = None
        wrapped = (each for each in getattr(iterable, "__dict__", {}).values() if isinstance(each, DataLoader))
        owners = (owner for loader in (iterable, *wrapped) for owner in self._owners(loader))
        if dist.size > 1 and any(isinstance(owner, DistributedSampler) for owner in owners):
            raise ValueError(
                "fitkit shards the data itself, and a DistributedSampler would count some rows twice. "
                "Use DataLoader(dataset, batch_size=..., shuffle=True) with the global batch size."
            )
        if self.steps == 0:
            raise ValueError("The data is empty: it has no batches.")
        # `prepare` may draw random numbers or keep state, so it must not be called on a batch ahead of time.
        is_at_hand = isinstance(iterable, list) and schema.prepare is None
        self._row_entry = _varying_entry(iterable) if is_at_hand else None
        self._listed_rows = sum(map(self._check, iterable)) if is_at_hand else None

    @property
    def rows(self) -> int | None:
        loader = self._sampling_loader()
        return self._listed_rows if loader is None else length_of(loader.dataset)

    @property
    def steps(self) -> int | None:
        length = length_of(self.iterable)
        return length and length - self._ends_with_a_lone_row()

    @property
    def rows_read(self) -> int | None:
        return self._rows_read

    @property
    def batch_size(self) -> int | None:
        return getattr(self.iterable, "batch_size", None)

    @property
    def is_repeatable(self) -> bool:
        return not isinstance(self.iterable, Iterator)

    @property
    def generator(self) -> torch.Generator | None:
        if not isinstance(self.iterable, DataLoader):
            return None
        sampler = getattr(self.iterable.batch_sampler, "sampler", self.iterable.sampler)
        return self.iterable.generator or getattr(sampler, "generator", None)

    def read(self) -> Iterator[tuple[Batch, bool]]:
        if getattr(self.iterable, "persistent_workers", False):
            private.forget_dead_workers(self.iterable)
        loader = self._sampling_loader()
        if loader is not None and _reads_as_torch(loader) and (self.dist.size > 1 or self._ends_with_a_lone_row()):
            return self._read_rebatched(loader)
        if self.dist.size > 1:
            return self._read_on_first_rank()
        is_stream = isinstance(getattr(self.iterable, "dataset", None), IterableDataset)
        return self._read_stream() if is_stream else map(self._convert, self.iterable)

    def fingerprint(self) -> dict[str, Any]:
        return of_loader(self.original)

    def pass_hooks(self, name: str) -> list[Callable[..., object]]:
        return [getattr(owner, name) for owner in self._owners(self.iterable) if callable(getattr(owner, name, None))]

    def labels(self) -> Iterator[Any]:
        return (target_of(self.schema.batch(raw, copy=False)) for raw in self.iterable)

    def own_share(self, raw: object, number: int) -> tuple[Batch, bool]:
        """This process's rows of batch `number` of a pass, and whether they count."""
        self.schema.check_batch(batch := self.schema.batch(raw, copy=True))
        share, is_counted = self.dist.share_of(batch, number)
        is_counted = self._has_labels(share) and is_counted
        return self.schema.to_device(share), is_counted

    def _convert(self, raw: object) -> tuple[Batch, bool]:
        is_stacked = isinstance(self.iterable, DataLoader) and self.iterable.collate_fn is default_collate
        batch = self.schema.batch(raw, copy=not is_stacked or self.schema.prepare is not None)
        self.schema.check_batch(batch)
        is_counted = self._has_labels(batch)
        return self._with_rows_known(self.schema.to_device(batch)), is_counted

    def _with_rows_known(self, batch: Batch) -> Batch:
        """Where a dict's entries differ in length and there are no targets, say which has one entry for each row."""
        lengths = entry_lengths(batch.x) if isinstance(batch.x, Mapping) and target_of(batch) is None else {}
        if len(set(lengths.values())) < 2:
            return batch
        if self._row_entry is None and self.batch_size:
            self._row_entry = next((key for key, length in lengths.items() if length == self.batch_size), None)
        return batch._replace(x=Inputs(batch.x, lengths[self._row_entry])) if self._row_entry in lengths else batch

    def _has_labels(self, batch: Batch) -> bool:
        ignored = self.schema.ignored_rows(batch)
        return ignored is None or not ignored.all()

    def _owners(self, owner: Any) -> list[object]:
        """The iterable, and what torch's own containers hold inside it."""
        inner: list[object] = []
        if isinstance(owner, DataLoader):
            inner = [owner.dataset, owner.sampler if owner.batch_sampler is None else owner.batch_sampler]
        elif isinstance(owner, Subset):
            inner = [owner.dataset]
        elif isinstance(getattr(owner, "sampler", None), Sampler):  # a batch sampler, torch's or the user's
            inner = [owner.sampler]
        elif isinstance(owner, ConcatDataset | ChainDataset):
            inner = list(owner.datasets)
        return [owner, *{id(each): each for part in inner for each in self._owners(part)}.values()]

    def _read_stream(self) -> Iterator[tuple[Batch, bool]]:
        rows = 0
        for batch, is_counted in map(self._convert, self.iterable):
            rows += count_rows(batch)
            yield batch, is_counted
        self._rows_read = rows

    def _read_rebatched(self, loader: DataLoader[Any]) -> Iterator[tuple[Batch, bool]]:
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        # Persistent workers live in their loader, and see no later change to its data set or options either.
        if self._rebatched is None or not loader.persistent_workers:
            self._rebatched = DataLoader(loader.dataset, batch_sampler=_Rebatcher(loader, self.dist), **options)
        sampler = self._rebatched.batch_sampler
        assert isinstance(sampler, _Rebatcher)
        sampler.joins_last_row = self._ends_with_a_lone_row()
        for number, raw in enumerate(self._rebatched):
            batch, is_counted = self._convert(raw)
            yield batch, is_counted and number not in sampler.uncounted

    def _read_on_first_rank(self) -> Iterator[tuple[Batch, bool]]:
        """Nothing says that an arbitrary iterable gives every rank the same rows, so one rank reads it."""
        batches = iter(self.iterable if self.dist.rank == 0 else ())
        for number in count():
            if (raw := self.dist.broadcast(next(batches, None))) is None:
                return
            yield self.own_share(raw, number)

    def _check(self, raw: object) -> int:
        """Check one batch of a list before the first update, and return its number of rows."""
        batch = self.schema.batch(raw, copy=False)
        self.schema.ignored_rows(batch)
        self.schema.check_batch(batch)
        return count_rows(self._with_rows_known(batch))

    def _sampling_loader(self) -> DataLoader[Any] | None:
        """The iterable, if it is a DataLoader that picks rows by their indexes."""
        loader = self.iterable
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return None
        return None if loader.batch_sampler is None else loader

    def _ends_with_a_lone_row(self) -> bool:
        """Whether the last batch would be one row, which BatchNorm cannot take."""
        loader = self._sampling_loader() if self.join_lone_row else None
        if loader is None or not _reads_as_torch(loader) or type(loader.batch_sampler) is not BatchSampler:
            return False
        batches = loader.batch_sampler
        rows = length_of(batches.sampler) or 0
        return not batches.drop_last and rows > batches.batch_size and rows % batches.batch_size == 1


class _Rebatcher:
    """A loader's own batches of indexes, with a lone last row joined on and only this rank's share."""

    def __init__(self, loader: DataLoader[Any], dist: DistContext) -> None:
        self.loader, self.dist = loader, dist
        self.joins_last_row = False
        self.uncounted: set[int] = set()

    def __iter__(self) -> Iterator[list[int]]:
        batches = self.dist.broadcast([list(rows) for rows in self.loader.batch_sampler or ()])
        if self.joins_last_row:
            batches[-2:] = [batches[-2] + batches[-1]]
        self.uncounted = set()
        for number, rows in enumerate(batches):
            share, is_counted = self.dist.share(len(rows), number)
            if not is_counted:
                self.uncounted.add(number)
            yield rows[share]


def with_all_rows(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The loader, or one like it that keeps the rows of its last, smaller batch."""
    batches: Any = loader.batch_sampler if loader.batch_sampler is not None else loader.sampler
    if not getattr(batches, "drop_last", False):
        return loader
    is_stream = isinstance(loader.dataset, IterableDataset)
    if type(batches) is BatchSampler and not is_stream and len(batches.sampler) % batches.batch_size == 0:  # type: ignore[arg-type]
        return loader
    if type(loader.batch_sampler) is not BatchSampler or not _reads_as_torch(loader):
        raise ValueError("This loader would leave its last rows out of the evaluation. Give it drop_last=False.")
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    return DataLoader(loader.dataset, batches.batch_size, sampler=None if is_stream else batches.sampler, **options)


def with_dataset(loader: DataLoader[Any], dataset: Any, needs_workers: bool) -> DataLoader[Any]:
    """A loader that takes the same rows from another data set."""
    if not _reads_as_torch(loader):
        raise ValueError(
            f"cache=True needs a plain DataLoader, but a {type(loader).__name__} has its own way of reading. "
            "Pass its Dataset instead, or leave cache out."
        )
    names = _LOADER_OPTIONS if needs_workers else ("collate_fn", "pin_memory", "generator")
    options = {name: getattr(loader, name) for name in names}
    batches = loader.batch_sampler
    if type(batches) is BatchSampler:
        return DataLoader(dataset, batches.batch_size, sampler=batches.sampler, drop_last=batches.drop_last, **options)
    return DataLoader(dataset, batch_sampler=batches, **options)


def can_take_rows(loader: object) -> bool:
    """Whether it is a DataLoader that yields each row of its data set once, in order or shuffled."""
    if not (isinstance(loader, DataLoader) and _reads_as_torch(loader) and type(loader.batch_sampler) is BatchSampler):
        return False
    sampler: Any = loader.batch_sampler.sampler
    is_usual = type(sampler) in (SequentialSampler, RandomSampler) and not getattr(sampler, "replacement", False)
    return is_usual and len(sampler) == length_of(loader.dataset)


def with_rows(loader: DataLoader[Any], rows: list[int], *, is_training: bool) -> DataLoader[Any]:
    """A loader like one that `can_take_rows`, on some rows of its data set."""
    batches: Any = loader.batch_sampler
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    shuffle, drop_last = is_training and type(batches.sampler) is RandomSampler, is_training and batches.drop_last
    return DataLoader(Subset(loader.dataset, rows), batches.batch_size, shuffle, drop_last=drop_last, **options)


def _reads_as_torch(loader: DataLoader[Any]) -> bool:
    """Whether a new DataLoader with the same options gives the same batches, as for torch_geometric's subclass."""
    members = (name for kind in type(loader).__mro__ if kind not in DataLoader.__mro__ for name in vars(kind))
    return not any(callable(getattr(DataLoader, name, None)) and name != "__init__" for name in members)


def _varying_entry(batches: Iterable[Any]) -> object:
    """The key of a dict entry whose length varies between batches, if all such entries vary in the same way."""
    lengths = [entry_lengths(batch) for batch in batches if isinstance(batch, Mapping)]
    by_course = {tuple(each.get(key) for each in lengths): key for key in (lengths[0] if lengths else ())}
    varying = [key for course, key in by_course.items() if len(set(course)) > 1]
    return varying[0] if len(varying) == 1 else None


def length_of(items: object) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:  # a DataLoader over a stream has __len__, but no length
        return None
