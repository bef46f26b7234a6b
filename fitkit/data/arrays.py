"""Batches from arrays, gathered many at a time."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, repeat
from typing import Any

import torch
from torch import Tensor

from fitkit._utils import private
from fitkit.data.batch import Batch, Blank, leaves, map_leaves, named_leaves, with_leaves
from fitkit.data.columns import Column, pieces
from fitkit.data.dist import SINGLE_PROCESS, DistContext
from fitkit.data.schema import InputSchema

CHUNK_BYTES = 2 << 20  # small enough to stay in the cache until its batches are used
DEVICE_CHUNK_BYTES = 32 << 20
SMALL_BYTES = 32 << 20  # a converted copy of this size is no burden
MOST_CHUNK_BATCHES = 256


class Table:
    """The checked arrays of one data set."""

    def __init__(self, data: Batch, schema: InputSchema) -> None:
        self.columns = list(schema.columns(data).values())
        self.layout: Batch = with_leaves(data, self.columns, lists=False)
        self.rows = len(self.columns[0])
        self.row_bytes = sum(column.row_bytes for column in self.columns)
        self.device = schema.device
        self.blank = self._validate_targets(schema)
        if data.weight is not None and not any(piece.any() for _, piece in self.layout.weight.scan()):
            raise ValueError("Every row weight is zero, so there is no loss to take. Give some rows a weight.")
        self.is_resident = self.rows * self.row_bytes <= _room(self.device)
        if self.is_resident:
            for column in self.columns:
                column.settle(self.device)

    def targets(self) -> Any:
        y = self.layout.y
        return self.layout.x.get("labels") if y is None and isinstance(self.layout.x, dict) else y

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: column.shape[1:] for name, column in named_leaves(self.layout).items()}

    def _validate_targets(self, schema: InputSchema) -> Tensor | None:
        scored = Batch(None, self.targets(), self.layout.weight)
        if scored.y is None and scored.weight is not None:
            scored = scored._replace(x=scored.weight)
        columns: list[Column] = leaves(scored)
        blank = None
        for rows in pieces(self.rows, sum(column.row_bytes for column in columns)) if columns else ():
            flags = schema.blank_rows(with_leaves(scored, [c.take(rows, copy=False) for c in columns]))
            if flags is not None and flags.any():
                blank = torch.zeros(self.rows, dtype=torch.bool) if blank is None else blank
                blank[rows] = flags.cpu()
        return blank


class ArraySource:
    """Passes over some rows of a Table, in the order that `draw_order` gives for each pass."""

    def __init__(
        self,
        table: Table,
        sizes: list[int],
        draw_order: Callable[[], Tensor | None],
        subset: Tensor | None = None,
        dist: DistContext = SINGLE_PROCESS,
    ) -> None:
        self.table, self.sizes, self.draw_order = table, sizes, draw_order
        self.subset, self.dist = subset, dist
        self.rows: int | None = sum(sizes)
        self.steps: int | None = len(sizes)
        self.batch_size: int | None = sizes[0]
        self.generator: torch.Generator | None = None
        room = CHUNK_BYTES if table.device.type == "cpu" else DEVICE_CHUNK_BYTES
        self._chunk_batches = min(MOST_CHUNK_BATCHES, max(1, room // (sizes[0] * table.row_bytes)))
        self._kept: tuple[list[Tensor], list[int]] | None = None
        self._is_pair = isinstance(table.layout.x, Column) and isinstance(table.layout.y, Column)

    def __iter__(self) -> Iterator[Batch]:
        drawn = order = self.dist.broadcast(self.draw_order())
        if self.subset is not None:
            order = self.subset if drawn is None else self.subset[drawn]
        is_constant = drawn is None and len(self.sizes) <= self._chunk_batches
        chunks = self._kept_chunk(order) if is_constant else self._chunks(order)
        batches = (batch for tensors, sizes in chunks for batch in self._cut(tensors, sizes))
        if self.dist.size > 1:
            batches = (self.dist.share_of(batch, number) for number, batch in enumerate(batches))
        if self.table.blank is not None:
            return self._mark_blanks(batches, self.table.blank if order is None else self.table.blank[order])
        return batches

    def _chunks(self, order: Tensor | None) -> Iterable[tuple[list[Tensor], list[int]]]:
        table = self.table
        if order is not None and table.is_resident:
            order = order.to(table.device, non_blocking=table.device.type == "cuda")
        start = 0
        for first in range(0, len(self.sizes), self._chunk_batches):
            sizes = self.sizes[first : first + self._chunk_batches]
            span = slice(start, start := start + sum(sizes))
            tensors = [column.take(span if order is None else order[span]) for column in table.columns]
            yield (tensors if table.is_resident else _send(tensors, table.device)), sizes

    def _kept_chunk(self, order: Tensor | None) -> Iterable[tuple[list[Tensor], list[int]]]:
        """Data that is one chunk in a fixed order is copied again only after a module wrote to it."""
        if self._kept is None or self._kept[1] != [private.version(tensor) for tensor in self._kept[0]]:
            with torch.inference_mode(False):
                [(tensors, _)] = self._chunks(order)
            self._kept = tensors, [private.version(tensor) for tensor in tensors]
        return [(self._kept[0], self.sizes)]

    def _cut(self, tensors: list[Tensor], sizes: list[int]) -> Iterator[Batch]:
        parts = [tensor.split_with_sizes(sizes) if len(sizes) > 1 else (tensor,) for tensor in tensors]
        if self._is_pair:
            return map(Batch, *parts)
        if isinstance(self.table.layout.x, Column) and len(parts) == 1:
            return map(Batch, parts[0])
        return map(with_leaves, repeat(self.table.layout), zip(*parts, strict=True))

    def _mark_blanks(self, batches: Iterable[Batch], blank: Tensor) -> Iterator[Batch]:
        starts = accumulate(self.sizes, initial=0)
        for number, (batch, size, start) in enumerate(zip(batches, self.sizes, starts, strict=False)):
            mine = blank[start : start + size][self.dist.share(size, number)[0]]
            yield Blank(*batch) if mine.all() else batch

    def merged(self, factor: int) -> "ArraySource":
        """The same rows, with every `factor` batches as one."""
        sizes = [sum(self.sizes[first : first + factor]) for first in range(0, len(self.sizes), factor)]
        source = ArraySource(self.table, sizes, self.draw_order, self.subset, self.dist)
        source.generator = self.generator
        return source

    def sample(self, count: int) -> Batch:
        """Rows from all over the data."""
        rows = torch.arange(count) * (len(self.subset) if self.subset is not None else self.table.rows) // count
        rows = rows if self.subset is None else self.subset[rows]
        tensors = _send([column.take(rows) for column in self.table.columns], self.table.device)
        return Batch(*with_leaves(self.table.layout, tensors))

    def labels(self) -> Iterator[Any]:
        """The targets alone, without gathering any inputs."""
        rows = torch.arange(self.table.rows) if self.subset is None else self.subset
        for part in rows.split(1 << 16):
            yield map_leaves(lambda column, part=part: column.take(part), self.table.targets())  # type: ignore[misc]


def batch_sizes(rows: int, size: int, *, drop_last: bool = False, join_lone_row: bool = False) -> list[int]:
    full, rest = divmod(rows, size)
    sizes = [size] * full
    if rest and not drop_last:
        sizes.append(sizes.pop() + 1 if rest == 1 and join_lone_row and sizes else rest)
    if not sizes:
        raise ValueError(f"The data is empty: {rows} rows make no batch of {size}.")
    return sizes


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
