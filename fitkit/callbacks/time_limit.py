"""Stopping when the time is up."""

import time
from datetime import timedelta

from fitkit._utils.checks import number
from fitkit.engine.callback import Callback, Logs, Priority, read_only


class TimeLimit(Callback):
    """Stop after the step that is under way when the time is up, and validate.

    With a `Checkpoint`, the same script goes on from that step, and has the whole time again.

    Args:
        seconds: The time from the start of the fit, as a number or a `timedelta`.

    Example:
        ```python
        model.fit((X, y), 0.2, epochs=10_000, callbacks=[fitkit.TimeLimit(0.5)]).stop_reason  # "time_limit"
        ```
    """

    priority: float = Priority.MONITOR + 1  # a fit that has stopped early stays finished

    def __init__(self, seconds: float | timedelta) -> None:
        self.seconds = number("seconds", seconds.total_seconds() if isinstance(seconds, timedelta) else seconds)
        self._deadline = 0.0

    def on_setup(self) -> None:
        self._deadline = time.monotonic() + self.seconds

    @read_only
    def on_optimizer_step(self, step: int) -> None:
        fit = self.model.fit_state
        if fit.batch != fit.batches_per_epoch or not self._may_end(fit.epoch):  # or else it is about to validate anyway
            self._stop_if_late()

    @read_only
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if epoch < self.model.fit_state.epochs and self._may_end(epoch):
            self._stop_if_late()

    def _may_end(self, epoch: int) -> bool:
        fit = self.model.fit_state
        return epoch == fit.epochs or fit.val_data is None or fit.validates(epoch)

    def _stop_if_late(self) -> None:
        fit = self.model.fit_state
        if fit.dist.sum(time.monotonic() >= self._deadline) and fit.stop_reason is None:
            fit.stop("time_limit")
