"""The passes behind `evaluate` and `predict`, put together from their plain pieces and their shortcuts."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from fitkit._utils.rng import RNGState
from fitkit.accel.accelerator import Accelerator
from fitkit.accel.repeated import OpenPass, Repeated, Turns
from fitkit.config.train_setup import TrainOptions, TrainSetup
from fitkit.data.forms import Batching, Data, open_source
from fitkit.data.predictions import Predictions, as_inputs, check_keeps_order, like_inputs
from fitkit.data.source import Source
from fitkit.engine.evaluation import Evaluator, T
from fitkit.engine.prediction import Predictor
from fitkit.model_state import ModelState
from fitkit.objectives.readout import in_users_units
from fitkit.row_scores import RowEvaluator, RowScores


class Recordings:
    """What `predict` and `evaluate` keep from one call to the next."""

    def __init__(self, setup: TrainSetup | None) -> None:
        is_fast, turns = setup is None or setup.options.fast, Turns()
        self.predictions: Repeated[Predictions] = Repeated(is_fast, turns)
        self.evaluations: Repeated[dict[str, float]] = Repeated(is_fast, turns)


@dataclass
class Inference:
    """A model as it is at one call, which a callback may make in the middle of a fit."""

    module: nn.Module
    device: torch.device
    state: ModelState
    recordings: Recordings
    is_in_fit: bool

    def evaluate(self, setup: TrainSetup, data: Data, batching: Batching, check_finite: bool) -> dict[str, float]:
        def open_pass(accelerator: Accelerator) -> Callable[[], dict[str, float]]:
            source = accelerator.source(self.open(data, batching, check_finite, for_loss=True))
            rng, signal = self._rng_to_keep(source), accelerator.watch.before_user_code
            return accelerator.evaluator(Evaluator(setup, source, rng, before_user_code=signal))

        return self._run(self.recordings.evaluations, data, batching, (check_finite,), open_pass)

    def evaluate_rows(
        self, setup: TrainSetup, data: Data, batching: Batching, check_finite: bool, keep_outputs: bool
    ) -> RowScores:
        source = self.open(data, batching, check_finite, for_loss=True)
        accelerator = Accelerator.for_one_pass(setup.options.fast and setup.objective.is_torch, source)
        with self.final_weights():
            accelerator.evaluator(plain := RowEvaluator(setup, accelerator.source(source), keep_outputs))()
        assert plain.scores is not None
        return plain.scores

    def predict(
        self, x: Data, batching: Batching, check_finite: bool, read: Callable[..., Predictions] | None, *options: object
    ) -> Predictions:
        """`read` turns the outputs of each batch into the result. It is also given the heads and the `options`."""
        check_keeps_order(x)
        heads = self.state.heads
        inputs = as_inputs(x, batching.collate_fn is not None, self.state.preprocessor.takes_table)

        def open_pass(accelerator: Accelerator) -> Callable[[], Predictions]:
            source = accelerator.source(self.open(inputs, batching, check_finite, for_loss=False))
            reading = partial(read, heads, *options) if read else lambda output: output
            return accelerator.predictor(self.predictor(source, reading, self._rng_to_keep(source)))

        outputs = self._run(self.recordings.predictions, inputs, batching, (check_finite, read, options), open_pass)
        return like_inputs(in_users_units(heads, outputs) if heads.encoders else outputs, inputs)

    def open(self, data: Data, batching: Batching, check_finite: bool, *, for_loss: bool) -> Source:
        return open_source(data, self.state.schema(self.module, self.device, check_finite, for_loss=for_loss), batching)

    def predictor(self, source: Source, read: Callable[[Predictions], Predictions], rng: RNGState | None) -> Predictor:
        options = self.state.setup.options if self.state.setup else TrainOptions()
        return Predictor(self.state.heads.caller, self.device, options, source, read, rng)

    def final_weights(self) -> AbstractContextManager[None]:
        """A schedule-free optimizer trains on other weights than those that are scored and saved."""
        return self.state.setup.optimizers.evaluating() if self.state.setup and self.is_in_fit else nullcontext()

    def _run(
        self, calls: Repeated[T], data: Data, batching: Batching, options: tuple[object, ...], open_pass: OpenPass[T]
    ) -> T:
        if self.is_in_fit or batching.collate_fn:
            with self.final_weights():
                return calls(data, None, open_pass)
        return calls(data, (batching.size, *options), open_pass)

    def _rng_to_keep(self, source: Source) -> RNGState | None:
        """A pass that a callback makes must not change the random numbers of the fit."""
        return RNGState(self.device, source.generator) if self.is_in_fit else None
