"""Evaluating many small batches as one, where each row's output is shown not to depend on the others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fitkit import private
from fitkit.data.arrays import ArraySource
from fitkit.data.batch import leaves, map_tensors
from fitkit.data.sources import Source
from fitkit.training.fast.recording import depends_on_values
from fitkit.training.randomness import Generators

# All that a merged batch may allocate: about a CPU's cache, or enough to occupy a GPU.
CPU_BYTES = 4 << 20
DEVICE_BYTES = 128 << 20
PROBE_ROWS = 11  # a prime, so that a tensor's size shows whether it still has an entry for each row


class _Probe(private.DispatchMode):
    """Weighs what a forward pass allocates, and notices operators that sum or pick across rows."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0
        self.mixes_rows = False

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        made = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        self.bytes += 0 if operator.is_view else sum(tensor.nbytes for tensor in made)
        loses_rows = any(map(_has_rows, leaves(args))) and not any(map(_has_rows, made))
        self.mixes_rows |= loses_rows or depends_on_values(operator, args)
        return result


def merged_if_safe(source: Source, forward: Callable[[Any], Any]) -> Source:
    """`forward` must be pure, since it is tried out: on a few rows, and on those among as many others."""
    if not isinstance(source, ArraySource) or len(source.sizes) < 2 or source.ranks.size > 1:
        return source
    device, size, row_bytes = source.table.device, source.sizes[0], source.table.row_bytes
    room = CPU_BYTES if device.type == "cpu" else DEVICE_BYTES
    if 2 * max(size, PROBE_ROWS) * row_bytes > room:
        return source
    both = source.sample(2 * PROBE_ROWS).x
    half = map_tensors(lambda rows: rows[1::2].clone(), both)
    try:
        with Generators(device, torch_only=True).kept():
            with _Probe() as probe:
                alone = leaves(forward(half))
            factor = room // (size * (probe.bytes // PROBE_ROWS + row_bytes))
            if factor < 2 or probe.mixes_rows:
                return source
            in_company = leaves(forward(both))
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError):
        return source  # it insists on its batch size, or the real pass will explain what is wrong
    is_alike = len(alone) == len(in_company) and all(map(_is_every_second_row, alone, in_company))
    return source.merged(factor) if alone and is_alike else source


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() > 0 and value.numel() % PROBE_ROWS == 0


def _is_every_second_row(part: Any, whole: Any) -> bool:
    if not (isinstance(part, Tensor) and part.ndim and part.numel() and whole[1::2].shape == part.shape):
        return False
    return torch.allclose(part, whole[1::2], rtol=1e-5, atol=1e-5 * float(part.abs().max()))
