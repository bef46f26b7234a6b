"""The way in: each method takes a plain piece, and returns a quicker one with the same interface."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fitkit.accel.inference import FastPass
from fitkit.accel.loaders import UnwrappedLoader
from fitkit.accel.own_step import FusedOwnStep
from fitkit.accel.purity import inspect_code, inspect_loss
from fitkit.accel.sources import ReadAhead, ResidentTables, Watched, changes_with_training
from fitkit.accel.step import FastStep
from fitkit.accel.threads import ThreadLimit
from fitkit.accel.trace_cache import TraceCache
from fitkit.accel.watch import UserCodeWatch
from fitkit.data.arrays import ArraySource
from fitkit.data.loaders import LoaderSource
from fitkit.data.source import Source
from fitkit.engine.evaluation import Evaluator
from fitkit.engine.own_step import OwnStep
from fitkit.engine.prediction import Predictor
from fitkit.engine.step import Step, TrainStep
from fitkit.objectives.metric_functions import PerBatch


class Accelerator:
    """Wraps the pieces of one fit, evaluation or prediction, which then share one `UserCodeWatch`.

    Unless it is `enabled`, every piece stays the plain one. `trains` says that they belong to a fit.
    """

    def __init__(self, enabled: bool, *, trains: bool = False) -> None:
        self.enabled, self.trains = enabled, trains
        self.watch = UserCodeWatch()
        self._tables = ResidentTables(self.watch)
        self._threads = ThreadLimit(self.watch)

    def source(self, plain: Source) -> Source:
        if not self.enabled:
            return plain
        if isinstance(plain, LoaderSource):
            return UnwrappedLoader(plain, self.watch, self._tables)
        if isinstance(plain, ArraySource):
            arrays = [column.values for column in plain.table.columns]
            if not (self.trains and changes_with_training(arrays, plain.table.schema.module)):
                return ReadAhead(plain, self.watch, self._tables)
        return Watched(plain, self.watch)

    def step(self, plain: TrainStep) -> Step:
        return FastStep(plain, self.watch, self._threads) if self.enabled else plain

    def own_step(self, plain: OwnStep) -> OwnStep | FusedOwnStep:
        return FusedOwnStep(plain, self.watch) if self.enabled else plain

    def evaluator(self, plain: Evaluator) -> Callable[[], dict[str, float]]:
        if not self.enabled:
            return plain
        # Only a fit ends with the signal that puts the number of threads back.
        setup, threads = plain.setup, self._threads if self.trains else None
        cache = TraceCache(plain.compute, partial(inspect_loss, setup), self.watch, setup.device, threads=threads)
        # Only torch's own losses are known to give the same mean at any batch size.
        sees_batches = any(isinstance(metric, PerBatch) for metric in setup.objective.metrics.values())
        may_merge = setup.objective.is_torch and not sees_batches and plain.limit in (None, plain.source.steps)
        forward = partial(setup.options.forward, setup.module, setup.device)
        return FastPass(plain, cache, forward if may_merge else None, repeats=self.trains)

    def predictor(self, plain: Predictor) -> Callable[[], Any]:
        if not self.enabled:
            return plain
        cache = TraceCache(plain.compute, partial(inspect_code, plain.modes.module), self.watch, plain.device)
        return FastPass(plain, cache, plain.forward, repeats=False)
