"""The one rule for "is this epoch better", shared by every callback that watches a value."""

import math
import re
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias

from fitkit._utils.checks import flag, number, one_of
from fitkit._utils.names import abridged
from fitkit._utils.types import StateDict
from fitkit.engine.callback import Callback, Logs, Priority
from fitkit.history import plain
from fitkit.objectives.metrics import direction_of

Mode: TypeAlias = Literal["auto", "min", "max"]


@dataclass
class Standing:
    """How the watched value has gone so far. Scores are values with their sign set so that lower is better."""

    best_score: float = math.inf
    best_epoch: int | None = None
    last_good_score: float = math.inf
    bad_epochs: int = 0
    has_been_logged: bool = False


class Monitor(Callback):
    """A callback that judges each epoch by one logged value."""

    priority: float = Priority.MONITOR

    def __init__(self, monitor: str, mode: Mode, min_delta: float = 0.0, consecutive: bool = True) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f"monitor must be a logged name such as 'val_loss', got {monitor!r}.")
        one_of("mode", mode, ("auto", "min", "max"))
        self.monitor, self.mode, self.consecutive = monitor, mode, flag("consecutive", consecutive)
        self.min_delta = number("min_delta", min_delta)
        self.standing = Standing()

    def on_setup(self) -> None:
        self.standing = Standing()
        fit = self.model.fit_state
        name = self.monitor.removeprefix("val_")
        if name == "loss" or name in fit.metrics:
            if name != self.monitor and fit.val_data is None:
                raise ValueError(
                    f"{type(self).__name__} watches {self.monitor!r}, but there is no validation data. "
                    f"Pass val=0.2 or val=(X_val, y_val) to fit, or use monitor={name!r}."
                )
            self._sign()

    def judge(self, epoch: int, logs: Logs) -> bool:
        """Update the standing, and say whether the value was measured in this epoch."""
        standing, value = self.standing, plain(self.monitor, logs.get(self.monitor))
        if value is None:
            fit = self.model.fit_state
            is_logged = standing.has_been_logged or self.monitor in logs or self.monitor in fit.history
            if not is_logged and fit.validates(epoch) and self.monitor not in fit.expected_logs:
                raise ValueError(
                    f"{type(self).__name__} watches {self.monitor!r}, which was never logged. "
                    f"The names are {abridged(logs)}."
                )
            return False
        if isinstance(value, str):
            raise TypeError(f"{type(self).__name__} needs {self.monitor!r} to be a number, got {value!r}.")
        standing.has_been_logged = True
        score = value * self._sign()
        to_beat = standing.last_good_score if self.consecutive else standing.best_score
        if score < to_beat - self.min_delta:
            standing.last_good_score = score
            standing.bad_epochs = 0 if self.consecutive else standing.bad_epochs
        else:
            standing.bad_epochs += 1
        if score < standing.best_score:
            standing.best_score, standing.best_epoch = score, epoch
        return True

    def state_dict(self) -> StateDict:
        return {"standing": asdict(self.standing), "sign": self._sign() if self.standing.has_been_logged else None}

    def load_state_dict(self, state: StateDict) -> None:
        if self._can_load(state):
            self.standing = Standing(**state["standing"])

    def _can_load(self, state: StateDict) -> bool:
        """Whether a saved state still applies. It does not if `mode` has been reversed since."""
        return self._is_comparable() and (not state.get("sign") or state["sign"] == self._sign())

    def _is_comparable(self) -> bool:
        """Whether the values from before a resume still measure the same thing."""
        return not any(
            re.search("validation|loss|ignore_index|shift", name) for name in self.model.fit_state.differences
        )

    def _sign(self) -> int:
        mode = direction_of(self.monitor, self.model.fit_state.metrics) if self.mode == "auto" else self.mode
        if mode is None:
            raise ValueError(
                f"It is not known whether a higher {self.monitor!r} is better. "
                f"Pass mode='min' or mode='max' to {type(self).__name__}."
            )
        return 1 if mode == "min" else -1
