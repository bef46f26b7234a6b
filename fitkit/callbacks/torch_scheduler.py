"""`compile(scheduler=...)`, as a callback that `fit` adds."""

import math

from fitkit._utils.types import StateDict
from fitkit.engine.callback import Callback, Logs, Priority, read_only
from fitkit.optim.schedulers import Scheduler, SchedulerLike
from fitkit.optim.settings import Settings


class TorchScheduler(Callback):
    """Builds the scheduler for one fit, and steps it with each update or each epoch."""

    priority: float = Priority.MONITOR

    def __init__(self, spec: SchedulerLike, settings: Settings, accumulate: int) -> None:
        self.spec, self.settings, self.accumulate = spec, settings, accumulate

    def on_setup(self) -> None:
        fit = self.model.fit_state
        fit.override("lr", by="the scheduler")
        updates = fit.batches_per_epoch and fit.epochs * math.ceil(fit.batches_per_epoch / self.accumulate)
        self._scheduler = scheduler = Scheduler(self.spec, self.settings, updates, fit.add_finalizer)
        if scheduler.needs_loss and (fit.val_data is None or scheduler.torch_scheduler.mode != "min"):
            raise ValueError(
                "torch's ReduceLROnPlateau is given val_loss, so it needs validation data and mode='min'. "
                "To watch another value, use the callback fitkit.ReduceLROnPlateau(monitor=...)."
            )
        if scheduler.cycles_momentum:
            fit.override("momentum", by="the scheduler")
        for name, value in scheduler.identity().items():
            fit.require_on_resume(name, value)

        def step(_: int) -> None:
            scheduler.torch_scheduler.step()

        # torch's own schedulers change only numbers that every update reads anew, so there is nothing to look for.
        if scheduler.is_per_step:
            vars(self)["on_optimizer_step"] = step if scheduler.runs_user_code else read_only(step)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self._scheduler.needs_loss:
            if "val_loss" in logs:
                self._scheduler.torch_scheduler.step(logs["val_loss"])
        elif not self._scheduler.is_per_step:
            self._scheduler.torch_scheduler.step()

    def state_dict(self) -> StateDict:
        return self._scheduler.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self._scheduler.load_state_dict(state)
