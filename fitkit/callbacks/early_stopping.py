"""Stopping when validation stops improving."""

from fitkit._utils.checks import whole_number
from fitkit._utils.snapshot import Snapshot, restore_snapshot, take_snapshot
from fitkit._utils.types import StateDict
from fitkit.callbacks.monitor import Mode, Monitor
from fitkit.engine.callback import Logs, read_only
from fitkit.outcome import Plateau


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
        mode: Mode = "auto",
        consecutive: bool = True,
        start_from_epoch: int = 1,
    ) -> None:
        super().__init__(monitor, mode, min_delta, consecutive)
        self.patience = whole_number("patience", patience, least=0)
        self.start_from_epoch = whole_number("start_from_epoch", start_from_epoch, least=0)
        self.restore_best = restore_best
        self._best_weights: Snapshot | None = None

    def on_setup(self) -> None:
        super().on_setup()
        self._best_weights = None
        fit = self.model.fit_state
        fit.outcome.monitor = self.monitor  # of several stoppers, the last names the best epoch
        fit.add_finalizer(self._conclude)

    @read_only
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if epoch < self.start_from_epoch or not self.judge(epoch, logs):
            return
        fit = self.model.fit_state
        if self.standing.best_epoch == epoch:
            if fit.outcome.monitor == self.monitor:
                fit.history.best_epoch = epoch
            if self.restore_best:
                self._best_weights = take_snapshot(self.model.module)
        if self._is_out_of_patience():
            fit.stop("early_stopping")

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"best_weights": self._best_weights}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self._best_weights = state["best_weights"] if self.restore_best else None

    def _is_out_of_patience(self) -> bool:
        return self.standing.bad_epochs >= max(self.patience, 1)

    def _conclude(self) -> None:
        fit = self.model.fit_state
        if fit.stop_reason == "early_stopping" and self._is_out_of_patience():
            fit.outcome.plateau = Plateau(self.monitor, self.standing.bad_epochs, self.min_delta, self.consecutive)
        if self._best_weights is not None:
            restore_snapshot(self.model.module, self._best_weights)
            fit.history.best_epoch, self._best_weights = self.standing.best_epoch, None
            fit.outcome.weights, fit.outcome.monitor = "best", self.monitor
