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
from fitkit.accel.reasons import Refusal
from fitkit.accel.sources import ReadAhead, ResidentTables, Watched, changes_with_training
from fitkit.accel.vision import VisionCopy, is_torchvisions
from fitkit.accel.watch import UserCodeWatch
from fitkit.data.arrays import ArraySource, batch_sizes
from fitkit.data.batch import Batch, as_batch
from fitkit.data.caching import Room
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
MOST_COPIES = 4  # times that a data set is copied, if a callback keeps changing it as progressive resizing does
_FETCHING = [(kind, name) for kind in (TensorDataset, Subset) for name in ("__getitem__", "__getitems__")]


class UnwrappedLoader(Watched):
    """Gives the loader's own batches, from the same random numbers, without fetching row by row.

    After the user's code has run, the loader is looked at again before the next batch. Whatever is not
    recognised then is read through the loader itself.
    """

    plain: LoaderSource

    def __init__(
        self, plain: LoaderSource, watch: UserCodeWatch, tables: ResidentTables, passes: float, room: Room
    ) -> None:
        super().__init__(plain, watch)
        self.refusal: str | None = None
        self._tables, self._passes, self._room = tables, passes, room
        self._arrays: ReadAhead | None = None
        self._checked_at: int | None = None
        self._copies_left = MOST_COPIES
        self.is_copy = plain.is_cached
        self.as_arrays()  # so that bad rows are refused before training

    def as_arrays(self) -> ReadAhead | None:
        if self._checked_at != self.watch.runs:
            known = self._arrays and self._arrays.plain
            if not (isinstance(known, _LoaderArrays) and self._is_plain() and known.is_current()):
                self._arrays = known = None  # first, so that there are never two copies
                try:
                    self._arrays, self.refusal = ReadAhead(self._unwrapped(), self.watch, self._tables), None
                except Refusal as refusal:
                    self.refusal = str(refusal)
            self._checked_at = self.watch.runs
        return self._arrays

    def _is_plain(self) -> bool:
        loader = self.plain.iterable
        return isinstance(loader, DataLoader) and _is_plain(loader) and self.plain.schema.prepare is None

    def _unwrapped(self) -> "_LoaderArrays":
        loader: Any = self.plain.iterable
        if not self._is_plain():
            raise Refusal("it uses your own loader, sampler, collate_fn or prepare, or persistent workers")
        if is_torchvisions(loader.dataset) and self.plain.dist.size == 1:
            if not self._copies_left:
                raise Refusal(self.refusal or "the data set keeps changing")
            left, self._copies_left = self._copies_left - 1, 0  # a refusal is final, since it may have cost a pass
            copy = VisionCopy(loader, round(self._passes * len(loader.batch_sampler.sampler)), self._room)
            self._copies_left, self.is_copy = left, True
            return _LoaderArrays(self.plain, copy.dataset.tensors, copy)
        if (tensors := _tensors_of(loader.dataset)) is None:
            advice = ". If its items are always the same, pass cache=True to fit"
            raise Refusal(f"a {type(loader.dataset).__name__} is read item by item{advice}")
        if changes_with_training(tensors, self.plain.schema.module):
            raise Refusal("training changes this data")
        return _LoaderArrays(self.plain, tensors)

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
            samples = [source.original[place] for place in places[starts[number] : starts[number + 1]]]
            yield self.plain.own_share(collate(samples), number)


class _LoaderArrays(ArraySource):
    """A loader's tensors and batch sizes. The indexes of each `Subset` are looked up as the rows are read."""

    def __init__(self, plain: LoaderSource, tensors: tuple[Tensor, ...], copy: VisionCopy | None = None) -> None:
        loader: Any = plain.iterable
        self.loader, self.original, self.join_lone_row = loader, loader.dataset, plain.join_lone_row
        self.copy, self.dataset = copy, copy.dataset if copy else loader.dataset
        self._aliases = [tensor.detach() for tensor in tensors]
        self.sizes = self._present_sizes()
        table = Table(as_batch(tensors), plain.schema, self.readable_rows())
        super().__init__(table, self.sizes, partial(_draw_order, self.loader), dist=plain.dist)

    def has_same_tensors(self) -> bool:
        if self.copy:
            return self.copy.looks_unchanged()
        tensors = _tensors_of(self.dataset) or ()
        pairs = list(zip(tensors, self._aliases, strict=False))
        return len(tensors) == len(self._aliases) and all(t.dtype == a.dtype and t.is_set_to(a) for t, a in pairs)

    def is_current(self) -> bool:
        is_same = self.loader.dataset is self.original and self._present_sizes() == self.sizes
        return is_same and (self.copy.is_unchanged() if self.copy else self.has_same_tensors())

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
