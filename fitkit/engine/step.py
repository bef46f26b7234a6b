"""One training step: clear the gradients, compute them, and update the weights."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from fitkit._utils.module_index import ModuleIndex
from fitkit._utils.types import StateDict, Stateful
from fitkit.config.train_setup import TrainSetup
from fitkit.data.batch import Batch, map_tensors
from fitkit.data.dist import DistContext
from fitkit.engine.accumulation import MicroBatch
from fitkit.engine.distributed import DataParallel
from fitkit.objectives.forward import Result
from fitkit.optim.clipping import clip_gradients
from fitkit.optim.optimizers import held_by
from fitkit.optim.weight_rules import cap_norms, l1_penalty


class Step(Stateful, Protocol):
    """What the loop needs of a step. `TrainStep` is the plain one, and anything quicker wraps it."""

    def zero_grad(self) -> None:
        """Clear the gradients."""

    def backward(self, micro: MicroBatch) -> Result:
        """Add the batch's gradients to `.grad`, and return its loss."""

    def update(self, result: Result, recompute: Callable[[], Result]) -> None:
        """Step the optimizers. One that needs the gradients at other weights, as LBFGS does, calls `recompute`."""

    def before_user_code(self) -> None:
        """The user's code is about to run, and may read or change anything."""


class TrainStep:
    """The standard PyTorch training step. `compute` gives the loss of a batch."""

    def __init__(self, setup: TrainSetup, dist: DistContext, compute: Callable[[Batch], Result]) -> None:
        self.setup, self.optimizers, self.scaler = setup, setup.optimizers, setup.optimizers.scaler
        self.index = ModuleIndex(setup.module)
        self.parallel = DataParallel(setup, dist, compute) if dist.size > 1 else None
        self.compute = self.parallel or compute
        self.gives_closure = self.optimizers.closures[0].is_taken and setup.allows_closure(dist)
        self._all = list(self.optimizers)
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
            self.differentiate(loss, penalty if micro.is_last and not self.parallel else None)  # once in each update
        if self.parallel and micro.is_last and penalty is not None and penalty.requires_grad:
            self.parallel.add_gradient_of(self.scaler.scale(penalty) if self.scaler else penalty)
        return {name: map_tensors(Tensor.detach, value) for name, value in result.items()}

    def update(self, result: Result, recompute: Callable[[], Result]) -> None:
        if (norm := self.clip(self._all)) is not None:
            result["grad_norm"] = norm
        if self.gives_closure:
            self.optimizers.step_with_closure(_penalized(result), lambda: _penalized(recompute()))
        else:
            self.optimizers.step(self._all)
        self.cap_norms()

    def differentiate(
        self, loss: Tensor, penalty: Tensor | None, retain_graph: bool = False, only: list[nn.Parameter] | None = None
    ) -> None:
        loss = loss if penalty is None else loss + penalty
        if not loss.requires_grad:
            raise ValueError(
                "The loss does not depend on any trainable parameter. Check that none of forward and the "
                "loss uses detach, argmax or no_grad on the way, and that some layer is unfrozen."
            )
        (self.scaler.scale(loss) if self.scaler else loss).backward(retain_graph=retain_graph, inputs=only)

    def penalty(self, only: list[nn.Parameter] | None = None) -> Tensor | None:
        factors = self._rule("l1", only)
        return l1_penalty(self.index, factors) if factors else None

    def clip(self, optimizers: list[Optimizer]) -> Tensor | None:
        """Clip the gradients of these optimizers' parameters by their total norm, and return that norm."""
        if not (most := self.setup.options.clip_grad_norm):
            return None
        for optimizer in optimizers:
            if self.scaler:
                self.scaler.unscale_(optimizer)
        norm = clip_gradients(self.parameters() if optimizers == self._all else held_by(*optimizers), most)
        return norm if not self.scaler or norm.isfinite() else None  # the scaler skips a step that overflowed

    def cap_norms(self, only: list[nn.Parameter] | None = None) -> None:
        if caps := self._rule("max_weight_norm", only):
            cap_norms(self.index, caps)

    def before_user_code(self) -> None:
        """The plain step caches nothing, so there is nothing to invalidate."""

    def state_dict(self) -> StateDict:
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        """The plain step has no state. That of the optimizers belongs to the model."""

    def _rule(self, name: str, only: list[nn.Parameter] | None) -> dict[str, float] | None:
        values = self.setup.settings.rules.get(name)
        if not values or only is None:
            return values
        return {key: values[key] for key in map(self.optimizers.names.__getitem__, only) if key in values}


def _penalized(result: Result) -> Tensor:
    return result["loss"] + result.get("penalty", 0)  # type: ignore[no-any-return]
