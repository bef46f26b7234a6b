"""The plain sources, made quicker: rows are gathered many batches at a time."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fitkit._utils import private
from fitkit._utils.snapshot import tensors_of
from fitkit.accel.guards import is_dense_tensor
from fitkit.accel.watch import UserCodeWatch
from fitkit.data.arrays import ArraySource, cut, part_of
from fitkit.data.batch import Batch
from fitkit.data.columns import SMALL_BYTES, Column, Rows, is_trainable
from fitkit.data.source import Source
from fitkit.data.table import Table


class FastSource(Source):
    """Stands in for a plain source, and describes itself as that one does."""

    plain: Source

    def as_arrays(self) -> "ReadAhead | None":
        """The same batches as a source that runs none of the user's code, if there is one now."""
        return None

    @property
    def rows(self) -> int | None:
        return self._described().rows

    @property
    def steps(self) -> int | None:
        return self._described().steps

    @property
    def batch_size(self) -> int | None:
        return self._described().batch_size

    @property
    def is_repeatable(self) -> bool:
        return self.plain.is_repeatable

    @property
    def generator(self) -> torch.Generator | None:
        return self.plain.generator

    @property
    def draws_only_from_torch(self) -> bool:
        return self._described().draws_only_from_torch

    @property
    def rows_read(self) -> int | None:
        return self.plain.rows_read

    def fingerprint(self) -> dict[str, Any]:
        return self.plain.fingerprint()

    def pass_hooks(self, name: str) -> list[Callable[..., object]]:
        return self.plain.pass_hooks(name)

    def labels(self) -> Iterator[Any]:
        return self._described().labels()

    def row_shapes(self) -> dict[str, tuple[int, ...]] | None:
        return self._described().row_shapes()

    def sample(self, most_bytes: int, with_inputs: bool = True) -> Batch | None:
        return self.plain.sample(most_bytes, with_inputs)

    def _described(self) -> Source:
        arrays = self.as_arrays()
        return self.plain if arrays is None else arrays.plain


class Watched(FastSource):
    """A source that has no shortcut. Reading it runs the user's code, which the other shortcuts must hear of."""

    def __init__(self, plain: Source, watch: UserCodeWatch) -> None:
        self.plain, self.watch = plain, watch

    def read(self) -> Iterator[tuple[Batch, bool]]:
        self.watch.before_user_code()
        for item in self.plain.read():
            yield item
            self.watch.before_user_code()


class ResidentTables:
    """Copies of small tables, converted and on the device. They are dropped once the user's code has run."""

    def __init__(self, watch: UserCodeWatch) -> None:
        self._watch = watch
        self._columns: dict[Table, list[Column]] = {}
        self._has_copied: WeakSet[Table] = WeakSet()

    def gather(self, table: Table, rows: Rows) -> list[Tensor]:
        """Some rows of each column, on the device."""
        if table not in self._columns and table not in self._has_copied:
            self._has_copied.add(table)
            if table.rows * table.row_bytes <= _room(table.device):
                self._columns[table] = [column.converted(table.device) for column in table.columns]
                self._watch.undo_before_user_code(self._columns.clear)
        if table not in self._columns:
            return _send([column.take(rows) for column in table.columns], table.device)
        if isinstance(rows, Tensor) and table.device.type != "cpu":
            rows = rows.to(table.device, non_blocking=table.device.type == "cuda")
        return [column.take(rows) for column in self._columns[table]]


class ReadAhead(FastSource):
    """Fills each block of an `ArraySource` at once. After the user's code has run, a batch is read again."""

    plain: ArraySource

    def __init__(self, plain: ArraySource, watch: UserCodeWatch, tables: ResidentTables) -> None:
        self.plain, self.watch, self.tables = plain, watch, tables
        self._checked_at = watch.runs  # the table has just checked its targets
        self.order: Tensor | None = None  # of the latest pass

    def as_arrays(self) -> "ReadAhead":
        return self

    def merged(self, factor: int) -> "ReadAhead":
        """The same rows, with every `factor` batches as one."""
        sizes, merged = self.plain.sizes, copy.copy(self)
        merged.plain = copy.copy(self.plain)
        merged.plain.sizes = [sum(sizes[first : first + factor]) for first in range(0, len(sizes), factor)]
        return merged

    def read(self) -> Iterator[tuple[Batch, bool]]:
        self.order = self.plain.dist.broadcast(self.plain.draw_order())
        return self.read_in(self.order)

    def read_in(self, order: Tensor | None) -> Iterator[tuple[Batch, bool]]:
        plain, table, watch = self.plain, self.plain.table, self.watch
        number, is_disturbed = 0, False
        for places, sizes in plain.blocks(order):
            read_at: int | None = watch.runs
            if is_disturbed:  # the user's code runs between batches, so they would only be read again
                read_at, ignored, block = None, None, table.empty(sum(sizes))
            else:
                rows = plain.rows_at(places)
                needs_check = table.has_ignored_rows or read_at != self._checked_at
                ignored = table.ignored_rows(rows) if needs_check else None
                block = self.tables.gather(table, rows)
            runs = watch.runs
            is_whole = ignored is None and plain.dist.size == 1
            start = 0
            for tensors, size in zip(zip(*cut(block, sizes), strict=True), sizes, strict=True):
                if watch.runs != read_at:
                    yield plain.fill(tensors, part_of(places, start, size), number)
                elif is_whole:
                    yield table.as_batch(tensors), True
                else:
                    flags = None if ignored is None else ignored[start : start + size]
                    yield plain.own_share(table.as_batch(tensors), flags, number)
                number, start = number + 1, start + size
            is_disturbed = watch.runs - runs >= len(sizes) > 1


class OneBatch(Source):
    """A batch that has been converted and checked already."""

    rows = batch_size = None
    steps = 1

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def read(self) -> Iterator[tuple[Batch, bool]]:
        return iter([(self.batch, True)])

    def batches(self, limit: int | None = None) -> Iterator[Batch]:
        return iter([self.batch])

    def labels(self) -> Iterator[Any]:
        return iter([self.batch.y])


def changes_with_training(arrays: Iterable[object], module: nn.Module) -> bool:
    """Whether a step can change these arrays, or needs their gradients. They cannot be read ahead then."""
    tensors = [array for array in arrays if isinstance(array, Tensor)]
    if not tensors:
        return False
    own = {private.storage_id(tensor) for tensor in tensors_of(module).values() if is_dense_tensor(tensor)}
    return any(is_trainable(tensor) or private.storage_id(tensor) in own for tensor in tensors)


def _room(device: torch.device) -> int:
    """How much data may stay on the device, leaving most of its memory to the model."""
    return torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else SMALL_BYTES


def _send(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    if device.type != "cuda":
        return [tensor.to(device) for tensor in tensors]
    # The host runs ahead of the GPU, so a pinned copy on its own stream overlaps the steps before it.
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    with torch.cuda.stream(side):
        sent = [(t.pin_memory() if t.is_cpu else t).to(device, non_blocking=True) for t in tensors]
    main.wait_stream(side)
    for tensor in sent:
        tensor.record_stream(main)
    return sent
