"""Quicker kernels for a few of torch's operators on the CPU, for any module.

They are registered below autograd, so it still derives the backward pass, whose operators are swapped too.
Each gives the shape, the strides and, to rounding, the values of the plain operator.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fitkit._utils import private
from fitkit.accel import masks, products
from fitkit.accel.threads import TINY
from fitkit.data.batch import Batch, leaves

aten = torch.ops.aten
FEWEST_POOLED = 1 << 17
FEWEST_CHANNELS = 8
LARGEST_KEPT_BLOCK = 31 << 20
_OFF = nullcontext()
_thread = threading.local()


class Swap(NamedTuple):
    """A kernel, and the test of whether it suits some arguments. The test reads no values."""

    name: str
    suits: Callable[..., bool]
    kernel: Callable[..., Any]


def _suits_max_pool(x: Tensor, *options: object, **named: object) -> bool:
    is_large = x.ndim == 4 and x.shape[1] >= FEWEST_CHANNELS and min(x.shape[2:]) > 1 and x.numel() >= FEWEST_POOLED
    return is_large and x.dtype is torch.float32 and private.is_ordinary_on_cpu(x) and x.is_contiguous()


def _max_pool(x: Tensor, *options: object, **named: object) -> tuple[Tensor, ...]:
    """Only the channels-last kernel uses vector instructions."""
    pooled = aten.max_pool2d_with_indices(x.contiguous(memory_format=torch.channels_last), *options, **named)
    return tuple(each.clone(memory_format=torch.contiguous_format) for each in pooled)


TABLE: dict[Any, Swap] = {
    aten.mm.default: Swap("matrix products", products.suits_mm, products.mm),
    aten.addmm.default: Swap("matrix products", products.suits_addmm, products.addmm),
    aten.bernoulli_.float: Swap("dropout masks", masks.suits_bernoulli, masks.bernoulli_),
    aten.max_pool2d_with_indices.default: Swap("pooling", _suits_max_pool, _max_pool),
}


class Swaps:
    """Switches the swaps on around the calls of one module, in this thread alone.

    Attributes:
        reason: Why they are off, if they are so for every batch.
        used: The names of the swaps that have run.
    """

    def __init__(self, module: nn.Module, device: torch.device, is_compiled: bool = False) -> None:
        self.module, self.were_on = module, False
        self.used: set[str] = set()
        self.reason = None if device.type == "cpu" else "they run only on the CPU"
        if is_compiled or any(map(private.is_compiled, module.modules())):
            self.reason = "torch.compile chooses the kernels"
        self._parameter_bytes: int | None = None

    def around(self, batch: Batch) -> AbstractContextManager[object]:
        return private.with_own_kernels() if self.suit(batch) else _OFF

    def suit(self, batch: Batch) -> bool:
        """Whether to switch the swaps on for this batch. Tiny work gains nothing, and would pay for their dispatch."""
        x = batch[0]
        size = x.nbytes if type(x) is Tensor and x.layout is torch.strided else _bytes_of(x)
        if (self._parameter_bytes or self._weigh()) * size <= TINY or self.reason:
            return False
        if not _install():
            self.reason = "torch or another library has taken the dispatch key that they need"
            return False
        self.were_on, _thread.used = True, self.used
        return True

    def _weigh(self) -> int:
        parameters = list(self.module.parameters())
        if any(map(nn.parameter.is_lazy, parameters)):
            return 0
        self._parameter_bytes = sum(parameter.numel() * parameter.element_size() for parameter in parameters)
        return self._parameter_bytes


def kernel_for(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    swap = TABLE.get(operator)
    if swap is None or not swap.suits(*args, **kwargs):
        return None
    getattr(_thread, "used", set[str]()).add(swap.name)
    return swap.kernel


@cache
def _install() -> bool:
    # glibc keeps up to twice the largest block that it has seen freed, to a limit. Otherwise it gives a step's
    # memory back to the system, and each step must fault it in again. This block is never touched.
    torch.empty(LARGEST_KEPT_BLOCK, dtype=torch.uint8, device="cpu")
    return private.register_own_kernels({operator: partial(_run, operator) for operator in TABLE})


def _run(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with private.without_own_kernels():
        # A mode that watches the operators, such as the recorder, is shown the plain one.
        kernel = None if private.has_dispatch_mode() else kernel_for(operator, args, kwargs)
        return (kernel or private.entry_point(operator))(*args, **kwargs)


def _bytes_of(x: Any) -> int:
    return sum(leaf.numel() * leaf.element_size() if isinstance(leaf, Tensor) else TINY for leaf in leaves(x))
