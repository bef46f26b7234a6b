"""Averaging the gradients over the processes of a job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fitkit._utils.module_index import ModuleIndex
from fitkit.config.train_setup import TrainSetup
from fitkit.data.batch import Batch
from fitkit.data.dist import DistContext
from fitkit.objectives.forward import Result


class DataParallel:
    """Computes the loss through DistributedDataParallel, which averages the gradients during the backward pass.

    DistributedDataParallel does not support reentrant activation checkpointing. The first update therefore averages
    after the backward pass instead. If its graph has such a checkpoint, all later updates do the same.
    """

    def __init__(self, setup: TrainSetup, dist: DistContext, compute: Callable[[Batch], Result]) -> None:
        dist.share_weights(setup.module, setup.objective.loss_module)
        self.dist, self._whole = dist, _ModuleAndLoss(setup, compute)
        self._index = ModuleIndex(self._whole)
        self._wrapped: Any = None
        self._wrapped_for: list[nn.Parameter] = []
        self._may_wrap = self._is_reentrant = False

    def __call__(self, batch: Batch) -> Result:
        if self._wrapped:
            return dict(self._wrapped(batch))
        result: Result = self._whole(batch)
        self._is_reentrant = self._is_reentrant or _has_reentrant_checkpoint(result["loss"].grad_fn)
        return result

    @contextmanager
    def syncing(self, is_last: bool) -> Iterator[None]:
        """The context of one forward and backward pass. Only the last of an update averages the gradients."""
        trainable = self._trainable()
        if self._may_wrap and list(map(id, trainable)) != list(map(id, self._wrapped_for)):
            self._wrapped_for = trainable  # DistributedDataParallel must be rebuilt when these change
            self._wrapped = nn.parallel.DistributedDataParallel(self._whole, find_unused_parameters=True)
        with nullcontext() if is_last or not self._wrapped else self._wrapped.no_sync():
            yield
        if is_last and not self._wrapped:
            self.dist.average_gradients(trainable)
            self.dist.share_buffers(self._whole)
            self._may_wrap = not self.dist.sum(self._is_reentrant)

    def add_gradient_of(self, penalty: Tensor) -> None:
        """Add a penalty's gradient after the averaging, which expects no gradient on unused weights."""
        trainable = self._trainable()
        gradients = torch.autograd.grad(penalty, trainable, allow_unused=True)
        for parameter, gradient in zip(trainable, gradients, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad

    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._index.parameters.values() if parameter.requires_grad]


class _ModuleAndLoss(nn.Module):
    """Wraps the module and the loss, which may have parameters too, in one module for DistributedDataParallel."""

    def __init__(self, setup: TrainSetup, compute: Callable[[Batch], Result]) -> None:
        super().__init__()
        self.module, self.loss, self.compute = setup.module, setup.objective.loss_module, compute
        # This silences torch's warning that `find_unused_parameters` found none.
        self.never_used = nn.Parameter(torch.zeros(1, device=setup.device))

    def forward(self, batch: Batch) -> Result:
        return self.compute(batch)


def _has_reentrant_checkpoint(root: Any) -> bool:
    waiting, seen = [root], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return False
