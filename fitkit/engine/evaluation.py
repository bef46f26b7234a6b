"""Running the module over a data set without training it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any, Generic, TypeVar

import torch

from fitkit._utils.modes import Modes
from fitkit._utils.rng import RNGState
from fitkit._utils.types import do_nothing
from fitkit.config.fit_config import FitConfig
from fitkit.config.train_setup import TrainSetup
from fitkit.data.batch import Batch
from fitkit.data.dist import SINGLE_PROCESS, DistContext
from fitkit.data.fit_data import FitData
from fitkit.data.source import Source
from fitkit.objectives.accumulator import MetricAccumulator
from fitkit.objectives.forward import explaining_misfit

T = TypeVar("T")
Compute = Callable[[Batch], Any]
Pass = Callable[[], dict[str, float]]


class InferencePass(ABC, Generic[T]):
    """Makes one pass over a source in eval mode each time it is called.

    With `rng`, the random generators are put back afterwards, so that a pass does not change a fit.
    """

    def __init__(self, source: Source, compute: Compute, modes: Modes, rng: RNGState | None) -> None:
        self.source, self.compute, self.modes, self.rng = source, compute, modes, rng

    def __call__(self) -> T:
        with self.evaluating():
            return self.run(self.source, self.compute)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with self.modes.kept(training=False), torch.no_grad(), self.rng.kept() if self.rng else nullcontext():
            yield

    @abstractmethod
    def run(self, source: Source, compute: Compute) -> T:
        """Make the pass. The module is already in eval mode."""


class Evaluator(InferencePass[dict[str, float]]):
    """Computes the loss and metrics of a source, or of its first `limit` batches."""

    def __init__(
        self,
        setup: TrainSetup,
        source: Source,
        rng: RNGState | None,
        dist: DistContext = SINGLE_PROCESS,
        with_metrics: bool = True,
        limit: int | None = None,
        before_user_code: Callable[[], None] = do_nothing,
    ) -> None:
        super().__init__(source, setup.compute, Modes(setup.module, before_user_code), rng)
        self.setup, self.with_metrics, self.limit = setup, with_metrics, limit
        self.accumulator = MetricAccumulator(setup.objective, setup.device, dist, before_user_code, with_metrics)
        self._has_checked_metrics = not self.accumulator.runs_user_code  # built-in metrics need no early check

    def run(self, source: Source, compute: Compute) -> dict[str, float]:
        self.accumulator.reset()
        for batch, result in results_of(compute, source.batches(self.limit)):
            if not self._has_checked_metrics:
                self.accumulator.check_metrics(result, batch, source.rows)
                self._has_checked_metrics = True
            self.accumulator.add(result, batch)
        self.setup.objective.check_seen_targets()
        means = self.accumulator.means()
        return means if self.with_metrics else {"loss": means["loss"]}


class Evaluators:
    """Builds the evaluation passes of one fit. `wrap` is applied to each.

    Attributes:
        by_prefix: The passes that run at each validation, by the prefix of the names that they log.
    """

    def __init__(
        self,
        setup: TrainSetup,
        config: FitConfig,
        data: FitData,
        before_user_code: Callable[[], None],
        wrap: Callable[[Evaluator], Pass],
    ) -> None:
        self.setup, self.dist, self.before_user_code, self.wrap = setup, data.dist, before_user_code, wrap
        self.by_prefix = (
            {"train_eval_": self.of(data.train, False, config.steps_per_epoch)} if config.eval_train else {}
        )
        self.by_prefix |= {"val_": self.of(data.val)} if data.val else {}

    def of(self, source: Source, with_metrics: bool = True, limit: int | None = None) -> Pass:
        self.setup.objective.check_can_score()
        rng = RNGState(self.setup.device, source.generator)
        return self.wrap(Evaluator(self.setup, source, rng, self.dist, with_metrics, limit, self.before_user_code))


def results_of(compute: Compute, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Any]]:
    """Yield each batch with its result. If the first batch does not fit the module, the error describes it."""
    remaining = iter(batches)
    for batch in islice(remaining, 1):
        with explaining_misfit(batch):
            result = compute(batch)
        yield batch, result
    for batch in remaining:
        yield batch, compute(batch)
