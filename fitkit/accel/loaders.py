"""Reading a plain `DataLoader` over a `TensorDataset` as arrays, for as long as it stays that loader."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DataLoader, Subset, TensorDataset

from fitkit.accel.known import is_patch
from fitkit.accel.sources import ReadAhead, ResidentTables, Watched, changes_with_training
from fitkit.accel.watch import UserCodeWatch
from fitkit.data.arrays import ArraySource, batch_sizes
from fitkit.data.batch import Batch, as_batch
from fitkit.data.columns import Rows, is_trainable
from fitkit.data.forms import draw_seed
from fitkit.data.loaders import LoaderSource
from fitkit.data.rows import collate
from fitkit.data.table import Table

_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
)
_FETCHING = [(kind, name) for kind in (TensorDataset, Subset) for name in ("__getitem__", "__getitems__")]


class UnwrappedLoader(Watched):
    """Gives the loader's own batches, from the same random numbers, without fetching row by row.

    After the user's code has run, the loader is looked at again before the next batch. Whatever is not
    recognised then is read through the loader itself.
    """

    plain: LoaderSource

    def __init__(self, plain: LoaderSource, watch: UserCodeWatch, tables: ResidentTables) -> None:
        super().__init__(plain, watch)
        self._tables = tables
        self._arrays: ReadAhead | None = None
        self._checked_at: int | None = None
        self.as_arrays()  # so that bad rows are refused before training

    def as_arrays(self) -> ReadAhead | None:
        if self._checked_at != self.watch.runs:
            loader: Any = self.plain.iterable
            is_plain = isinstance(loader, DataLoader) and _is_plain(loader) and self.plain.schema.prepare is None
            tensors = _tensors_of(loader.dataset) if is_plain else None
            if tensors is None:
                self._arrays = None
            elif not (self._arrays and isinstance(known := self._arrays.plain, _LoaderArrays) and known.is_current()):
                self._arrays = None
                if not changes_with_training(tensors, self.plain.schema.module):
                    self._arrays = ReadAhead(_LoaderArrays(self.plain, tensors), self.watch, self._tables)
            self._checked_at = self.watch.runs
        return self._arrays

    def read(self) -> Iterator[tuple[Batch, bool]]:
        arrays = self.as_arrays()
        if arrays is None or not isinstance(source := arrays.plain, _LoaderArrays):
            yield from super().read()
            return
        order = source.dist.broadcast(source.draw_order())
        batches, checked_at = arrays.read_in(order), self.watch.runs
        for number in range(source.steps):
            if checked_at != self.watch.runs and not source.has_same_tensors():
                yield from self._fetch_the_rest(source, order, number)
                return
            checked_at = self.watch.runs
            yield next(batches)

    def _fetch_the_rest(
        self, source: "_LoaderArrays", order: Tensor | None, first: int
    ) -> Iterator[tuple[Batch, bool]]:
        """Finish a pass as the loader would, after its data set has changed under it."""
        places = list(range(source.rows)) if order is None else order.tolist()
        starts = list(accumulate(source.sizes, initial=0))
        for number in range(first, source.steps):
            self.watch.before_user_code()
            samples = [source.dataset[place] for place in places[starts[number] : starts[number + 1]]]
            yield self.plain.own_share(collate(samples), number)


class _LoaderArrays(ArraySource):
    """A loader's tensors and batch sizes. The indexes of each `Subset` are looked up as the rows are read."""

    def __init__(self, plain: LoaderSource, tensors: tuple[Tensor, ...]) -> None:
        loader: Any = plain.iterable
        self.loader, self.dataset, self.join_lone_row = loader, loader.dataset, plain.join_lone_row
        self._aliases = [tensor.detach() for tensor in tensors]
        self.sizes = self._present_sizes()
        table = Table(as_batch(tensors), plain.schema, self.readable_rows())
        super().__init__(table, self.sizes, partial(_draw_order, self.loader), dist=plain.dist)

    def has_same_tensors(self) -> bool:
        tensors = _tensors_of(self.dataset) or ()
        pairs = list(zip(tensors, self._aliases, strict=False))
        return len(tensors) == len(self._aliases) and all(t.dtype == a.dtype and t.is_set_to(a) for t, a in pairs)

    def is_current(self) -> bool:
        return self.loader.dataset is self.dataset and self.has_same_tensors() and self._present_sizes() == self.sizes

    def rows_at(self, places: Rows) -> Rows:
        dataset = self.dataset
        while type(dataset) is Subset:
            places = _look_up(dataset.indices, places)
            dataset = dataset.dataset
        if isinstance(places, slice) or places.numpy().min(initial=0) >= 0:
            return places
        return places + (places < 0) * len(dataset)

    def _present_sizes(self) -> list[int]:
        batches = self.loader.batch_sampler
        options = {"drop_last": batches.drop_last, "join_lone_row": self.join_lone_row}
        return batch_sizes(len(batches.sampler), batches.batch_size, **options)

    def readable_rows(self) -> Tensor | None:
        sampler = self.loader.batch_sampler.sampler
        if type(sampler) is torch_data.SubsetRandomSampler:
            places = _look_up(sampler.indices, slice(0, len(sampler)))
        elif type(sampler) is torch_data.WeightedRandomSampler:
            places = sampler.weights.nonzero().flatten()
        else:
            length = self.rows if type(sampler) is torch_data.SequentialSampler else len(sampler.data_source)
            if type(self.dataset) is TensorDataset and length == len(self.dataset):
                return None
            places = torch.arange(length)
        return torch.as_tensor(self.rows_at(places))


def _draw_order(loader: Any) -> Tensor | None:
    draw_seed(loader.generator)  # each iterator of a DataLoader draws one for its workers
    sampler = loader.batch_sampler.sampler
    if type(sampler) is torch_data.SequentialSampler and len(sampler) <= len(loader.dataset):
        return None
    return torch.from_numpy(np.fromiter(sampler, np.int64))


def _is_plain(loader: DataLoader[Any]) -> bool:
    """Whether a loader does nothing but stack the rows that one of torch's own samplers picks."""
    return (
        type(loader) is DataLoader
        and loader.collate_fn in (torch_data.default_collate, collate)
        and type(loader.batch_sampler) is BatchSampler
        and type(loader.batch_sampler.sampler) in _SAMPLERS
        and loader.worker_init_fn is None
        and not loader.persistent_workers
    )


def _tensors_of(dataset: object) -> tuple[Tensor, ...] | None:
    """The tensors behind a TensorDataset or subsets of one, if they are nothing but data."""
    while type(dataset) is Subset and isinstance(dataset.indices, list | tuple | range | Tensor | np.ndarray):
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or any(is_patch(getattr(*method, None)) for method in _FETCHING):
        return None
    tensors = tuple(dataset.tensors)
    is_data = all(isinstance(t, Tensor) and t.layout == torch.strided and not is_trainable(t) for t in tensors)
    return tensors if is_data and len(set(map(len, tensors))) == 1 else None


def _look_up(indexes: Any, places: Rows) -> Tensor:
    if isinstance(indexes, Tensor):
        return indexes[places].to("cpu", torch.int64)
    if isinstance(indexes, np.ndarray):
        return torch.from_numpy(indexes[places if isinstance(places, slice) else places.numpy()].astype(np.int64))
    wanted = range(places.start, places.stop) if isinstance(places, slice) else places.tolist()
    return torch.from_numpy(np.array([indexes[place] for place in wanted], dtype=np.int64))
