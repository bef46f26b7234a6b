"""The step of a subclass that overrides `train_step`, and the updates that it asks for."""

from collections.abc import Callable

import torch
from torch import Tensor

from fitkit._utils import private
from fitkit.config.train_setup import TrainSetup
from fitkit.data.batch import Batch, count_rows, map_tensors
from fitkit.data.dist import SINGLE_PROCESS, DistContext
from fitkit.engine.accumulation import MicroBatch
from fitkit.engine.step import TrainStep
from fitkit.objectives.forward import LossResult, Result
from fitkit.objectives.shares import Shares
from fitkit.optim.optimizers import held_by


class OwnStep(TrainStep):
    """Runs the user's `train_step`, whose calls of `minimize` make the updates."""

    def __init__(self, setup: TrainSetup, dist: DistContext, train_step: Callable[[Batch], LossResult]) -> None:
        super().__init__(setup, SINGLE_PROCESS, setup.compute)
        self.dist, self.train_step = dist, train_step
        self._micro: MicroBatch | None = None
        self._logged: Result = {}
        self._has_minimized = False
        dist.share_weights(setup.module, setup.objective.loss_module)

    def zero_grad(self) -> None:
        """`minimize` clears the gradients that it is about to compute."""

    def update(self, result: Result, recompute: Callable[[], Result]) -> None:
        """`minimize` has made the updates."""

    def backward(self, micro: MicroBatch) -> Result:
        self._micro, self._logged = micro, {}
        versions = self._versions()
        try:
            # A cached cast of a weight would outlive the update in the middle of the step.
            with self.setup.options.autocast(self.setup.device, cache=False):
                result = self.setup.objective.result_of(self.train_step, micro.batch)
        finally:
            self._micro = None
        if not self._has_minimized and self._versions() != versions and (options := self._options_for_minimize()):
            raise ValueError(f"train_step stepped an optimizer itself, which skips {options}. Use self.minimize(loss).")
        if self.setup.objective.has_several_means(micro.batch):
            result.setdefault("count", count_rows(micro.batch))
        return {name: map_tensors(Tensor.detach, value) for name, value in (self._logged | result).items()}

    def minimize(self, loss: LossResult, glob: str | None, retain_graph: bool) -> None:
        if self._micro is None:
            raise ValueError("minimize can be called only inside train_step, during a fit.")
        self._has_minimized, chosen = True, self.optimizers.chosen(glob)
        parameters = [p for p in held_by(*chosen) if p.requires_grad]
        if not parameters:
            return  # that part is frozen for now
        is_part = len(chosen) < len(self.optimizers.by_glob)
        total = self._whole_loss(loss, self._micro)
        with torch.autocast(self.setup.device.type, enabled=False), torch.enable_grad():
            if (penalty := self.penalty(parameters)) is not None:
                self._logged["penalty"] = penalty.detach() + self._logged.get("penalty", 0)
            for parameter in parameters if is_part else self.parameters():
                parameter.grad = None
            self.differentiate(total, penalty, retain_graph, parameters if is_part else None)
            if all(parameter.grad is None for parameter in parameters):
                raise ValueError(f"The loss given to minimize does not depend on any parameter of {glob or '*'!r}.")
            self.dist.average_gradients(parameters)
            if (norm := self.clip(chosen)) is not None:
                self._logged[f"grad_norm/{glob}" if is_part else "grad_norm"] = norm
            self.optimizers.step(chosen)
            self.cap_norms(parameters)

    def _versions(self) -> list[int]:
        return [] if self._has_minimized else list(map(private.version, self.parameters()))

    def _options_for_minimize(self) -> str:
        options = {"clip_grad_norm": self.setup.options.clip_grad_norm, "fp16's scaling": self.scaler}
        options |= {"averaging over processes": self.dist.size > 1}
        return " and ".join(name for name, value in {**options, **self.setup.settings.rules}.items() if value)

    def _whole_loss(self, loss: LossResult, micro: MicroBatch) -> Tensor:
        """Return the loss, weighted by this process's share of the whole batch."""
        objective, batch = self.setup.objective, micro.batch
        result = objective.checked(loss, batch)
        if self.dist.size == 1:
            return result["loss"]  # type: ignore[no-any-return]
        if objective.has_several_means(batch):
            result.setdefault("count", count_rows(batch))
        shares = Shares(objective, [batch if micro.is_counted else None], self.dist, may_change=False)
        return result["loss"] * shares.of(0, batch, result)["loss"]  # type: ignore[no-any-return]
