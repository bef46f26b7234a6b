"""Computing the module's output for every row."""

from collections.abc import Callable
from functools import partial

import torch

from fitkit._utils.modes import Modes
from fitkit._utils.rng import RNGState
from fitkit.config.train_setup import TrainOptions
from fitkit.data.batch import Batch, leaves, map_tensors
from fitkit.data.predictions import Predictions, as_one, by_row, joined
from fitkit.data.source import Source
from fitkit.engine.evaluation import Compute, InferencePass, results_of
from fitkit.objectives.forward import Caller

MOST_BATCHES = 256
MOST_DEVICE_ELEMENTS = 1 << 16


class Predictor(InferencePass[Predictions]):
    """Computes the outputs for a source, passes them through `read`, and collects them on the CPU."""

    def __init__(
        self,
        caller: Caller,
        device: torch.device,
        options: TrainOptions,
        source: Source,
        read: Callable[[Predictions], Predictions],
        rng: RNGState | None,
    ) -> None:
        self.forward = forward = partial(options.forward, caller.module, device)
        super().__init__(source, lambda batch: forward(batch.x), Modes(caller.module), rng)
        self.inputs_of = caller.inputs
        self.device, self.read, self.is_lowered = device, read, options.precision is not None

    def run(self, source: Source, compute: Compute) -> Predictions:
        pieces: list[Predictions] = []
        recent: list[Predictions] = []
        is_on_cpu = self.device.type == "cpu"
        for batch, output in results_of(lambda batch: compute(Batch(self.inputs_of(batch))), source):
            recent.append(by_row(output, batch))
            # Joining the outputs regularly limits both the device's memory use and the number of small tensors.
            is_large = not is_on_cpu and sum(part.numel() for part in leaves(output)) > MOST_DEVICE_ELEMENTS
            if is_large or len(recent) == MOST_BATCHES:
                pieces, recent = [*pieces, *map(self._finished, joined(recent))], []
        return as_one([*pieces, *map(self._finished, joined(recent))])

    def first_batch(self) -> None:
        """Run the module on the first batch only, and ignore its output."""
        with self.evaluating():
            next(results_of(lambda batch: self.forward(self.inputs_of(batch)), self.source))

    def _finished(self, output: Predictions) -> Predictions:
        if self.is_lowered:
            output = map_tensors(lambda part: part.float() if part.is_floating_point() else part, output)
        return map_tensors(lambda part: part.cpu().contiguous(), self.read(output))
