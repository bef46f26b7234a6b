"""A torch scheduler for the length of one fit."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from fitkit._utils import private
from fitkit._utils.checks import one_of
from fitkit._utils.types import StateDict
from fitkit.optim.settings import Settings

SchedulerLike: TypeAlias = (
    Literal["one_cycle"] | Callable[[Optimizer], LRScheduler | tuple[LRScheduler, Literal["step", "epoch"]]]
)
_MAY_DIFFER_ON_RESUME = ("total_steps", "verbose")
_PER_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
# These compute their rates without calling a function of the user's.
_SELF_CONTAINED = (
    *(lr_scheduler.OneCycleLR, lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ConstantLR),
    *(lr_scheduler.LinearLR, lr_scheduler.ExponentialLR, lr_scheduler.PolynomialLR, lr_scheduler.SequentialLR),
    *(lr_scheduler.CosineAnnealingLR, lr_scheduler.CosineAnnealingWarmRestarts, lr_scheduler.ChainedScheduler),
)


class Scheduler:
    """Builds what `compile(scheduler=...)` describes, and says how it must be stepped.

    Args:
        spec: As given to `compile`.
        settings: Those of the model. A scheduler needs its optimizer's parameter groups to stay as they are.
        updates: The length of the fit, if it is known.
        at_end: Takes the function that removes the scheduler's traces from the optimizer.
    """

    def __init__(
        self, spec: SchedulerLike, settings: Settings, updates: int | None, at_end: Callable[[Callable[[], None]], None]
    ) -> None:
        self._settings, self._optimizer = settings, settings.optimizers.first
        self._own_keys = {key for group in self._optimizer.param_groups for key in group}
        self._has_own_step = "step" in vars(self._optimizer)
        self._own_reason = settings.fixed_groups_reason
        at_end(self._remove_traces)
        if "momentum" in settings.current():
            settings.override("momentum")  # building a cyclic scheduler already changes it

        built = _one_cycle(self._optimizer, updates) if spec == "one_cycle" else spec(self._optimizer)
        self.torch_scheduler: Any
        self.torch_scheduler, interval = built if isinstance(built, tuple) else (built, None)
        if getattr(self.torch_scheduler, "optimizer", None) is not self._optimizer:
            raise TypeError(f"scheduler must return a torch scheduler of the optimizer it is given, got {built!r}.")
        one_of("A scheduler's interval", interval, (None, "step", "epoch"))
        parts = [self.torch_scheduler, *private.inner_schedulers(self.torch_scheduler)]
        self.is_per_step = interval == "step" or (not interval and any(isinstance(each, _PER_STEP) for each in parts))
        self.needs_loss = isinstance(self.torch_scheduler, lr_scheduler.ReduceLROnPlateau)
        self.cycles_momentum = any(getattr(part, "cycle_momentum", False) for part in parts)
        self.runs_user_code = _runs_user_code(self.torch_scheduler)
        settings.fixed_groups_reason = "while a scheduler runs"
        private.mark_stepped(self._optimizer)

    def identity(self) -> dict[str, object]:
        """What a resumed fit's scheduler must share. One cycle may be stretched, to extend a fit."""
        return {"scheduler": type(self.torch_scheduler).__name__} | {
            f"the scheduler's {key}": value
            for key, value in self.torch_scheduler.state_dict().items()
            if isinstance(value, int | float | str | Counter) and key[0] != "_" and key not in _MAY_DIFFER_ON_RESUME
        }

    def state_dict(self) -> StateDict:
        return {"scheduler": self.torch_scheduler.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        scheduler, saved = self.torch_scheduler, state["scheduler"]
        if isinstance(scheduler, lr_scheduler.OneCycleLR) and saved["total_steps"] != scheduler.total_steps:
            # An extended fit carries on from the same step of a longer cycle.
            earlier = {"last_epoch": saved["last_epoch"] - 1}
            scheduler.load_state_dict({**saved, **private.cycle_length(scheduler), **earlier})
            scheduler.step()
        else:
            scheduler.load_state_dict(saved)

    def _remove_traces(self) -> None:
        for group in self._optimizer.param_groups:
            for key in group.keys() - self._own_keys:
                del group[key]
        if not self._has_own_step:
            vars(self._optimizer).pop("step", None)
        self._settings.fixed_groups_reason = self._own_reason


def _one_cycle(optimizer: Optimizer, updates: int | None) -> LRScheduler:
    if updates is None:
        raise ValueError("scheduler='one_cycle' must know the length of an epoch. Pass steps_per_epoch.")
    peaks = [group["lr"] for group in optimizer.param_groups]
    return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=updates, cycle_momentum=False)


def _runs_user_code(scheduler: object) -> bool:
    return type(scheduler) not in _SELF_CONTAINED or any(map(_runs_user_code, private.inner_schedulers(scheduler)))
