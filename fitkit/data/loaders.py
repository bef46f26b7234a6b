"""Batches from a DataLoader or any other iterable."""

from collections.abc import Iterable, Iterator, Sized
from itertools import count
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from fitkit.data.batch import Batch, count_rows, target_of
from fitkit.data.dist import SINGLE_PROCESS, DistContext
from fitkit.data.schema import InputSchema
from fitkit.data.source import Source

_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class LoaderSource(Source):
    """Converts each batch as it comes. The user's code may change the loader between passes."""

    def __init__(
        self,
        iterable: Iterable[Any],
        schema: InputSchema,
        dist: DistContext = SINGLE_PROCESS,
        join_lone_row: bool = False,
    ) -> None:
        self.iterable, self.schema, self.dist, self.join_lone_row = iterable, schema, dist, join_lone_row
        self._rebatched: DataLoader[Any] | None = None
        if dist.size > 1 and isinstance(iterable, DataLoader) and isinstance(iterable.sampler, DistributedSampler):
            raise ValueError(
                "fitkit shards the data itself, and a DistributedSampler would count some rows twice. "
                "Use DataLoader(dataset, batch_size=..., shuffle=True) with the global batch size."
            )
        if self.steps == 0:
            raise ValueError("The data is empty: it has no batches.")
        self._listed_rows = sum(map(self._check, iterable)) if isinstance(iterable, list) else None

    @property
    def rows(self) -> int | None:
        loader = self._sampling_loader()
        return self._listed_rows if loader is None else length_of(loader.dataset)

    @property
    def steps(self) -> int | None:
        length = length_of(self.iterable)
        return length and length - self._ends_with_a_lone_row()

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
        loader = self._sampling_loader()
        if loader is not None and type(loader) is DataLoader and (self.dist.size > 1 or self._ends_with_a_lone_row()):
            return self._read_rebatched(loader)
        if self.dist.size > 1:
            return self._read_on_first_rank()
        return map(self._convert, self.iterable)

    def labels(self) -> Iterator[Any]:
        return (target_of(self.schema.batch(raw, copy=False)) for raw in self.iterable)

    def own_share(self, raw: object, number: int) -> tuple[Batch, bool]:
        """This process's rows of batch `number` of a pass, and whether they count."""
        share, is_counted = self.dist.share_of(self.schema.batch(raw, copy=True), number)
        is_counted = self._has_labels(share) and is_counted
        return self.schema.to_device(share), is_counted

    def _convert(self, raw: object) -> tuple[Batch, bool]:
        is_fresh = (
            isinstance(self.iterable, DataLoader) and self.iterable.collate_fn is torch.utils.data.default_collate
        )
        batch = self.schema.batch(raw, copy=not is_fresh)
        is_counted = self._has_labels(batch)
        return self.schema.to_device(batch), is_counted

    def _has_labels(self, batch: Batch) -> bool:
        ignored = self.schema.ignored_rows(batch)
        return ignored is None or not ignored.all()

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
        """A list is at hand, so its faults can be found before the first update."""
        batch = self.schema.batch(raw, copy=False)
        self.schema.ignored_rows(batch)
        if self.schema.check_finite and all(isinstance(part, torch.Tensor | None) for part in batch):
            for name, part in batch._asdict().items():
                if part is not None and part.ndim:
                    self.schema.column(name, part).check_finite(f"{name} of a batch", None)
        return count_rows(batch)

    def _sampling_loader(self) -> DataLoader[Any] | None:
        """The iterable, if it is a DataLoader that picks rows by their indexes."""
        loader = self.iterable
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return None
        return None if loader.batch_sampler is None else loader

    def _ends_with_a_lone_row(self) -> bool:
        """Whether the last batch would be one row, which BatchNorm cannot take."""
        loader = self._sampling_loader() if self.join_lone_row else None
        if loader is None or type(loader) is not DataLoader or type(loader.batch_sampler) is not BatchSampler:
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


def length_of(items: object) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:  # a DataLoader over a stream has __len__, but no length
        return None
