"""The learning-rate range test behind `model.find_lr`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fitkit._utils.checks import number
from fitkit._utils.rng import RNGState
from fitkit._utils.snapshot import restore_snapshot, take_snapshot
from fitkit._utils.types import AxesLike, PathLike
from fitkit.callbacks.schedule import Schedule
from fitkit.config.train_setup import TrainSetup
from fitkit.data.preprocessing.preprocessor import Preprocessor
from fitkit.engine.callback import Callback, Logs
from fitkit.saving.saved_model import load_model_state, model_state

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLOW_UP = 4.0  # the test ends when the loss is this many times its first value


@dataclass(frozen=True)
class LrSearch:
    """The result of `model.find_lr`.

    Attributes:
        lrs: The rates tried, one per step.
        losses: The training loss at each, smoothed over its neighbours.
        suggestion: A tenth of the rate with the lowest loss.
    """

    lrs: list[float]
    losses: list[float]
    suggestion: float

    def __repr__(self) -> str:
        return f"LrSearch(suggestion={self.suggestion:.2g}, tried {self.lrs[0]:.2g} to {self.lrs[-1]:.2g})"

    def plot(self, path: PathLike | None = None, ax: AxesLike = None) -> "Figure":
        """Draw the loss against the rate, with the suggestion marked."""
        from fitkit.display.plots import plot_lr_search

        return plot_lr_search(self.lrs, self.losses, self.suggestion, path, ax)


class _UntilBlowUp(Callback):
    """Notes each epoch's loss, and stops once it has blown up. The generators are put back afterwards."""

    def __init__(self) -> None:
        self.losses: list[float] = []

    def on_setup(self) -> None:
        rng = RNGState(self.model.device, self.model.fit_state.train_data.generator)
        self.model.fit_state.add_finalizer(partial(rng.load_state_dict, rng.state_dict()))

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self.losses.append(logs["loss"])
        self.model.stop_training = epoch > 5 and logs["loss"] > BLOW_UP * abs(max(self.losses[:5]))


def search_lr(
    setup: TrainSetup,
    fit: Callable[[list[Callback]], object],
    start: float,
    end: float,
    steps: int,
    is_disposable: bool,
) -> LrSearch:
    """Raise the rate in each epoch of `fit`, which has `steps` epochs of one update each, and undo it afterwards.

    A copy of a model `is_disposable`, and needs no undoing.
    """
    if number("start", start, positive=True) >= number("end", end, positive=True):
        raise ValueError(f"start must be below end, got {start} and {end}.")
    lrs, watch = np.geomspace(start, end, steps).tolist(), _UntilBlowUp()
    with nullcontext() if is_disposable else _undone(setup), suppress(FloatingPointError):
        fit([Schedule(lr=lambda epoch: lrs[epoch - 1]), watch])
    losses = watch.losses
    if len(losses) < 5:
        raise ValueError(f"Training diverged at once, at lr={lrs[len(losses)]:g}. Try a smaller start.")
    reach = max(1, steps // 25)
    smooth = [float(np.mean(losses[max(0, at - reach) : at + reach + 1])) for at in range(len(losses))]
    return LrSearch(lrs[: len(losses)], smooth, max(start, lrs[int(np.argmin(smooth))] / 10))


@contextmanager
def _undone(setup: TrainSetup) -> Iterator[None]:
    module = setup.module
    before = copy.deepcopy(model_state(module, setup, setup.objective.heads, {}, Preprocessor()))
    buffers, gradients = take_snapshot(module), {parameter: parameter.grad for parameter in module.parameters()}
    try:
        yield
    finally:
        load_model_state(before, module, setup)
        restore_snapshot(module, buffers)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
