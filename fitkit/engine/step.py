"""One training step: clear the gradients, compute them, and update the weights."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Protocol

from torch import Tensor, nn

from fitkit._utils.module_index import ModuleIndex
from fitkit._utils.types import StateDict, Stateful
from fitkit.data.batch import Batch, map_tensors
from fitkit.data.dist import DistContext
from fitkit.engine.accumulation import MicroBatch
from fitkit.engine.distributed import DataParallel
from fitkit.engine.setup import TrainSetup
from fitkit.objectives.forward import Result
from fitkit.optim.weight_rules import cap_norms, l1_penalty


class Step(Stateful, Protocol):
    """What the loop needs of a step. `TrainStep` is the plain one, and anything quicker wraps it."""

    def zero_grad(self) -> None:
        """Clear the gradients."""

    def backward(self, micro: MicroBatch) -> Result:
        """Add the batch's gradients to `.grad`, and return its loss."""

    def update(self, result: Result, recompute: Callable[[], Result]) -> None:
        """Step the optimizers. One that searches along a line, as LBFGS does, calls `recompute` at each point."""

    def before_user_code(self) -> None:
        """The user's code is about to run, and may read or change anything."""


class TrainStep:
    """The textbook's step. `compute` gives the loss of a batch."""

    def __init__(self, setup: TrainSetup, dist: DistContext, compute: Callable[[Batch], Result]) -> None:
        self.setup, self.optimizers, self.scaler = setup, setup.optimizers, setup.optimizers.scaler
        self.index = ModuleIndex(setup.module)
        self.parallel = DataParallel(setup, compute) if dist.size > 1 else None
        self.compute = self.parallel or compute
        self._loss_parameters = setup.objective.loss_parameters()

    def parameters(self) -> list[nn.Parameter]:
        return [*self.index.parameters.values(), *self._loss_parameters.values()]

    def zero_grad(self) -> None:
        for parameter in self.parameters():  # also those that no optimizer holds, since clipping counts them
            parameter.grad = None
        self.optimizers.zero_grad()

    def backward(self, micro: MicroBatch) -> Result:
        with self.parallel.syncing(micro.is_last) if self.parallel else nullcontext():
            result = self.compute(micro.batch)
            loss = result["loss"]
            if micro.shares:
                first, *rest = (result[name] * share for name, share in micro.shares(result).items())
                loss = sum(rest, first)
            if (penalty := self.penalty()) is not None:
                result["penalty"] = penalty
                if micro.is_last:  # once in each update
                    loss = loss + penalty
            if not loss.requires_grad:
                raise ValueError(
                    "The loss does not depend on any trainable parameter. Check that none of forward and the "
                    "loss uses detach, argmax or no_grad on the way, and that some layer is unfrozen."
                )
            (self.scaler.scale(loss) if self.scaler else loss).backward()
        return {name: map_tensors(Tensor.detach, value) for name, value in result.items()}

    def penalty(self) -> Tensor | None:
        factors = self.setup.settings.rules.get("l1")
        return l1_penalty(self.index, factors) if factors else None

    def update(self, result: Result, recompute: Callable[[], Result]) -> None:
        if most := self.setup.options.clip_grad_norm:
            self.optimizers.unscale()
            norm = nn.utils.clip_grad_norm_(self.parameters(), most)
            if not self.scaler or norm.isfinite():  # the scaler skips a step that overflowed
                result["grad_norm"] = norm
        self.optimizers.step(_closure(result, recompute) if self.optimizers.needs_closure else None)
        if caps := self.setup.settings.rules.get("max_weight_norm"):
            cap_norms(self.index, caps)

    def before_user_code(self) -> None:
        """The plain step keeps nothing that the user's code could spoil."""

    def state_dict(self) -> StateDict:
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        """The plain step has no state. That of the optimizers belongs to the model."""


def _closure(first: Result, recompute: Callable[[], Result]) -> Callable[[], Tensor]:
    unused = [first]  # the gradients for the first call are already in place

    def closure() -> Tensor:
        result = unused.pop() if unused else recompute()
        loss: Tensor = result["loss"] + result.get("penalty", 0)
        return loss

    return closure
