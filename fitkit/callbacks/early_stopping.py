"""Stopping when validation stops improving."""

from typing import Any

from fitkit._utils.checks import whole_number
from fitkit._utils.snapshot import Snapshot, restore_snapshot, take_snapshot
from fitkit.callbacks.monitor import Monitor
from fitkit.engine.callback import Logs


class EarlyStopping(Monitor):
    """Stop on the `patience`-th bad epoch, and end with the weights of the best one.

    Args:
        monitor: The logged name to watch.
        patience: How many bad validations end the fit. 0 acts as 1.
        min_delta: An epoch is good if it beats the last good value by more than this. It decides only
            when to stop, never which epoch is best.
        restore_best: Put back the best epoch's weights and buffers, however the fit ends.
        mode: `"min"`, `"max"`, or `"auto"` to take the direction from the metric.
        consecutive: `False` is the strike rule: an epoch that does not beat the best so far by more
            than `min_delta` is a strike, and strikes are never forgiven.
        start_from_epoch: Earlier epochs are not judged at all.

    Example:
        ```python
        model.fit((X, y), 0.2, epochs=100, callbacks=[fitkit.EarlyStopping(patience=5)])
        ```
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 5,
        min_delta: float = 0.0,
        restore_best: bool = True,
        mode: str = "auto",
        consecutive: bool = True,
        start_from_epoch: int = 1,
    ) -> None:
        super().__init__(monitor, mode, min_delta, consecutive)
        self.patience = whole_number("patience", patience, least=0)
        self.start_from_epoch = whole_number("start_from_epoch", start_from_epoch, least=0)
        self.restore_best = restore_best
        self._best_weights: Snapshot | None = None

    def attach(self) -> None:
        super().attach()
        self._best_weights = None
        self.run.notes.monitor = self.run.notes.monitor or self.monitor  # of several stoppers, the last names the best

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if epoch < self.start_from_epoch or not self.judge(epoch, logs):
            return
        if self.standing.best_epoch == epoch:
            if self.run.notes.monitor == self.monitor:
                self.run.history.best_epoch = epoch
            if self.restore_best:
                self._best_weights = take_snapshot(self.model.module)
        if self.standing.bad_epochs >= max(self.patience, 1):
            self.model.stop_training = True
            self.run.history.stop_reason = "early_stopping"

    def finish(self) -> None:
        bad = self.standing.bad_epochs
        if self.run.history.stop_reason == "early_stopping" and bad >= max(self.patience, 1):
            run_of = f"{bad} {'check' if bad == 1 else 'checks'}{' in a row' * (self.consecutive and bad > 1)}"
            margin = f" by {self.min_delta:g}" if self.min_delta else ""
            self.run.notes.why_stopped = f"{self.monitor} did not improve{margin} in {run_of}"
        if self._best_weights is not None:
            restore_snapshot(self.model.module, self._best_weights)
            self.run.history.best_epoch, self.run.notes.monitor = self.standing.best_epoch, self.monitor
            self.run.notes.weights_kept = f"the weights of epoch {self.standing.best_epoch}, the best"
            self._best_weights = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"best_weights": self._best_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._best_weights = state["best_weights"] if self.restore_best else None
