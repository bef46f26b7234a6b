"""`compile(scheduler=...)`, as a callback that `fit` adds."""

import math
from collections.abc import Mapping

from fitkit._utils.checks import one_of
from fitkit._utils.types import StateDict
from fitkit.engine.callback import Callback, Logs, Priority, read_only
from fitkit.optim.schedulers import Scheduler, SchedulerLike
from fitkit.optim.settings import Settings


class TorchScheduler(Callback):
    """Builds a scheduler for each optimizer for one fit, and steps it with each update or each epoch."""

    priority: float = Priority.MONITOR

    def __init__(self, spec: SchedulerLike, settings: Settings, accumulate: int) -> None:
        self.specs = dict(spec) if isinstance(spec, Mapping) else dict.fromkeys(settings.optimizers.by_glob, spec)
        for glob in self.specs:
            one_of("A key of scheduler", glob, settings.optimizers.by_glob)
        self.settings, self.accumulate = settings, accumulate
        self._schedulers: dict[str, Scheduler] = {}
        self._per_epoch: int | None = None
        self._stretch = 1.0  # a stream may give more batches than its length says

    def on_setup(self) -> None:
        fit = self.model.fit_state
        fit.override("lr", by="the scheduler")
        self._per_epoch = fit.batches_per_epoch and math.ceil(fit.batches_per_epoch / self.accumulate)
        length = self._per_epoch and fit.epochs * self._per_epoch
        for glob, spec in self.specs.items():
            if spec is None:
                continue
            scheduler = Scheduler(spec, self.model.optimizers[glob], self.settings, length, fit.add_finalizer)
            if scheduler.needs_loss and (fit.val_data is None or scheduler.torch_scheduler.mode != "min"):
                raise ValueError(
                    "torch's ReduceLROnPlateau is given val_loss, so it needs validation data and mode='min'. "
                    "To watch another value, use the callback fitkit.ReduceLROnPlateau(monitor=...)."
                )
            suffix = f" of {glob}" * (len(self.model.optimizers) > 1)
            for name, value in scheduler.identity().items():
                fit.require_on_resume(name + suffix, value)
            for name, value in scheduler.details().items():
                fit.require_on_resume(name + suffix, value, if_saved=True)
            self._schedulers[f"scheduler{suffix}"] = scheduler
        if any(scheduler.cycles_momentum for scheduler in self._schedulers.values()):
            fit.override("momentum", by="the scheduler")
        per_step = [scheduler for scheduler in self._schedulers.values() if scheduler.is_per_step]

        def step(_: int) -> None:
            for scheduler in per_step:
                scheduler.step(fit.step / self._stretch if self._stretch > 1 else None)

        # torch's own schedulers only change numbers that each update reads again, so the hook can be read-only.
        if per_step:
            vars(self)["on_optimizer_step"] = step if any(each.runs_user_code for each in per_step) else read_only(step)

    def on_train_begin(self, logs: Logs) -> None:
        """If a resumed script has changed the rate or the scheduler, step the new schedulers up to this point."""
        fit = self.model.fit_state
        for scheduler in self._schedulers.values() if "lr" in fit.changed_settings else ():
            updates = fit.completed_epochs * self._per_epoch if self._per_epoch else fit.step
            for _ in range(0 if scheduler.needs_loss else updates if scheduler.is_per_step else fit.completed_epochs):
                scheduler.step()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if epoch == 1 and self._per_epoch:
            self._stretch = max(self.model.fit_state.step / self._per_epoch, 1.0)
        for scheduler in self._schedulers.values():
            if scheduler.needs_loss:
                if "val_loss" in logs:
                    scheduler.torch_scheduler.step(logs["val_loss"])
            elif not scheduler.is_per_step:
                scheduler.torch_scheduler.step()

    def state_dict(self) -> StateDict:
        return {name: each.state_dict() for name, each in self._schedulers.items()} | {"stretch": self._stretch}

    def load_state_dict(self, state: StateDict) -> None:
        self._stretch = state.get("stretch", 1.0)
        for name, scheduler in () if "lr" in self.model.fit_state.changed_settings else self._schedulers.items():
            scheduler.load_state_dict(state[name])
