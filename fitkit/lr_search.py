"""The learning-rate range test behind `model.find_lr`."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from fitkit._utils.checks import number, whole_number
from fitkit._utils.files import PathLike
from fitkit._utils.rng import RNGState
from fitkit._utils.snapshot import restore_snapshot, take_snapshot
from fitkit.callbacks.lambda_callback import LambdaCallback
from fitkit.callbacks.schedule import Schedule
from fitkit.engine import state
from fitkit.engine.callback import CallbackList, Logs
from fitkit.engine.config import FitConfig
from fitkit.engine.setup import TrainSetup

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

    def plot(self, path: PathLike | None = None, ax: Any = None) -> "Figure":
        """Draw the loss against the rate, with the suggestion marked."""
        from fitkit.display.plots import plot_lr_search

        return plot_lr_search(self.lrs, self.losses, self.suggestion, path, ax)


def search_lr(
    model: Any, setup: TrainSetup, build: Any, start: float, end: float, steps: int, options: Any
) -> LrSearch:
    """A fit with one update in each epoch and a rising rate, undone afterwards."""
    if number("start", start, positive=True) >= number("end", end, positive=True):
        raise ValueError(f"start must be below end, got {start} and {end}.")
    if any(map(nn.parameter.is_lazy, setup.module.parameters())):
        raise ValueError("find_lr cannot undo the making of lazy layers. Call the module on one batch first.")
    lrs = np.geomspace(start, end, whole_number("steps", steps, least=10)).tolist()
    losses: list[float] = []

    def note(epoch: int, logs: Logs) -> None:
        losses.append(logs["loss"])
        model.stop_training = epoch > 5 and logs["loss"] > BLOW_UP * abs(max(losses[:5]))

    config = FitConfig(steps, steps_per_epoch=setup.options.accumulate, **options)
    hooks = CallbackList([Schedule(lr=lambda epoch: lrs[epoch - 1]), LambdaCallback(on_epoch_end=note)])
    run = build(config, hooks)
    module = setup.module
    before = copy.deepcopy(state.model_state(module, setup, setup.objective.loss.output_spec, {}))
    buffers, gradients = (take_snapshot(module), {parameter: parameter.grad for parameter in module.parameters()})
    try:
        with RNGState(setup.device, run.data.train.generator).kept(), suppress(FloatingPointError):
            run.fit()
    finally:
        state.load_model_state(before, module, setup, mid_fit=False)
        restore_snapshot(module, buffers)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
    if len(losses) < 5:
        raise ValueError(f"Training diverged at once, at lr={lrs[len(losses)]:g}. Try a smaller start.")
    reach = max(1, steps // 25)
    smooth = [float(np.mean(losses[max(0, at - reach) : at + reach + 1])) for at in range(len(losses))]
    return LrSearch(lrs[: len(losses)], smooth, max(start, lrs[int(np.argmin(smooth))] / 10))
