"""The one evaluation pass."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch

from fitkit._utils.rng import RNGState
from fitkit.accel.merging import merged_if_safe
from fitkit.accel.purity import PureCode, inspect_code
from fitkit.accel.trace_cache import TraceCache
from fitkit.accel.watch import UserCodeWatch
from fitkit.data.arrays import ArraySource
from fitkit.data.batch import Batch, Blank
from fitkit.data.dist import SINGLE_PROCESS, DistContext
from fitkit.data.sources import Source
from fitkit.engine.accumulator import MetricAccumulator
from fitkit.engine.modes import Modes
from fitkit.engine.setup import TrainSetup
from fitkit.objectives.forward import explaining_misfit

# In a single pass with fewer of both, looking for shortcuts costs more than they save.
FEWEST_BATCHES = 16
FEWEST_ROWS = 512


class Evaluator:
    """The loss and metrics of one source, as often as asked."""

    def __init__(
        self,
        setup: TrainSetup,
        source: Source,
        modes: Modes,
        dist: DistContext = SINGLE_PROCESS,
        *,
        repeats: bool = False,
        with_metrics: bool = True,
        most_batches: int | None = None,
    ) -> None:
        self.source, self.modes, self.most_batches = source, modes, most_batches
        self.accumulator = MetricAccumulator(setup, dist, with_metrics)
        self.device = setup.device
        is_worthwhile = repeats or is_long(source)
        self._watch, self._version = UserCodeWatch(), 0
        self.cache = TraceCache(setup.compute, partial(inspect_loss, setup, is_worthwhile), self._watch, setup.device)
        self._forward = partial(setup.options.forward, setup.module, setup.device)
        # Only torch's own losses are known to give the same mean at any batch size.
        self._may_merge = setup.loss.is_torch and most_batches in (None, source.steps)
        self._batches, self._repeats = source, repeats

    def __call__(self, *, keep_rng: bool = True, is_undisturbed: bool = False) -> dict[str, float]:
        with self.modes.evaluating(), torch.no_grad():
            if not is_undisturbed:
                self._watch.before_user_code()
            is_pure = self.cache.is_pure()
            if self._version != self.cache.version:
                self._version = self.cache.version
                is_safe = is_pure and self._may_merge
                self._batches = (
                    merged_if_safe(self.source, self._forward, self.modes.module) if is_safe else self.source
                )
                self.cache.expect(None if self._repeats else self._batches.steps)
            torch_only = is_pure and isinstance(self.source, ArraySource)
            rng = RNGState(self.device, self.source.generator, torch_only)
            state = rng.state_dict() if keep_rng else None
            try:
                self.accumulator.reset()
                for batch, result in results_of(partial(through, self.cache), islice(self._batches, self.most_batches)):
                    self.accumulator.add(result, batch)
                return self.accumulator.means()
            finally:
                if state:
                    rng.load_state_dict(state)


def inspect_loss(setup: TrainSetup, allowed: bool, trained: list[Any] | None = None) -> PureCode | None:
    if not (allowed and setup.options.fast and setup.own_compute_loss is None):
        return None
    return inspect_code(setup.module, setup.loss.function, (vars(setup.loss), setup.settings.rules), trained)


def through(cache: TraceCache, batch: Batch) -> Any:
    return cache(batch) if cache.accepts(batch) else cache.function(batch)


def results_of(compute: Callable[[Batch], Any], batches: Iterator[Batch]) -> Iterator[tuple[Batch, Any]]:
    batches = (batch for batch in batches if type(batch) is not Blank)
    for batch in islice(batches, 1):
        with explaining_misfit(batch):
            result = compute(batch)
        yield batch, result
    for batch in batches:
        yield batch, compute(batch)


def is_long(source: Source) -> bool:
    return source.steps is None or source.steps >= FEWEST_BATCHES or (source.rows or 0) >= FEWEST_ROWS
