"""The base class of callbacks, and their priorities."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from fitkit._utils.types import StateDict

if TYPE_CHECKING:
    from fitkit.model import Model

Logs: TypeAlias = dict[str, Any]
"""The `logs` of a hook: numbers, or text, by name."""
Function = TypeVar("Function", bound=Callable[..., object])


class Priority(IntEnum):
    """Where a callback runs among the others. Lower numbers run first, and any number in between will do.

    Attributes:
        WEIGHTS: Sets the weights that later callbacks see.
        SETTINGS: Changes settings, or logs values for later callbacks.
        DEFAULT: Your own callbacks, unless they choose otherwise.
        MONITOR: Acts on the epoch's results. From here on, all processes have the same `logs`.
        OUTPUT: Writes or displays the results. From here on, the epoch is in the History.
        CHECKPOINT: Saves the fit, with the state of every earlier callback.
    """

    WEIGHTS = -200
    SETTINGS = -100
    DEFAULT = 0
    MONITOR = 100
    OUTPUT = 200
    CHECKPOINT = 300


def read_only(hook: Function) -> Function:
    """Declare that a hook only reads, so that fitkit can skip checking for changes after it.

    Such a hook may log, stop the fit and change its own callback. It must not change the module, the
    optimizer, the settings or the data, and must copy any `.grad` that it keeps.
    """
    marked = hook if isinstance(hook, FunctionType) else partial(hook)  # a bound method takes no attributes
    vars(marked)["read_only_hook"] = marked  # a wrapper that copies this attribute does not count as marked
    return cast(Function, marked)


class Callback:
    """The base class of callbacks. Override only the hooks that you need; the others cost nothing.

    Epochs, batches and steps count from 1. What a hook adds to `logs` is recorded in the History, unless
    the epoch is there already. Set `self.model.stop_training = True` to end the fit.

    Attributes:
        model: The `Model` being fitted. `model.fit_state` describes the fit.
        priority: Callbacks run in the order of this number, and equal ones in the order given.

    Example:
        ```python
        class LogGap(fitkit.Callback):
            def on_epoch_end(self, epoch, logs):
                logs["gap"] = logs["val_loss"] - logs["loss"]
        ```
    """

    model: "Model" = None  # type: ignore[assignment]  # set before any hook runs
    priority: float = Priority.DEFAULT

    def on_setup(self) -> None:
        """Called before anything has changed. Raise an error here to refuse a fit that cannot work."""

    def on_train_begin(self, logs: Logs) -> None:
        """Called before the first epoch. Reset any state here, so that the instance can be used again."""

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        """Called before an epoch's first batch."""

    def on_train_batch_begin(self, batch: int, logs: Logs) -> None:
        """Called before a batch's forward pass."""

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        """Called after a batch's update, with its loss in `logs` and its gradients in `.grad`."""

    def on_optimizer_step(self, step: int) -> None:
        """Called after each update, counted across the fit. Unlike a batch hook, it never waits for the device."""

    def on_validation_begin(self, logs: Logs) -> None:
        """Called before each validation, with the epoch's training losses and metrics in `logs`."""

    def on_validation_end(self, logs: Logs) -> None:
        """Called after each validation, with its losses and metrics in `logs` too."""

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        """Called after an epoch and its validation, with all their losses and metrics in `logs`."""

    def on_train_end(self, logs: Logs) -> None:
        """Called however the fit ended, once its final weights are in place."""

    def state_dict(self) -> StateDict:
        """Return the state that a checkpoint must save for this callback."""
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the saved state. On a resume, this is called after `on_train_begin`."""
