"""A short record of some data, by which a resumed fit and the other processes know it for the same."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Number
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Dataset, IterableDataset, Sampler, Subset

from fitkit._utils.rng import RNGState
from fitkit.data.columns import SMALL_BYTES, is_trainable, pieces
from fitkit.data.frames import is_frame, take_rows, wrapped
from fitkit.data.rows import is_hugging_face

SAMPLE_ROWS = 512
SAMPLE_BYTES = 4 << 20
SAMPLE_ITEMS = 8
MOST_LISTED = 20_000
# The checksum of each part, by name. Under "rows" are those of a few items, of which most must agree.
Fingerprint: TypeAlias = dict[str, Any]


def differing_parts(first: Fingerprint, second: Fingerprint) -> list[str]:
    """A part that only one of them has, such as a cache, says nothing."""
    differing = [name for name in first if name != "rows" and name in second and first[name] != second[name]]
    pairs = [pair for pair in zip(first.get("rows", ()), second.get("rows", ()), strict=False) if None not in pair]
    return differing + ["rows"] * (2 * sum(one != other for one, other in pairs) > len(pairs))


def of_array(values: Any) -> int:
    """Of all values up to 32 MB, and of all labels. Of anything larger, of evenly spaced rows."""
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
    """What can be known of a loader, a data set or a list of batches without reading it all."""
    found: Fingerprint = dict(_parts(iterable, ""))
    dataset = iterable.dataset if isinstance(iterable, DataLoader) else None
    if dataset is not None and not isinstance(dataset, IterableDataset) and _is_opaque(dataset):
        found["rows"] = _of_items(dataset)
    return found


def _parts(owner: Any, name: str, depth: int = 6) -> Iterator[tuple[str, int]]:
    if isinstance(owner, Tensor | np.ndarray) or (is_frame(owner) and not is_hugging_face(owner)):
        yield name, of_array(owner)
    elif isinstance(owner, list | tuple | range):
        if len(owner) and not any(item is None for item in owner[:100]):  # a cache may be waiting to be filled
            yield name or "batches", _of_list(owner)
    elif is_hugging_face(owner) and not isinstance(owner, IterableDataset):
        yield name, _of_value(owner.with_format("arrow")[_spaced(len(owner), SAMPLE_ROWS).tolist()].to_pydict())
    elif isinstance(owner, DataLoader):
        yield from _parts(owner.dataset, "dataset", depth)
        yield from _parts(owner.sampler if owner.batch_sampler is None else owner.batch_sampler, "sampler", depth)
    elif isinstance(owner, BatchSampler):
        yield from _parts(owner.sampler, name, depth)
    elif isinstance(owner, Sampler):  # its own state, such as the order of the latest epoch, is no part of the data
        for key in vars(owner).keys() & {"indices", "weights"} if type(owner).__module__.startswith("torch.") else ():
            yield from _parts(getattr(owner, key), f"{name}.{key}", depth)
    elif isinstance(owner, ConcatDataset):
        for place, part in enumerate(owner.datasets):
            yield from _parts(part, f"{name}[{place}]", depth - 1)
    elif depth and (isinstance(owner, Dataset) or name == "dataset") and hasattr(owner, "__dict__"):
        yield from _attributes(owner, name, depth)


def _attributes(dataset: Any, name: str, depth: int) -> Iterator[tuple[str, int]]:
    """A list counts only if it has an entry for each row. Another may be a log, or the names of some transforms."""
    length = None if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") else len(dataset)
    for key, value in vars(dataset).items():
        if isinstance(value, tuple) and value and all(isinstance(part, Tensor | np.ndarray) for part in value):
            yield from ((f"{name}.{key}[{place}]", of_array(part)) for place, part in enumerate(value))
        elif "cache" not in key and (not isinstance(value, list | tuple | range) or len(value) == length):
            yield from _parts(value, f"{name}.{key}", depth - 1)


def _is_opaque(dataset: Any) -> bool:
    """Whether the user's code makes the items. One that follows the epoch gives other items on a resume."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    is_known = isinstance(dataset, list) or type(dataset).__name__ == "TensorDataset" or is_hugging_face(dataset)
    return not is_known and not hasattr(dataset, "set_epoch") and hasattr(dataset, "__len__")


def _of_items(dataset: Any) -> list[int | None]:
    """A few items, read under a fixed seed. One that still differs from read to read is left out."""
    readings = []
    with suppress(Exception):  # its keys need not be numbers, and a fault is for the fit itself to report
        for _ in range(2):
            with RNGState(torch.device("cpu")).seeded(0):
                readings.append([_of_value(dataset[row]) for row in _spaced(len(dataset), SAMPLE_ITEMS).tolist()])
    return [one if one == other else None for one, other in zip(*readings, strict=True)] if len(readings) == 2 else []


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
