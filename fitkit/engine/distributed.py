"""Data-parallel training under torchrun."""

import atexit
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import distributed, nn

from fitkit.data.batch import Batch
from fitkit.data.dist import SINGLE_PROCESS, DistContext
from fitkit.engine.setup import TrainSetup
from fitkit.objectives.forward import Result


def join_job(device: torch.device) -> DistContext:
    """This process's place in the job, joining torchrun's process group if the script has not."""
    if not distributed.is_available():
        return SINGLE_PROCESS
    if not distributed.is_initialized():
        if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "LOCAL_RANK" not in os.environ:
            return SINGLE_PROCESS
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return DistContext(
        distributed.get_rank(),
        distributed.get_world_size(),
        str(device) if distributed.get_backend() == "nccl" else "cpu",
    )


def is_first_rank() -> bool:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"


def share_buffers(module: nn.Module, dist: DistContext) -> None:
    """Give every process rank 0's BatchNorm statistics, so that all validate and keep one model."""
    for buffer in module.buffers() if dist.size > 1 else ():
        distributed.broadcast(buffer, src=0)


class SharedGradients:
    """Computes the loss through DistributedDataParallel, which then averages the gradients."""

    def __init__(self, setup: TrainSetup, compute: Callable[[Batch], Result], parameters: list[nn.Parameter]):
        if any(nn.parameter.is_lazy(parameter) for parameter in parameters):
            raise ValueError("Lazy layers cannot be shared among processes. Call the module on one batch first.")
        self.whole = _Whole(setup, compute)
        self.parameters = parameters
        self._trainable: list[bool] = []
        self.refresh()

    def __call__(self, batch: Batch) -> Result:
        return dict(self._wrapped(batch))

    def refresh(self) -> None:
        trainable = [parameter.requires_grad for parameter in self.parameters]
        if trainable != self._trainable:  # DistributedDataParallel fixes this set when it is built
            self._trainable = trainable
            self._wrapped = nn.parallel.DistributedDataParallel(self.whole, find_unused_parameters=True)

    def syncing(self, closes: bool) -> AbstractContextManager[Any]:
        return nullcontext() if closes else self._wrapped.no_sync()


class _Whole(nn.Module):
    def __init__(self, setup: TrainSetup, compute: Callable[[Batch], Result]) -> None:
        super().__init__()
        self.module, self.loss, self.compute = setup.module, setup.loss.function, compute
        # Any module may leave parameters unused, and torch warns when it looks for them and finds none.
        self.never_used = nn.Parameter(torch.zeros(1, device=setup.device))

    def forward(self, batch: Batch) -> Result:
        return self.compute(batch)
