"""Checking that a fit has made at least one update."""

from fitkit._utils.types import StateDict
from fitkit.optim.optimizers import Optimizers
from fitkit.optim.settings import Settings


class UpdateCheck:
    """Watches the steps until one has updated the weights. A fixed `lr=0` is deliberate, so it is not an error."""

    def __init__(self, optimizers: Optimizers, settings: Settings, epochs: int) -> None:
        self.optimizers, self.settings, self.epochs = optimizers, settings, epochs
        self.has_updated = False
        self._scale = optimizers.scaler.get_scale() if optimizers.scaler else 1.0
        self._has_overflowed = False

    def note_step(self) -> None:
        """Call this after a step, before a scheduler has changed the rate."""
        before, self._scale = self._scale, self.optimizers.scaler.get_scale() if self.optimizers.scaler else 1.0
        self._has_overflowed |= self._scale < before  # the scaler has skipped the step
        self.has_updated = self._scale >= before and (self._has_rate() or not self.settings.is_overridden("lr"))

    def check(self, has_own_step: bool) -> None:
        if self.has_updated:
            return
        scaler = self.optimizers.scaler
        if self._has_overflowed or (has_own_step and scaler and scaler.get_scale() < self._scale):
            raise FloatingPointError(
                "No update was made: under precision='fp16', the gradients of every step were not finite. The first "
                "few steps are skipped while the loss scale is adjusted. Train for longer, or try precision='bf16'."
            )
        if has_own_step and self._has_rate():
            raise ValueError(
                "No update was made: train_step never changed a parameter. Call self.minimize(loss) in it."
            )
        if self.settings.is_overridden("lr"):
            raise ValueError(
                "No update was made: the schedule kept the learning rate at 0 in every step. If a scheduler counts "
                "updates and not epochs, return (scheduler, 'step') from its function."
            )

    def state_dict(self) -> StateDict:
        return {"has_updated": self.has_updated, "epochs": self.epochs}

    def load_state_dict(self, state: StateDict) -> None:
        is_extended = self.epochs > (state["epochs"] or self.epochs)  # the added epochs must make an update too
        self.has_updated = state["has_updated"] and not is_extended
        self._scale = self.optimizers.scaler.get_scale() if self.optimizers.scaler else 1.0

    def _has_rate(self) -> bool:
        moving = (group for group in self.optimizers.groups if group.get("lr") != 0)
        return any(parameter.requires_grad for group in moving for parameter in group["params"])
