"""Averaging the gradients over the processes of a job."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from fitkit._utils.module_index import ModuleIndex
from fitkit.config.train_setup import TrainSetup
from fitkit.data.batch import Batch
from fitkit.data.dist import DistContext
from fitkit.objectives.forward import Result


class DataParallel:
    """Computes the loss through DistributedDataParallel, which then averages the gradients."""

    def __init__(self, setup: TrainSetup, dist: DistContext, compute: Callable[[Batch], Result]) -> None:
        dist.share_weights(setup.module)
        self._whole = _ModuleAndLoss(setup, compute)
        self._index = ModuleIndex(self._whole)
        self._wrap()

    def __call__(self, batch: Batch) -> Result:
        return dict(self._wrapped(batch))

    def syncing(self, is_last: bool) -> AbstractContextManager[None]:
        """The context of one forward and backward pass. Only the last of an update averages the gradients."""
        if list(map(id, self._trainable())) != list(map(id, self._wrapped_for)):
            self._wrap()  # DistributedDataParallel fixes the trainable parameters when it is built
        return nullcontext() if is_last else self._wrapped.no_sync()

    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._index.parameters.values() if parameter.requires_grad]

    def _wrap(self) -> None:
        self._wrapped_for = self._trainable()
        self._wrapped = nn.parallel.DistributedDataParallel(self._whole, find_unused_parameters=True)


class _ModuleAndLoss(nn.Module):
    """All that has parameters, as the one module that DistributedDataParallel needs."""

    def __init__(self, setup: TrainSetup, compute: Callable[[Batch], Result]) -> None:
        super().__init__()
        self.module, self.loss, self.compute = setup.module, setup.objective.loss_module, compute
        # Any module may leave parameters unused, and torch warns when it looks for them and finds none.
        self.never_used = nn.Parameter(torch.zeros(1, device=setup.device))

    def forward(self, batch: Batch) -> Result:
        return self.compute(batch)
