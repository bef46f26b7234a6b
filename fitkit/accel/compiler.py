"""`compile(torch_compile=True)`: the forward and backward pass through `torch.compile`."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fitkit.config.train_setup import TrainSetup
from fitkit.data.batch import Batch
from fitkit.objectives.forward import Result

MOST_VARIANTS = 3
# For each module, its compiled function and its dropout layers' stand-in `forward`, kept from fit to fit.
_BY_MODULE: WeakKeyDictionary[nn.Module, tuple[Callable[..., Result], dict[nn.Module, Any]]] = WeakKeyDictionary()


class CompiledLoss:
    """The loss of a batch through `torch.compile`, without compiling again for each scheduled value.

    torch.compile treats Python numbers as constants. The rate of an nn.Dropout therefore goes in as a tensor. Other
    rates and label smoothing cannot, so after a few of their values the step runs uncompiled.
    """

    def __init__(self, setup: TrainSetup) -> None:
        self.setup = setup
        self._has_checked_data = False
        if setup.module not in _BY_MODULE:
            # A copy for each module, since torch.compile allows one piece of code only eight versions.
            plain = TrainSetup.compute
            own = FunctionType(plain.__code__.replace(), plain.__globals__, argdefs=plain.__defaults__)
            _BY_MODULE[setup.module] = torch.compile(own), {}
        self._function, known = _BY_MODULE[setup.module]
        places = list(setup.settings.dropouts.values())
        self._stand_ins = {
            layer: known.setdefault(layer, partial(_dropout, torch.zeros((), device=setup.device)))
            for layer, _ in places
            if type(layer) is nn.Dropout and not layer.inplace and "forward" not in vars(layer)
        }
        self._baked = [(layer, key) for layer, key in places if layer not in self._stand_ins]
        self._variants: set[tuple[float, ...]] = set()

    def __call__(self, batch: Batch) -> Result:
        forwards = {layer: f for layer, f in self._stand_ins.items() if layer.training and 0 < layer.p < 1}
        for layer, forward in forwards.items():
            forward.args[0].fill_(layer.p)
        smoothing = (loss.smoothing for loss in self.setup.objective.heads.losses.values())
        variant = (*smoothing, *(getattr(layer, key) for layer, key in self._baked))
        if len(self._variants) < MOST_VARIANTS:
            self._variants.add(variant)
        if not self._has_checked_data or variant not in self._variants:
            self._has_checked_data = True  # the first batch runs plainly, so that bad data gets fitkit's messages
            return self.setup.compute(batch)
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        try:
            return self._function(self.setup, batch)
        finally:
            for layer in forwards:
                del vars(layer)["forward"]


def _dropout(rate: Tensor, x: Tensor) -> Tensor:
    return (x * (torch.rand_like(x, dtype=torch.float32) >= rate) / (1 - rate)).to(x.dtype)
