"""Validating and ending with an average of the weights."""

import torch
from torch import Tensor
from torch.optim import swa_utils

from fitkit._utils import private
from fitkit._utils.checks import number
from fitkit._utils.snapshot import Snapshot, restore_snapshot, take_snapshot
from fitkit._utils.types import StateDict
from fitkit.data.batch import count_rows
from fitkit.engine.callback import Callback, Logs, Priority, read_only


class WeightAveraging(Callback):
    """Average the weights over the steps. Validation, other callbacks and the final model see the average.

    Training itself goes on from the plain weights. BatchNorm's statistics are measured again for the
    average, which costs one more forward pass over the training data each epoch.

    Args:
        decay: Of an exponential average. It starts lower, at `step / (step + 9)`, so that a short run is
            not dominated by its first weights. `None` gives every step the same weight.

    Example:
        ```python
        model.fit((X, y), 0.2, epochs=10, callbacks=[fitkit.WeightAveraging(), fitkit.EarlyStopping()])
        ```
    """

    priority: float = Priority.WEIGHTS

    def __init__(self, decay: float | None = 0.999) -> None:
        self.decay = None if decay is None else number("decay", decay, below=1)
        self._parameters: list[Tensor] = []
        self._average: list[Tensor] = []
        self._steps = 0
        self._plain: Snapshot | None = None  # set while the module holds the average

    def on_setup(self) -> None:
        fit = self.model.fit_state
        if sum(isinstance(callback, WeightAveraging) for callback in fit.callbacks.values()) > 1:
            raise ValueError("A fit can have only one WeightAveraging.")
        if any(hasattr(optimizer, "eval") for optimizer in self.model.optimizers.values()):
            raise ValueError("A schedule-free optimizer averages the weights itself. Leave WeightAveraging out.")
        if self._batch_norms() and not fit.train_data.is_repeatable:
            raise ValueError(
                "WeightAveraging reads the training data again to measure BatchNorm's statistics, which a "
                "generator does not allow. Pass a Dataset, a DataLoader or a list."
            )
        fit.require_on_resume("weight averaging", self.decay or "uniform")
        fit.add_finalizer(self._conclude)
        self._parameters = [p for p in self.model.module.parameters() if p.is_floating_point()]
        self._average, self._steps, self._plain = [], 0, None

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        if self._plain is not None:
            restore_snapshot(self.model.module, self._plain)
            self._plain = None

    @read_only
    def on_optimizer_step(self, step: int) -> None:
        if not self._steps:
            wide = [torch.promote_types(p.dtype, torch.float32) for p in self._parameters]
            self._average = [p.detach().to(d, copy=True) for p, d in zip(self._parameters, wide, strict=True)]
        else:
            uniform = self._steps / (self._steps + 1)
            decay = uniform if self.decay is None else min(self.decay, self._steps / (self._steps + 9))
            current = [p.to(mean.dtype) for p, mean in zip(self._parameters, self._average, strict=True)]
            swa_utils.get_ema_multi_avg_fn(decay)(self._average, current, self._steps)
        self._steps += 1

    def on_validation_begin(self, logs: Logs) -> None:
        self._swap_in()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._swap_in()  # an epoch without validation ends with the average too

    def state_dict(self) -> StateDict:
        return {"average": self._average, "steps": self._steps, "plain": self._plain}

    def load_state_dict(self, state: StateDict) -> None:
        self._average = [mean.to(self.model.device) for mean in state["average"]]
        self._steps, self._plain = state["steps"], state["plain"]

    def _swap_in(self) -> None:
        if self._plain is None and self._steps:
            self._plain = take_snapshot(self.model.module)
            with torch.no_grad():
                private.copy_each(self._parameters, self._average)
            self._measure_batch_norms()
            self.model.fit_state.dist.share_buffers(self.model.module)

    def _conclude(self) -> None:
        fit = self.model.fit_state
        # After an error inside an epoch the other processes may be gone, or the average not finite.
        if fit.stop_reason not in ("error", "diverged") and (fit.stop_reason != "interrupted" or fit.dist.size == 1):
            self._swap_in()
        if self._plain is not None:
            fit.outcome.weights = "averaged"
        self._parameters, self._average, self._plain = [], [], None

    def _batch_norms(self) -> list[private.BatchNorm]:
        return [layer for layer in self.model.module.modules() if isinstance(layer, private.BatchNorm)]

    @torch.no_grad()
    def _measure_batch_norms(self) -> None:
        """As `swa_utils.update_bn`, but for any form of batch, and leaving frozen layers alone."""
        fit, layers = self.model.fit_state, self._batch_norms()
        momenta = {layer: layer.momentum for layer in layers if layer.training and layer.track_running_stats}
        rows = 0
        try:
            for batch in fit.train_batches() if momenta else ():
                rows += (size := count_rows(batch))
                for layer in momenta:
                    layer.momentum = size / rows  # a mean over rows, which starts afresh
                fit.compute(batch)
        finally:
            for layer, momentum in momenta.items():
                layer.momentum = momentum
