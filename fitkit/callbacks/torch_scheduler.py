"""`compile(scheduler=...)`, as a callback that `fit` adds."""

import math
from collections import Counter
from typing import Any

from torch.optim import lr_scheduler

from fitkit._utils import private
from fitkit._utils.checks import one_of
from fitkit.engine.callback import Logs, RunCallback, Stage

_FREE = ("total_steps", "verbose")
_PER_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


class TorchScheduler(RunCallback):
    """Builds the scheduler for one fit, steps it, and leaves nothing of it in the optimizer."""

    stage = Stage.MONITOR

    def attach(self) -> None:
        self.run.steer("lr", "the scheduler")
        if self.run.setup.options.scheduler == "one_cycle" and self.run.feed.length is None:
            raise ValueError("scheduler='one_cycle' must know the length of an epoch. Pass steps_per_epoch.")
        settings, optimizer = self.run.setup.settings, self.model.optimizer
        self._own_keys = {key for group in optimizer.param_groups for key in group}
        self._own_step = vars(optimizer).get("step")
        self._own_reason = settings.fixed_groups_reason
        self.run.cleanup.callback(self._remove_traces)
        if "momentum" in self.model.settings:
            settings.borrow("momentum")  # building a cyclic scheduler already changes it

        built = self._build(optimizer)
        self.scheduler, interval = built if isinstance(built, tuple) else (built, None)
        if getattr(self.scheduler, "optimizer", None) is not optimizer:
            raise TypeError(f"scheduler must return a torch scheduler of the optimizer it is given, got {built!r}.")
        one_of("A scheduler's interval", interval, (None, "step", "epoch"))
        parts = [self.scheduler, *private.inner_schedulers(self.scheduler)]
        self.is_per_step = interval == "step" or (not interval and any(isinstance(s, _PER_STEP) for s in parts))
        self.needs_loss = isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
        if self.needs_loss and (self.run.data.val is None or self.scheduler.mode != "min"):
            raise ValueError(
                "torch's ReduceLROnPlateau is given val_loss, so it needs validation data and mode='min'. "
                "To watch another value, use the callback fitkit.ReduceLROnPlateau(monitor=...)."
            )
        if any(getattr(part, "cycle_momentum", False) for part in parts):
            self.run.steer("momentum", "the scheduler")
        # One cycle may be stretched to extend a run. Any other change makes it another schedule.
        state = self.scheduler.state_dict()
        numbers = {key: value for key, value in state.items() if isinstance(value, int | float | str | Counter)}
        self.run.storage.identity["scheduler"] = type(self.scheduler).__name__
        self.run.storage.identity |= {
            f"the scheduler's {key}": value for key, value in numbers.items() if key[0] != "_" and key not in _FREE
        }
        settings.fixed_groups_reason = "while a scheduler runs"
        private.mark_stepped(optimizer)

    def after_update(self) -> None:
        if self.is_per_step:
            self.scheduler.step()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self.needs_loss:
            if "val_loss" in logs:
                self.scheduler.step(logs["val_loss"])
        elif not self.is_per_step:
            self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state["scheduler"]
        is_cycle = isinstance(self.scheduler, lr_scheduler.OneCycleLR)
        if is_cycle and saved["total_steps"] != self.scheduler.total_steps:
            # An extended run carries on from the same step of a longer cycle.
            earlier = {"last_epoch": saved["last_epoch"] - 1}
            self.scheduler.load_state_dict({**saved, **private.cycle_length(self.scheduler), **earlier})
            self.scheduler.step()
        else:
            self.scheduler.load_state_dict(saved)

    def _build(self, optimizer: Any) -> Any:
        options, config = self.run.setup.options, self.run.config
        if options.scheduler != "one_cycle":
            return options.scheduler(optimizer)
        updates = config.epochs * math.ceil((self.run.feed.length or 0) / options.accumulate)
        peaks = [group["lr"] for group in optimizer.param_groups]
        return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=updates, cycle_momentum=False)

    def _remove_traces(self) -> None:
        optimizer = self.model.optimizer
        for group in optimizer.param_groups:
            for key in group.keys() - self._own_keys:
                del group[key]
        if self._own_step is None:
            vars(optimizer).pop("step", None)
        self.run.setup.settings.fixed_groups_reason = self._own_reason
