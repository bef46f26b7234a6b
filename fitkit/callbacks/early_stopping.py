"""Stopping when validation stops improving."""

import math

from torch import Tensor

from fitkit._utils.checks import flag, whole_number
from fitkit._utils.keras_names import refusing_keywords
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

    @refusing_keywords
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
        self.restore_best = flag("restore_best", restore_best)
        self._best_weights: Snapshot | None = None
        self._kept: tuple[float, int] | None = None  # their score and epoch, which may be worse than the best

    def on_setup(self) -> None:
        super().on_setup()
        self._best_weights = self._kept = None
        fit = self.model.fit_state
        fit.outcome.monitor = self.monitor  # of several stoppers, the last names the best epoch
        fit.add_finalizer(self._conclude)

    def on_train_begin(self, logs: Logs) -> None:
        """A stopper that is added on a resume judges the earlier epochs too. Only the last one's weights are left."""
        fit = self.model.fit_state
        if not (fit.is_resumed and self.monitor in fit.history):
            return
        if not self._is_comparable():
            fit.history.best_epoch = None
            return
        for epoch, value in fit.history.points(self.monitor):
            if epoch >= self.start_from_epoch and self.judge(epoch, {self.monitor: value}):
                is_at_hand = epoch == fit.completed_epochs and not fit.batch and math.isfinite(value)
                if is_at_hand and self.restore_best:
                    weights = {name: t for name, t in fit.resumed_weights().items() if isinstance(t, Tensor)}
                    self._best_weights, self._kept = weights, (value * self._sign(), epoch)

    @read_only
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if epoch < self.start_from_epoch or not self.judge(epoch, logs):
            return
        fit, score = self.model.fit_state, float(logs[self.monitor]) * self._sign()
        if fit.outcome.monitor == self.monitor:
            fit.history.best_epoch = self.standing.best_epoch
        if self.restore_best and score < (self._kept or (math.inf,))[0]:
            self._best_weights, self._kept = take_snapshot(self.model.module, self._best_weights), (score, epoch)
        if self._is_out_of_patience():
            fit.stop("early_stopping")

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"best_weights": self._best_weights, "kept": self._kept}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        if self.restore_best and state["best_weights"] and self._can_load(state):
            self._best_weights = state["best_weights"]
            self._kept = state.get("kept") or (self.standing.best_score, self.standing.best_epoch or 0)
        if self._is_out_of_patience() and not self.model.fit_state.differences and not self.model.fit_state.batch:
            self.model.fit_state.stop("early_stopping")

    def _is_out_of_patience(self) -> bool:
        return self.standing.bad_epochs >= max(self.patience, 1)

    def _conclude(self) -> None:
        fit = self.model.fit_state
        if fit.stop_reason == "early_stopping" and self._is_out_of_patience():
            fit.outcome.plateau = Plateau(self.monitor, self.standing.bad_epochs, self.min_delta, self.consecutive)
        if fit.outcome.monitor == self.monitor and self.standing.best_epoch:
            fit.history.best_epoch = self.standing.best_epoch
        if self._best_weights is not None and self._kept:
            restore_snapshot(self.model.module, self._best_weights)
            fit.history.best_epoch, self._best_weights = self.standing.best_epoch, None
            is_best = self._kept[1] == self.standing.best_epoch
            fit.outcome.weights, fit.outcome.monitor = "best" if is_best else "best_left", self.monitor
            fit.outcome.kept_epoch = self._kept[1]
