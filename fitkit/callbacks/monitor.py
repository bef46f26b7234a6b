"""The one rule for "is this epoch better", shared by every callback that watches a value."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from fitkit._utils.checks import number, one_of
from fitkit._utils.names import abridged
from fitkit.engine.callback import Logs, RunCallback, Stage
from fitkit.history import plain
from fitkit.objectives.metrics import direction_of


@dataclass
class Standing:
    """Scores are values with their sign set so that lower is better."""

    best_score: float = math.inf
    best_epoch: int | None = None
    last_good_score: float = math.inf
    bad_epochs: int = 0
    has_been_logged: bool = False


class Monitor(RunCallback):
    """A callback that judges each epoch by one logged value."""

    stage = Stage.MONITOR

    def __init__(self, monitor: str, mode: str, min_delta: float = 0.0, consecutive: bool = True) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f"monitor must be a logged name such as 'val_loss', got {monitor!r}.")
        one_of("mode", mode, ("auto", "min", "max"))
        self.monitor, self.mode, self.consecutive = monitor, mode, consecutive
        self.min_delta = number("min_delta", min_delta)
        self.standing = Standing()

    def attach(self) -> None:
        self.standing = Standing()
        metrics = self.run.setup.objective.metrics
        name = self.monitor.removeprefix("val_")
        if name == "loss" or name in metrics:
            if name != self.monitor and self.run.data.val is None:
                raise ValueError(
                    f"{type(self).__name__} watches {self.monitor!r}, but there is no validation data. "
                    f"Pass val=0.2 or val=(X_val, y_val) to fit, or use monitor={name!r}."
                )
            self._sign(metrics)

    def judge(self, epoch: int, logs: Logs) -> bool:
        """Update the standing, and say whether the value was measured in this epoch."""
        standing, value = self.standing, plain(self.monitor, logs.get(self.monitor))
        if value is None:
            is_logged = standing.has_been_logged or self.monitor in logs or self.monitor in self.run.history
            if not is_logged and self.run.config.validates(epoch) and self.monitor not in self.run.notes.announced:
                raise ValueError(
                    f"{type(self).__name__} watches {self.monitor!r}, which was never logged. "
                    f"The names are {abridged(logs)}."
                )
            return False
        standing.has_been_logged = True
        score = value * self._sign(self.run.setup.objective.metrics)
        to_beat = standing.last_good_score if self.consecutive else standing.best_score
        if score < to_beat - self.min_delta:
            standing.last_good_score = score
            standing.bad_epochs = 0 if self.consecutive else standing.bad_epochs
        else:
            standing.bad_epochs += 1
        if score < standing.best_score:
            standing.best_score, standing.best_epoch = score, epoch
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"standing": asdict(self.standing)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.standing = Standing(**state["standing"])

    def _sign(self, metrics: Mapping[str, Any]) -> int:
        mode = direction_of(self.monitor, metrics) if self.mode == "auto" else self.mode
        if mode is None:
            raise ValueError(
                f"It is not known whether a higher {self.monitor!r} is better. "
                f"Pass mode='min' or mode='max' to {type(self).__name__}."
            )
        return 1 if mode == "min" else -1
