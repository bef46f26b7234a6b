"""Batches from a DataLoader or any other iterable."""

from collections.abc import Iterable, Iterator, Sized
from itertools import count
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from fitkit.data.batch import Batch, Blank, count_rows, target_of
from fitkit.data.dist import SINGLE_PROCESS, DistContext
from fitkit.data.schema import InputSchema


class LoaderSource:
    """Converts each batch as it comes."""

    def __init__(
        self,
        batches: Iterable[Any],
        schema: InputSchema,
        dist: DistContext = SINGLE_PROCESS,
        join_lone_row: bool = False,
    ) -> None:
        self.schema, self.dist = schema, dist
        self.rows: int | None = None
        self.batch_size: int | None = getattr(batches, "batch_size", None)
        self.generator: torch.Generator | None = None
        self._sampler: _Rebatcher | None = None
        self._may_share_memory = True
        if isinstance(batches, DataLoader):
            batches = self._adopt(batches, join_lone_row)
        self.batches = batches
        self.steps = length_of(batches)
        if self.steps == 0:
            raise ValueError("The data is empty: it has no batches.")
        if isinstance(batches, list):
            self.rows = sum(self._check(batch) for batch in batches)

    def __iter__(self) -> Iterator[Batch]:
        batches = self._read() if self._sampler or self.dist.size == 1 else self._read_on_first_rank()
        return batches if self.schema.device.type == "cpu" else map(self.schema.to_device, batches)

    def labels(self) -> Iterator[Any]:
        return (target_of(self.schema.batch(raw, copy=False)) for raw in self._original)

    def _read(self) -> Iterator[Batch]:
        for number, raw in enumerate(self.batches):
            batch = self.schema.batch(raw, copy=self._may_share_memory)
            yield Blank(*batch) if self._sampler and number in self._sampler.uncounted else batch

    def _read_on_first_rank(self) -> Iterator[Batch]:
        """Nothing says that an arbitrary iterable gives every rank the same rows, so one rank reads it."""
        batches = iter(self.batches if self.dist.rank == 0 else ())
        for number in count():
            raw = self.dist.broadcast(next(batches, None))
            if raw is None:
                return
            share = self.dist.share_of(self.schema.batch(raw, copy=True), number)
            yield share if isinstance(share, Blank) else self.schema.batch(share, copy=False)

    @property
    def _original(self) -> Iterable[Any]:
        return self._sampler.loader if self._sampler else self.batches

    def _check(self, raw: Any) -> int:
        """A list is at hand, so its faults can be found before the first update."""
        batch = self.schema.batch(raw, copy=False)
        if self.schema.check_finite and all(isinstance(part, torch.Tensor | None) for part in batch):
            for name, part in batch._asdict().items():
                if part is not None and part.ndim:
                    self.schema.column(name, part).check_finite(f"{name} of a batch", None)
        return count_rows(batch)

    def _adopt(self, loader: DataLoader[Any], join_lone_row: bool) -> DataLoader[Any]:
        self.generator = loader.generator or getattr(loader.sampler, "generator", None)
        self._may_share_memory = loader.collate_fn is not torch.utils.data.default_collate
        if self.dist.size > 1 and isinstance(loader.sampler, DistributedSampler):
            raise ValueError(
                "fitkit shards the data itself, and a DistributedSampler would count some rows twice. "
                "Use DataLoader(dataset, batch_size=..., shuffle=True) with the global batch size."
            )
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            return loader
        self.rows = length_of(loader.dataset)
        sampler = loader.batch_sampler
        ends_alone = (
            join_lone_row
            and type(sampler) is BatchSampler
            and not sampler.drop_last
            and (rows := length_of(sampler.sampler) or 0) > sampler.batch_size
            and rows % sampler.batch_size == 1
        )
        if type(loader) is not DataLoader or not (ends_alone or self.dist.size > 1):
            return loader
        self._sampler = _Rebatcher(loader, self.dist, ends_alone)
        kept = (
            *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
            *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
        )
        options = {name: getattr(loader, name) for name in kept}
        return DataLoader(loader.dataset, batch_sampler=self._sampler, **options)


class _Rebatcher:
    """A loader's own batches of indexes, with a lone last row joined on and only this rank's share."""

    def __init__(self, loader: DataLoader[Any], dist: DistContext, ends_alone: bool) -> None:
        self.loader, self.dist, self.ends_alone = loader, dist, ends_alone
        self.uncounted: set[int] = set()

    def __len__(self) -> int:
        return len(self.loader) - self.ends_alone

    def __iter__(self) -> Iterator[list[int]]:
        batches = self.dist.broadcast([list(rows) for rows in self.loader.batch_sampler or ()])
        if self.ends_alone:
            batches[-2:] = [batches[-2] + batches[-1]]
        self.uncounted = set()
        for number, rows in enumerate(batches):
            share, counts = self.dist.share(len(rows), number)
            if not counts:
                self.uncounted.add(number)
            yield rows[share]


def length_of(items: Any) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:  # a DataLoader over a stream has __len__, but no length
        return None
