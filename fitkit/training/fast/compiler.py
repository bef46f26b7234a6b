"""`compile(torch_compile=True)`."""

import torch

from fitkit.data.batch import Batch
from fitkit.training.compiled import Compiled
from fitkit.training.forward import Result


class CompiledLoss:
    def __init__(self, compiled: Compiled) -> None:
        self.compiled = compiled
        self._function = torch.compile(compiled.compute)
        self._is_checked = False

    def __call__(self, batch: Batch) -> Result:
        if not self._is_checked:
            self._is_checked = True
            return self.compiled.compute(batch)
        return self._function(batch)
