"""This process's place among the processes of a job, and its share of each batch."""

import atexit
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Number
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from fitkit._utils.rng import derive_seed
from fitkit.data.batch import Batch, count_rows, leaves, map_tensors

T = TypeVar("T")
Count = TypeVar("Count", bound=float | Tensor)


@dataclass(frozen=True)
class DistContext:
    """The processes that share a fit. With one process, which is the default, the methods do nothing.

    Attributes:
        rank: This process's number, from 0. Only rank 0 should print or write.
        size: The number of processes.
    """

    rank: int = 0
    size: int = 1
    device: str = "cpu"

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, src=0)
        return box[0]

    def on_first_rank(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone. Every rank gets its result, or its error."""
        try:
            outcome: tuple[Any, Exception | None] = (action() if self.rank == 0 else None), None
        except Exception as caught:
            outcome = None, caught
        result, error = self.broadcast(outcome)
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def sum(self, value: Count) -> Count | float:
        """The sum of one number from each rank."""
        if self.size == 1:
            return value
        total = torch.tensor(float(value), dtype=torch.float64, device=self.device)
        distributed.all_reduce(total)
        return total.item()

    def own_seed(self, seed: int | None, epochs_trained: int) -> int | None:
        """This rank's seed. Rank 0 keeps `seed`, and the others get their own so that their dropout masks differ."""
        if self.rank == 0:
            return seed
        return derive_seed(torch.initial_seed() + epochs_trained if seed is None else seed, 0, self.rank)

    def share(self, rows: int, batch_number: int) -> tuple[slice, bool]:
        """This rank's rows of a batch, and whether they count.

        BatchNorm needs two rows on each rank. If the batch is too small for that, all ranks run the whole batch,
        since each must take part in every step, but only one of them counts it.
        """
        if rows < 2 * self.size:
            return slice(0, rows), batch_number % self.size == self.rank
        return slice(rows * self.rank // self.size, rows * (self.rank + 1) // self.size), True

    def share_of(self, batch: Batch, batch_number: int) -> tuple[Batch, bool]:
        if self.size == 1:
            return batch, True
        total = count_rows(batch)
        if not all(isinstance(leaf, Tensor | Number) for leaf in leaves(batch)):  # such as a graph, which stays whole
            return batch, batch_number % self.size == self.rank
        rows, is_counted = self.share(total, batch_number)
        return map_tensors(lambda leaf: leaf[rows] if leaf.shape[:1] == (total,) else leaf, batch), is_counted

    def share_weights(self, *modules: nn.Module) -> None:
        """Give every process rank 0's parameters and buffers."""
        for module in modules if self.size > 1 else ():
            if any(map(nn.parameter.is_lazy, module.parameters())):
                raise ValueError("Lazy layers cannot be shared among processes. Call the module on one batch first.")
            for tensor in (*module.parameters(), *module.buffers()):
                distributed.broadcast(tensor.detach(), src=0)

    def average_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Replace each gradient by its mean over the processes, of which some may have none."""
        if self.size == 1:
            return
        layouts = torch.tensor([0 if p.grad is None else 1 + p.grad.is_sparse for p in parameters], device=self.device)
        distributed.all_reduce(layouts, distributed.ReduceOp.MAX)
        pending = []
        for parameter, layout in zip(parameters, layouts.tolist(), strict=True):
            if layout and parameter.grad is None:
                parameter.grad = (
                    torch.zeros_like(parameter).to_sparse(1) if layout == 2 else torch.zeros_like(parameter)
                )
            if parameter.grad is not None:
                pending.append(distributed.all_reduce(parameter.grad.div_(self.size), async_op=True))
        for work in pending:
            work.wait()

    def share_buffers(self, module: nn.Module) -> None:
        """Give every process rank 0's BatchNorm statistics, so that all validate and keep one model."""
        for buffer in module.buffers() if self.size > 1 else ():
            distributed.broadcast(buffer, src=0)


SINGLE_PROCESS = DistContext()


def join_job(device: torch.device) -> DistContext:
    """This process's place in the job, joining torchrun's process group if the script has not."""
    if not distributed.is_available():
        return SINGLE_PROCESS
    if not distributed.is_initialized():
        if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "LOCAL_RANK" not in os.environ:
            return SINGLE_PROCESS
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave_job)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # A group that the script began on GPUs may have no back end for the CPU.
    has_cpu = "cpu:" in distributed.get_backend_config()
    return DistContext(distributed.get_rank(), distributed.get_world_size(), "cpu" if has_cpu else str(device))


def _leave_job() -> None:
    if distributed.is_initialized():
        # torch 2.6 holds the GIL while it waits for gloo's threads, which may need it to free their last tensors.
        time.sleep(0.1)
        distributed.destroy_process_group()


def is_first_rank() -> bool:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"
