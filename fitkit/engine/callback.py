"""The hooks of a fit, and the order in which callbacks get them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fitkit.engine.loop import FitLoop

Logs = dict[str, Any]


class Callback:
    """The base class of callbacks. Override only the hooks that you need; the others cost nothing.

    Epochs and batches count from 1. What a hook adds to `logs` is recorded in the History. Set
    `self.model.stop_training = True` to end the fit.

    Attributes:
        model: The `Model` being fitted.

    Example:
        ```python
        class LogGap(fitkit.Callback):
            def on_epoch_end(self, epoch, logs):
                logs["gap"] = logs["val_loss"] - logs["loss"]
        ```
    """

    model: Any = None

    def on_train_begin(self, logs: Logs) -> None:
        """Before the first epoch. Reset any state here, so that the instance can be used again."""

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        """Before an epoch's first batch."""

    def on_train_batch_begin(self, batch: int, logs: Logs) -> None:
        """Before a batch's forward pass."""

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        """After a batch's update, with its loss in `logs` and its gradients in `.grad`."""

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        """After an epoch's validation, with its losses and metrics in `logs`."""

    def on_train_end(self, logs: Logs) -> None:
        """However the fit ended, once its final weights are in place."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep for this callback to go on."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take that state back. On a resume, this follows `on_train_begin`."""


class Stage(IntEnum):
    """Callbacks run by stage, and only within a stage by their place in the list."""

    WEIGHTS = 0
    SETTINGS = 1
    USER = 2
    MONITOR = 3
    OUTPUT = 4  # from here on, the epoch is in the History
    CHECKPOINT = 5


class RunCallback(Callback):
    """A built-in callback, which sees the run itself and has some hooks of its own."""

    stage = Stage.USER
    run: "FitLoop"

    def attach(self) -> None:
        """Refuse what cannot work, while nothing has changed yet."""

    def check(self) -> None:
        """The same, once every callback is attached."""

    def started(self) -> None:
        """After `on_train_begin` and any resume."""

    def after_update(self) -> None:
        """After each optimizer step. Unlike a batch hook, this never waits for the device."""

    def before_validation(self) -> None:
        """After an epoch's last batch, whether or not validation follows."""

    def finish(self) -> None:
        """However the fit ended, before any `on_train_end`."""


class CallbackList:
    """The callbacks of one fit, and for each hook the methods that override it."""

    def __init__(self, callbacks: Any) -> None:
        unique = {id(callback): callback for callback in _flatten(callbacks)}
        self.callbacks = sorted(unique.values(), key=_stage)
        self.built_in = [callback for callback in self.callbacks if isinstance(callback, RunCallback)]
        self.epoch_begin = self.of("on_epoch_begin")
        self.batch_begin, self.batch_end = self.of("on_train_batch_begin"), self.of("on_train_batch_end")
        self.after_update, self.before_validation = self.of("after_update"), self.of("before_validation")
        self.loggers = self.of("on_epoch_end", Stage.WEIGHTS, Stage.USER)
        self.monitors = self.of("on_epoch_end", Stage.MONITOR, Stage.MONITOR)
        self.outputs = self.of("on_epoch_end", Stage.OUTPUT, Stage.CHECKPOINT)

    def of(self, hook: str, first: int = min(Stage), last: int = max(Stage)) -> list[Callable[..., None]]:
        owners = self.callbacks if hasattr(Callback, hook) else self.built_in
        methods = [getattr(callback, hook) for callback in owners if first <= _stage(callback) <= last]
        return [method for method in methods if getattr(method, "__func__", None) is not getattr(RunCallback, hook)]

    def by_name(self) -> dict[str, Callback]:
        """Names that find each callback's saved state, wherever it stands in the list."""
        seen: Counter[str] = Counter()
        named = {}
        for callback in self.callbacks:
            kind = type(callback).__name__
            if isinstance(monitor := getattr(callback, "monitor", None), str):
                kind += f"({monitor})"
            seen[kind] += 1
            named[f"{kind} #{seen[kind]}"] = callback
        return named


def _stage(callback: Callback) -> Stage:
    return callback.stage if isinstance(callback, RunCallback) else Stage.USER


def _flatten(callbacks: Any) -> Iterator[Callback]:
    if isinstance(callbacks, Callback):
        yield callbacks
    elif isinstance(callbacks, Iterable) and not isinstance(callbacks, str):
        for item in callbacks:
            yield from _flatten(item)
    elif callbacks is not None:
        raise TypeError(
            f"callbacks takes instances of fitkit.Callback, such as EarlyStopping(); got {callbacks!r}. "
            "Wrap a function as LambdaCallback(on_epoch_end=function)."
        )
