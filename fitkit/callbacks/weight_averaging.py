"""Validating and ending with an average of the weights."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import swa_utils

from fitkit._utils import private
from fitkit._utils.checks import number
from fitkit._utils.snapshot import Snapshot, restore_snapshot, take_snapshot
from fitkit.data.batch import count_rows
from fitkit.engine.callback import Logs, RunCallback, Stage


class WeightAveraging(RunCallback):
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

    stage = Stage.WEIGHTS

    def __init__(self, decay: float | None = 0.999) -> None:
        self.decay = None if decay is None else number("decay", decay, below=1)

    def attach(self) -> None:
        if sum(isinstance(callback, WeightAveraging) for callback in self.run.hooks.callbacks) > 1:
            raise ValueError("A fit can have only one WeightAveraging.")
        if self._batch_norms() and not self.run.data.train.is_repeatable:
            raise ValueError(
                "WeightAveraging reads the training data again to measure BatchNorm's statistics, which a "
                "generator does not allow. Pass a Dataset, a DataLoader or a list."
            )
        self.run.storage.identity["weight averaging"] = self.decay or "uniform"
        self._parameters = [p for p in self.model.module.parameters() if p.is_floating_point()]
        self._average: list[Tensor] = []
        self._steps = 0
        self._plain: Snapshot | None = None  # set while the module holds the average

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        if self._plain is not None:
            restore_snapshot(self.model.module, self._plain)
            self._plain = None

    def after_update(self) -> None:
        if not self._steps:
            wide = [torch.promote_types(p.dtype, torch.float32) for p in self._parameters]
            self._average = [p.detach().to(d, copy=True) for p, d in zip(self._parameters, wide, strict=True)]
        else:
            uniform = self._steps / (self._steps + 1)
            decay = uniform if self.decay is None else min(self.decay, self._steps / (self._steps + 9))
            current = [p.to(mean.dtype) for p, mean in zip(self._parameters, self._average, strict=True)]
            swa_utils.get_ema_multi_avg_fn(decay)(self._average, current, self._steps)
        self._steps += 1

    def before_validation(self) -> None:
        self._plain = take_snapshot(self.model.module)
        with torch.no_grad():
            private.copy_each(self._parameters, self._average)
        self._measure_batch_norms()
        self.run.dist.share_buffers(self.model.module)

    def finish(self) -> None:
        # After an error inside an epoch the other processes may be gone, or the average not finite.
        is_sound = self.run.history.stop_reason == "interrupted" and self.run.dist.size == 1
        if self._plain is None and self._steps and is_sound:
            self.before_validation()
        if self._plain is not None:
            self.run.notes.weights_kept = "the averaged weights"
        self._parameters, self._average, self._plain = [], [], None

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average, "steps": self._steps, "plain": self._plain}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average = [mean.to(self.model.device) for mean in state["average"]]
        self._steps, self._plain = state["steps"], state["plain"]

    def _batch_norms(self) -> list[private.BatchNorm]:
        return [layer for layer in self.model.module.modules() if isinstance(layer, private.BatchNorm)]

    @torch.no_grad()
    def _measure_batch_norms(self) -> None:
        """As `swa_utils.update_bn`, but for any form of batch, and leaving frozen layers alone."""
        run = self.run
        layers: list[Any] = self._batch_norms()
        momenta = {layer: layer.momentum for layer in layers if layer.training and layer.track_running_stats}
        if not momenta:
            return
        with run.rng.kept():
            try:
                batches = run.data.train.batches(run.config.steps_per_epoch)
                rows = 0
                for batch in batches:
                    rows += (size := count_rows(batch))
                    for layer in momenta:
                        layer.momentum = size / rows  # a mean over rows, which starts afresh
                    run.setup.compute(batch)
            finally:
                for layer, momentum in momenta.items():
                    layer.momentum = momentum
