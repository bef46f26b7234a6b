"""Reading a data set once, and keeping its items in memory."""

import copy
import os
import pickle
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import cache
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from fitkit._utils.rng import RNGState
from fitkit.data.batch import leaves, map_leaves
from fitkit.data.loaders import with_dataset
from fitkit.data.rows import Collate, collate, has_own_collate

SHARE_OF_MEMORY = 0.25
ITEMS_AT_ONCE = 64
OBJECT_BYTES = 600  # about what Python and torch add to each tensor


class Room:
    """The memory that all the copies of one fit may take: a quarter of the machine's, shared among its processes."""

    def __init__(self) -> None:
        self._taken = 0

    def __str__(self) -> str:
        return f"a quarter of the memory, {self._size() / 1e9:.1f} GB"

    def take(self, size: int) -> bool:
        fits = self._taken + size <= self._size()
        self._taken += size * fits
        return fits

    def give_back(self, size: int) -> None:
        self._taken -= size

    def _size(self) -> int:
        return int(_total_memory() * SHARE_OF_MEMORY) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def cached(loader: Iterable[Any], room: Room) -> DataLoader[Any]:
    """A loader that gives the same batches from memory. Random transforms are drawn once, alike in every run."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        raise ValueError(
            "cache=True is for a Dataset whose rows can be looked up by number, or a DataLoader over one, but "
            "this data can only be iterated. If it ends, pass list(data)."
        )
    if hasattr(loader.dataset, "set_epoch") or loader.batch_sampler is None:
        raise ValueError(
            "cache=True needs single items that never change, but this Dataset follows the epoch (it has set_epoch) "
            "or makes its own batches. Leave cache out."
        )
    try:
        with RNGState(torch.device("cpu")).seeded(0):
            is_stacking = loader.collate_fn in (default_collate, collate)
            tensors = stacked(loader, room, stack_if_alike) if is_stacking else None
            kept = KeptItems(loader, room) if tensors is None else TensorDataset(*tensors)
    except Exception as error:
        raise ValueError(
            f"cache=True reads every item of the Dataset, by its number from 0, and that raised {error!r:.200}. "
            "If the loader reads only some items, give it a Subset of those. Otherwise leave cache out."
        ) from error
    return with_dataset(loader, kept, needs_workers=len(getattr(kept, "items", kept)) < len(kept))


def stacked(loader: DataLoader[Any], room: Room, stack: Collate) -> tuple[Tensor, ...] | None:
    """One tensor for each part of the items. `None` if they differ in shape or dtype, or do not fit in `room`."""
    dataset: Any = loader.dataset
    first = dataset[0]
    if type(first) not in (tuple, list) or not all(isinstance(part, Tensor | np.ndarray | Number) for part in first):
        return None
    try:
        parts = default_collate([first])
    except TypeError:  # an array of text
        return None
    if not room.take(size := len(dataset) * sum(part.nbytes for part in parts)):
        return None
    tensors, start = [part.new_empty(len(dataset), *part.shape[1:]).as_subclass(Tensor) for part in parts], 0
    try:
        with closing(_chunks(loader, stack)) as chunks:
            for chunk in chunks:
                if [(part.shape[1:], part.dtype) for part in chunk] != [(t.shape[1:], t.dtype) for t in tensors]:
                    return None
                for tensor, part in zip(tensors, chunk, strict=True):
                    tensor[start : start + len(part)] = part.detach()
                start += len(chunk[0])
        return tuple(tensors)
    finally:
        room.give_back(size * (start < len(dataset)))


class KeptItems(Dataset[Any]):
    """Keeps as many of a data set's items as fit in `room`, and reads the others each time."""

    def __init__(self, loader: DataLoader[Any], room: Room) -> None:
        self.dataset: Any = loader.dataset
        self.items: list[Any] = []
        # The user's own collate function may modify the items that it is given.
        self.is_copied = has_own_collate(loader)
        with closing(_chunks(loader, _as_items)) as chunks:
            for chunk in chunks:
                if not room.take(sum(map(_bytes_of, leaves(chunk)))):
                    break
                self.items += map(_copied, chunk)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: Any) -> Any:
        if not isinstance(row, int | np.integer) or not 0 <= row < len(self.items):
            return self.dataset[row]
        return _copied(self.items[row]) if self.is_copied else self.items[row]


def _chunks(loader: DataLoader[Any], join: Collate) -> Generator[Any, None, None]:
    """All items in their own order, read by the loader's workers."""
    names = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout")
    size = min(ITEMS_AT_ONCE, loader.batch_size or 1)
    options = {name: getattr(loader, name) for name in names}
    yield from DataLoader(loader.dataset, size, collate_fn=join, generator=torch.Generator(), **options)


def _as_items(items: list[Any]) -> list[Any]:
    if not isinstance(items, list):
        raise TypeError("Its __getitems__ returns a whole batch, not a list of items.")
    return items


def stack_if_alike(items: list[Any]) -> list[Tensor]:
    try:
        return list(default_collate(items))
    except (RuntimeError, TypeError):
        return []


def _copied(item: Any) -> Any:
    """Copy an item. `deepcopy` alone would copy the whole storage of a tensor that is a view."""
    return map_leaves(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf), item)


def _bytes_of(leaf: Any) -> int:
    if isinstance(leaf, Number | str | bytes):
        return leaf.__sizeof__() + 8
    if isinstance(leaf, Tensor | np.ndarray):
        return OBJECT_BYTES + getattr(leaf, "nbytes", 0)
    return OBJECT_BYTES + len(pickle.dumps(leaf))


@cache
def _total_memory() -> int:
    """The machine's memory in bytes, or the lowest cgroup limit in a container or a cluster job."""
    sizes = [psutil.virtual_memory().total]
    own = Path("/proc/self/cgroup")
    for line in own.read_text("utf-8").splitlines() if own.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (Path("/sys/fs/cgroup", controllers, each) for each in (group, *group.parents)):
            limits = [
                file.read_text("utf-8")
                for file in (folder / "memory.max", folder / "memory.limit_in_bytes")
                if file.exists()
            ]
            sizes += [int(limit) for limit in limits if limit.strip().isdigit()]
    return int(min(sizes))
