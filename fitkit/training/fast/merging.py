"""Evaluating many small batches as one, where each row's output is shown not to depend on the others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fitkit import private
from fitkit.data.arrays import ArraySource
from fitkit.data.batch import leaves, map_tensors
from fitkit.data.sources import Source
from fitkit.training.randomness import Generators

# All that a merged batch may allocate: about a CPU's cache, or enough to occupy a GPU.
CPU_BYTES = 4 << 20
DEVICE_BYTES = 128 << 20


class _Scales(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if not operator.is_view:
            self.bytes += sum(leaf.nbytes for leaf in leaves(result) if isinstance(leaf, Tensor))
        return result


def merged_if_safe(source: Source, forward: Callable[[Any], Any]) -> Source:
    """`forward` must be pure, since it is tried out: on a batch, and on that batch among twice the rows."""
    if not isinstance(source, ArraySource) or len(source.sizes) < 2 or source.ranks.size > 1:
        return source
    device, size = source.table.device, source.sizes[0]
    room = CPU_BYTES if device.type == "cpu" else DEVICE_BYTES
    if 2 * size * source.table.row_bytes > room:
        return source
    both = source.sample(2 * size).x
    try:
        with Generators(device, torch_only=True).kept():
            with _Scales() as scales:
                alone = leaves(forward(map_tensors(lambda rows: rows[1::2].clone(), both)))
            factor = room // (scales.bytes + size * source.table.row_bytes)
            if factor < 2:
                return source
            in_company = leaves(forward(both))
    except (RuntimeError, IndexError, ValueError, AssertionError, NotImplementedError):
        return source  # it insists on its batch size, or the real pass will explain what is wrong
    is_alike = len(alone) == len(in_company) and all(map(_is_every_second_row, alone, in_company))
    return source.merged(factor) if alone and is_alike else source


def _is_every_second_row(part: Any, whole: Any) -> bool:
    if not (isinstance(part, Tensor) and part.ndim and part.numel() and whole[1::2].shape == part.shape):
        return False
    return torch.allclose(part, whole[1::2], rtol=1e-5, atol=1e-5 * float(part.abs().max()))
