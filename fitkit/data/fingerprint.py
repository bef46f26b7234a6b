"""Checksums of the data, with which a resumed fit or another process verifies that it has the same data."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from numbers import Number
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, RandomSampler, Subset, TensorDataset

from fitkit._utils.rng import RNGState
from fitkit.data.batch import parts_of
from fitkit.data.columns import SMALL_BYTES, is_trainable, pieces
from fitkit.data.frames import is_frame, take_rows, wrapped
from fitkit.data.rows import has_own_collate, is_hugging_face

SAMPLE_ROWS = 512
SAMPLE_BYTES = 4 << 20
SAMPLE_ITEMS = 8
MOST_LISTED = 20_000
READINGS = 3  # of each item, so that a transform with few outcomes is not mistaken for a fixed one
_ITEMS = "the items"
Fingerprint: TypeAlias = dict[str, Any]  # the checksum of each part, by name


def differing_parts(first: Fingerprint, second: Fingerprint) -> list[str]:
    """The names of the parts that differ. A part that only one has is ignored, unless they share no array name."""
    arrays = [{name: value for name, value in each.items() if not name.startswith(_ITEMS)} for each in (first, second)]
    if all(arrays) and arrays[0].keys().isdisjoint(arrays[1]):
        return ["its arrays"] * (set(arrays[0].values()) != set(arrays[1].values()))
    return [name for name in first if name in second and first[name] != second[name]]


def of_array(values: Any) -> int:
    """An array's checksum. Above 32 MB it covers evenly spaced rows only, unless the rows are as small as labels."""
    if isinstance(values, Tensor) and (is_trainable(values) or values.layout != torch.strided):
        return 0
    length = len(values) if len(values.shape) else 0
    if not length:
        return zlib.crc32(_as_bytes(values))
    row_bytes = int(np.prod(values.shape[1:])) * getattr(getattr(values, "dtype", None), "itemsize", 8)
    total = zlib.crc32(repr(tuple(values.shape)).encode())
    if length * row_bytes > SMALL_BYTES and row_bytes > 8:
        count = min(SAMPLE_ROWS, max(2, SAMPLE_BYTES // row_bytes))
        rows = _spaced(length, count)
        return zlib.crc32(_as_bytes(take_rows(values, rows) if is_frame(values) else values[rows]), total)
    if is_frame(values):
        return zlib.crc32(_as_bytes(values), total)
    for rows in pieces(length, max(row_bytes, 1)):
        total = zlib.crc32(_as_bytes(values[rows]), total)
    return total


def of_loader(iterable: object) -> Fingerprint:
    """The checksums of a loader, a data set or a list of batches that can be taken without reading all of it."""
    return dict(_parts(iterable, ""))


def _parts(owner: Any, name: str, depth: int = 6, in_order: bool = True) -> Iterator[tuple[str, int]]:
    """Yield named checksums. `in_order` is false inside custom samplers and loaders, which may shuffle their data."""
    if isinstance(owner, Tensor | np.ndarray) or (is_frame(owner) and not is_hugging_face(owner)):
        yield name, of_array(owner) if in_order else _of_rows_in_any_order(owner)
    elif isinstance(owner, list | tuple | range):
        if len(owner) and not any(item is None for item in owner[:100]):  # a cache may be waiting to be filled
            if in_order:
                yield name or "batches", _of_list(owner)
            elif isinstance(owner[0], Number | np.number):
                yield name, _of_rows_in_any_order(np.asarray(owner))
    elif is_hugging_face(owner) and not isinstance(owner, IterableDataset):
        yield name, _of_value(owner.with_format("arrow")[_spaced(len(owner), SAMPLE_ROWS).tolist()].to_pydict())
    elif isinstance(owner, DataLoader):
        inside = f"{name}." * bool(name)
        sampler = owner.sampler if owner.batch_sampler is None else owner.batch_sampler
        yield from _parts(owner.dataset, f"{inside}dataset", depth)
        yield from _parts(sampler, f"{inside}sampler", depth)
        yield f"{_ITEMS}' collate_fn", has_own_collate(owner)
        yield f"{_ITEMS}' shuffling", isinstance(getattr(sampler, "sampler", sampler), RandomSampler)
        yield from ((f"{_ITEMS} of {inside}dataset{part}", value) for part, value in _of_items(owner).items())
    elif isinstance(owner, ConcatDataset):
        for place, part in enumerate(owner.datasets):
            yield from _parts(part, f"{name}[{place}]", depth - 1)
    elif isinstance(owner, dict):
        for key in (key for key in islice(owner, 100) if isinstance(key, str) and depth):
            yield from _parts(owner[key], f"{name}[{key!r}]", depth - 1, in_order) if _is_data(owner[key]) else ()
    elif depth and hasattr(owner, "__dict__") and not isinstance(owner, Iterator | nn.Module | type):
        if isinstance(owner, Dataset) or name.endswith("dataset"):
            yield from _attributes(owner, name, depth, True)
        elif isinstance(owner, Iterable):
            yield from _attributes(owner, name or "loader", depth, False)


def _attributes(owner: Any, name: str, depth: int, is_dataset: bool) -> Iterator[tuple[str, int]]:
    """The checksums of an object's attributes. A data set's list is skipped unless it has one entry per row."""
    length = len(owner) if is_dataset and hasattr(owner, "__len__") and not isinstance(owner, IterableDataset) else None
    for key, value in vars(owner).items():
        if isinstance(value, tuple) and value and all(isinstance(part, Tensor | np.ndarray) for part in value):
            for place, part in enumerate(value):
                yield from _parts(part, f"{name}.{key}[{place}]", depth, is_dataset)
        elif isinstance(value, list | tuple | range) and is_dataset and len(value) != length:
            continue
        elif "cache" not in key and key != "data_source":  # a sampler's own name for the data set
            yield from _parts(value, f"{name}.{key}", depth - 1, is_dataset)


def _is_data(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | dict | Dataset) or is_frame(value)


def _runs_users_code(loader: DataLoader[Any]) -> bool:
    """Whether the user's code makes the items. A data set that follows the epoch gives other items on a resume."""
    dataset: Any = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if isinstance(dataset, IterableDataset) or hasattr(dataset, "set_epoch") or not hasattr(dataset, "__len__"):
        return False
    if is_hugging_face(dataset):
        return getattr(dataset, "format", {}).get("type") == "custom" or has_own_collate(loader)
    return not (isinstance(dataset, list) or type(dataset) is TensorDataset) or has_own_collate(loader)


def _of_items(loader: Any) -> dict[str, int]:
    """The checksums of a few items, read under a fixed seed. Parts that still vary between reads are left out."""
    if not _runs_users_code(loader):
        return {}
    dataset, readings = loader.dataset, []
    collate = loader.collate_fn if has_own_collate(loader) and loader.batch_sampler is not None else None
    with suppress(Exception):  # the keys may not be numbers, and the fit itself reports any other error
        for _ in range(READINGS):
            with RNGState(torch.device("cpu")).seeded(0):
                items = [dataset[row] for row in _spaced(len(dataset), SAMPLE_ITEMS).tolist()]
                parts = [parts_of(item) or {"": item} for item in ([collate(items)] if collate else items)]
            readings.append({key: _of_value([part.get(key) for part in parts]) for key in parts[0]})
    if len(readings) < READINGS:
        return {}
    return {f"[{key}]": value for key, value in readings[0].items() if all(r.get(key) == value for r in readings)}


def _of_rows_in_any_order(values: Any) -> int:
    if isinstance(values, Tensor) and (is_trainable(values) or values.layout != torch.strided):
        return 0
    if is_frame(values) or not values.ndim or not len(values) or values.nbytes > SMALL_BYTES:
        return zlib.crc32(repr(tuple(values.shape)).encode())
    if isinstance(values, np.ndarray) and values.dtype.kind in "OUST":
        return len(values)
    rows = _as_bytes(values).reshape(len(values), -1)
    rows = rows[:, _spaced(rows.shape[1], 64)]
    keys = np.zeros(len(rows), np.uint64)
    for column in rows.T:
        keys = keys * np.uint64(1_000_003) + column
    return zlib.crc32(_as_bytes(np.sort(keys)))


def _of_list(items: Any) -> int:
    if isinstance(items[0], Number | np.number):
        return of_array(np.asarray(items))
    first = items[0]
    size = max(1, sum(getattr(part, "nbytes", 0) for part in (first if isinstance(first, tuple | list) else [first])))
    count = (
        len(items) if len(items) <= min(MOST_LISTED, SMALL_BYTES // size) else min(SAMPLE_ROWS, SAMPLE_BYTES // size)
    )
    return _of_value([len(items), *(items[place] for place in _spaced(len(items), max(count, 2)).tolist())])


def _of_value(value: Any) -> int:
    """The checksum of an item. Objects of an unknown type do not contribute to it."""
    if isinstance(value, Tensor | np.ndarray) or is_frame(value):
        return of_array(value)
    if isinstance(value, Mapping):
        return _of_value([(str(key), value[key]) for key in sorted(value, key=str)])
    if isinstance(value, list | tuple):
        is_numbers = value and isinstance(value[0], int | float) and len(set(map(type, value))) == 1
        return zlib.crc32(repr(value if is_numbers else [_of_value(item) for item in value]).encode())
    if isinstance(value, str | PurePath):  # a file counts by its name, so that its folder can move
        value = str(value).replace("\\", "/").rpartition("/")[2]
    elif hasattr(value, "num_nodes") and hasattr(value, "to_dict"):
        return _of_value(value.to_dict())
    elif not isinstance(value, Number | np.generic | bytes):
        return 0
    return zlib.crc32(repr(value.item() if isinstance(value, np.generic) else value).encode())


def _as_bytes(values: Any) -> Any:
    if isinstance(values, Tensor):
        return values.detach().cpu().resolve_conj().flatten().contiguous().view(torch.uint8).numpy()
    array = wrapped(values).to_numpy() if is_frame(values) else values
    if array.dtype.kind in "OUST":
        return _of_value(array.ravel()[_spaced(array.size, MOST_LISTED)].tolist()).to_bytes(4, "big")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _spaced(length: int, count: int) -> Any:
    return np.linspace(0, length - 1, min(length, count)).round().astype(np.int64)
