"""Batches from arrays."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, count

import torch
from torch import Tensor

from fitkit.data.batch import Batch, leaves, map_leaves
from fitkit.data.columns import Rows
from fitkit.data.dist import SINGLE_PROCESS, DistContext
from fitkit.data.fingerprint import of_array
from fitkit.data.source import Source
from fitkit.data.table import Table

BLOCK_BYTES = 2 << 20  # small enough to stay in the cache until its batches are used
DEVICE_BLOCK_BYTES = 32 << 20
MOST_BLOCK_BATCHES = 256


class ArraySource(Source):
    """Reads batches from all rows of a Table, or from a subset of them.

    Consecutive batches are slices of one block of memory. Matrix products round differently at different
    addresses, so this gives the same bits whether a block is filled batch by batch or all at once.

    Args:
        table: The arrays.
        sizes: The number of rows in each batch.
        draw_order: Returns a permutation of the places (the positions within the subset), or `None` for no shuffling.
        subset: The indexes of the table's rows to read, or `None` for all.
    """

    def __init__(
        self,
        table: Table,
        sizes: list[int],
        draw_order: Callable[[], Tensor | None],
        subset: Tensor | None = None,
        dist: DistContext = SINGLE_PROCESS,
    ) -> None:
        self.table, self.sizes, self.draw_order, self.subset, self.dist = table, sizes, draw_order, subset, dist

    @property
    def rows(self) -> int:
        return sum(self.sizes)

    @property
    def steps(self) -> int:
        return len(self.sizes)

    @property
    def batch_size(self) -> int:
        return self.sizes[0]

    @property
    def draws_only_from_torch(self) -> bool:
        return True

    def read(self) -> Iterator[tuple[Batch, bool]]:
        numbers = count()
        for places, sizes in self.blocks(self.dist.broadcast(self.draw_order())):
            slots = zip(*cut(self.table.empty(sum(sizes)), sizes), strict=True)
            for tensors, size, start in zip(slots, sizes, accumulate(sizes, initial=0), strict=False):
                yield self.fill(tensors, part_of(places, start, size), next(numbers))

    def labels(self) -> Iterator[object]:
        return self.table.labels(self.readable_rows())

    def fingerprint(self) -> dict[str, object]:
        return self.table.checksums | ({} if self.subset is None else {"the choice of rows": of_array(self.subset)})

    def row_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.table.shapes()

    def sample(self, most_bytes: int, with_inputs: bool = True) -> Batch | None:
        layout = self.table.layout if with_inputs else self.table.layout._replace(x=None)
        row_bytes = sum(column.row_bytes for column in leaves(layout))
        rows = self.rows_at(torch.arange(0, self.rows, min(self.rows, 1 + self.rows * row_bytes // most_bytes)))
        return map_leaves(lambda column: column.take(rows).detach(), layout)  # type: ignore[no-any-return]

    def readable_rows(self) -> Tensor | None:
        """The table's rows that a pass can give, or `None` for all."""
        return self.subset

    def rows_at(self, places: Rows) -> Rows:
        return places if self.subset is None else self.subset[places]

    def blocks(self, order: Tensor | None) -> Iterator[tuple[Rows, list[int]]]:
        """The places of each block, and the sizes of its batches."""
        room = BLOCK_BYTES if self.table.device.type == "cpu" else DEVICE_BLOCK_BYTES
        batches = min(MOST_BLOCK_BATCHES, max(1, room // (self.sizes[0] * self.table.row_bytes)))
        start = 0
        for first in range(0, len(self.sizes), batches):
            sizes = self.sizes[first : first + batches]
            span = slice(start, start := start + sum(sizes))
            yield span if order is None else order[span], sizes

    def fill(self, tensors: Sequence[Tensor], places: Rows, number: int) -> tuple[Batch, bool]:
        """Read batch `number` of the pass into `tensors`."""
        rows = self.rows_at(places)
        ignored = self.table.ignored_rows(rows)
        for tensor, column in zip(tensors, self.table.columns, strict=True):
            column.take_into(tensor, rows)
        return self.own_share(self.table.as_batch(tuple(tensors)), ignored, number)

    def own_share(self, batch: Batch, ignored: Tensor | None, number: int) -> tuple[Batch, bool]:
        """This process's rows of a batch, and whether they count."""
        share, is_counted = self.dist.share_of(batch, number)
        if ignored is not None and ignored[self.dist.share(len(ignored), number)[0]].all():
            return share, False
        return share, is_counted


def cut(block: list[Tensor], sizes: list[int]) -> list[Sequence[Tensor]]:
    """The batches of each column. With the safe `split`, autograd would refuse `x += y` on them."""
    return [torch.unsafe_split_with_sizes(tensor, sizes) if len(sizes) > 1 else (tensor,) for tensor in block]


def part_of(places: Rows, start: int, size: int) -> Rows:
    if isinstance(places, slice):
        return slice(places.start + start, places.start + start + size)
    return places[start : start + size]


def batch_sizes(rows: int, size: int, *, drop_last: bool = False, join_lone_row: bool = False) -> list[int]:
    full, rest = divmod(rows, size)
    sizes = [size] * full
    if rest and not drop_last:
        sizes.append(sizes.pop() + 1 if rest == 1 and join_lone_row and sizes else rest)
    if not sizes:
        raise ValueError(f"The data is empty: {rows} rows do not fill a batch of {size}. Use drop_last=False.")
    return sizes
