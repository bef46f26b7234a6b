"""Evaluating many small batches as one, where each row's output is shown not to depend on the others."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fitkit._utils import private
from fitkit._utils.rng import RNGState
from fitkit.accel.purity import PureCode
from fitkit.accel.recorder import depends_on_values
from fitkit.accel.unseen_reads import UnseenReads
from fitkit.data.arrays import ArraySource
from fitkit.data.batch import leaves

# The memory that a merged batch may allocate: about the size of a CPU's cache, or enough to keep a GPU busy.
CPU_BYTES = 4 << 20
DEVICE_BYTES = 128 << 20
MOST_TRIED = 256  # rows in the trial batch, a few of which are compared with their outputs in a small batch
MOST_REMEMBERED = 1000
PRIMES = (11, 13, 17, 19, 23)
_SIZES = ("size", "shape", "stride", "N")  # the arguments through which an operator is told the number of rows


class Unmergeable(Exception):
    """A row's output may depend on the other rows of its batch."""


class _Probe(private.DispatchMode):
    """Measures what a forward pass allocates, and stops it before it mixes rows or changes the module.

    `rows` is a prime that divides no other size, so a tensor's size shows whether it has an entry per row.
    """

    def __init__(self, rows: int, inputs: list[Tensor]) -> None:
        super().__init__()
        self.rows, self.bytes = rows, 0
        self._own = set(map(private.storage_id, inputs))

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = private.named_arguments(operator, args, kwargs)
        first = args[0] if args and isinstance(args[0], Tensor) else None
        written = leaves(private.written_arguments(operator, args, kwargs))
        if named.get("training") or not self._own.issuperset(map(private.storage_id, written)):
            raise Unmergeable
        if first is not None and first.ndim and not operator.is_view:
            axes = leaves([named.get("dim"), named.get("dims")])
            if depends_on_values(operator, args) or any(first.shape[axis % first.ndim] == self.rows for axis in axes):
                raise Unmergeable
        result = operator(*args, **kwargs)
        made = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        loses_rows = any(map(self._has_rows, leaves(args))) and not any(map(self._has_rows, made))
        if loses_rows or any(tensor.shape.count(self.rows) > 1 for tensor in made):
            raise Unmergeable
        if not operator.is_view:
            self.bytes += sum(tensor.nbytes for tensor in made)
            self._own |= set(map(private.storage_id, made))
        return result

    def refuse(self, reason: str) -> None:
        raise Unmergeable

    def trusting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _has_rows(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.numel() > 0 and value.numel() % self.rows == 0


class _Outline(private.DispatchMode):
    """Notes what a forward pass computes, leaving out how it lays out its tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[object] = []

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator not in private.LAYING_OUT:
            named = private.named_arguments(operator, args, kwargs)
            options = leaves([value for name, value in named.items() if name not in _SIZES])
            self.steps.append((operator, [option for option in options if not isinstance(option, Tensor)]))
        return operator(*args, **kwargs)


class Merger:
    """Finds how many batches may go as one. `forward` must be pure, since it is tried on a few rows, alone and merged.

    What it finds holds for any data of the same shapes, until the code or what it reads changes.
    """

    def __init__(self, forward: Callable[[Any], Any], code: PureCode) -> None:
        self.forward, self.code = forward, code
        self._most_rows: dict[str, int] = {}
        self._outlines: dict[tuple[str, int], int] = {}

    def factor(self, source: ArraySource) -> int:
        if not self.code.is_certain or len(source.sizes) < 2 or source.dist.size > 1:
            return 1
        table, sizes = source.table, source.sizes
        form = repr([table.shapes(), [column.dtype for column in table.columns]])
        if len(self._outlines) + len(self._most_rows) > MOST_REMEMBERED:
            self._most_rows, self._outlines = {}, {}
        try:
            if form not in self._most_rows:
                self._most_rows[form] = 0
                self._most_rows[form] = self._try_merging(source)
            factor = min(len(sizes), self._most_rows[form] // sizes[0])
            if factor > 1 and self.code.has_user_code:
                # It may branch on `len(x)` or compute with it, which the values of a few rows need not show.
                counts = {*sizes, *(sum(sizes[first : first + factor]) for first in range(0, len(sizes), factor))}
                factor = factor if len({self._outline(source, form, count) for count in counts}) == 1 else 1
        except (Unmergeable, RuntimeError, IndexError, TypeError, ValueError, AssertionError):
            return 1  # it may insist on its batch size, or the real pass will explain what is wrong
        return max(factor, 1)

    def _try_merging(self, source: ArraySource) -> int:
        """The most rows that a batch may have."""
        table, code = source.table, self.code
        room = CPU_BYTES if table.device.type == "cpu" else DEVICE_BYTES
        shapes = [*table.shapes().values(), *(parameter.shape for parameter in code.layers[0].parameters())]
        rows = next((prime for prime in PRIMES if all(length % prime for shape in shapes for length in shape)), 0)
        if not rows or 2 * rows * table.row_bytes > room:
            return 0
        with RNGState(table.device, torch_only=True).kept():
            few = _sample(source, rows)
            with _Probe(rows, leaves(few)) as probe, UnseenReads(probe) if code.reads_values else nullcontext():
                alone = leaves(self.forward(few))
            most: int = room // (probe.bytes // rows + table.row_bytes)
            if most < 2 * rows:
                return 0
            stride = math.ceil(min(most, MOST_TRIED) / rows)  # each `stride`th row is then one of the few
            in_larger_batch = leaves(self.forward(_sample(source, rows * stride)))
        return most * all(_are_close(part, whole[::stride]) for part, whole in zip(alone, in_larger_batch, strict=True))

    def _outline(self, source: ArraySource, form: str, count: int) -> int:
        if (form, count) not in self._outlines:
            x = _sample(source, count)
            with RNGState(source.table.device, torch_only=True).kept(), _Outline() as outline:
                self.forward(x)
            self._outlines[form, count] = hash(repr(outline.steps))
        return self._outlines[form, count]


def _sample(source: ArraySource, count: int) -> Any:
    """The inputs of some rows from all over the data."""
    table, readable = source.table, source.readable_rows()
    places = torch.arange(count) * (table.rows if readable is None else len(readable)) // count
    rows = places if readable is None else readable[places]
    return table.as_batch([column.take(rows).to(table.device) for column in table.columns]).x


def _are_close(first: Tensor, second: Tensor) -> bool:
    margin = 1e-5 * float(first.abs().max())
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-5, atol=margin)
