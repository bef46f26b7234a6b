"""The entry point of `accel`. Each method takes a plain piece, and returns a quicker one with the same interface."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from fitkit.accel.inference import FastCompute, FastPass
from fitkit.accel.loaders import UnwrappedLoader
from fitkit.accel.own_step import FusedOwnStep
from fitkit.accel.purity import inspect_code, inspect_loss
from fitkit.accel.report import of_evaluation, of_source, of_step
from fitkit.accel.sources import FastSource, ReadAhead, ResidentTables, Watched, changes_with_training
from fitkit.accel.step import FastStep
from fitkit.accel.swaps import Swaps
from fitkit.accel.threads import ThreadLimit
from fitkit.accel.trace_cache import TraceCache
from fitkit.accel.watch import UserCodeWatch
from fitkit.data.arrays import ArraySource
from fitkit.data.caching import Room
from fitkit.data.loaders import LoaderSource
from fitkit.data.source import Source
from fitkit.engine.evaluation import Evaluator
from fitkit.engine.loop import FitLoop
from fitkit.engine.own_step import OwnStep
from fitkit.engine.prediction import Predictor
from fitkit.engine.step import Step, TrainStep
from fitkit.objectives.metric_functions import PerBatch
from fitkit.outcome import Shortcut

FEWEST_BATCHES = 12  # inspecting a module and trying to merge batches takes as long as this many


class Accelerator:
    """Wraps the pieces of one fit, or of a model's calls of `evaluate` or `predict`. They share one `UserCodeWatch`.

    Unless it is `enabled`, every piece stays the plain one. For a fit, `passes` gives the number of passes that it
    will make over a source of so many batches.
    """

    def __init__(self, enabled: bool, passes: Callable[[int], float] | None = None) -> None:
        self.enabled, self.trains, self._passes = enabled, passes is not None, passes or (lambda batches: 1)
        self.watch, self.room = UserCodeWatch(), Room()
        self._tables = ResidentTables(self.watch)
        self.threads = ThreadLimit(self.watch)
        self.sources: list[FastSource] = []
        self._step: FastStep | FusedOwnStep | None = None
        self._compute: FastCompute | None = None  # of the latest pass
        self.stacking: Shortcut | None = None  # for the fits of an experiment

    @classmethod
    def for_one_pass(cls, enabled: bool, source: Source) -> "Accelerator":
        return cls(enabled and (source.steps or FEWEST_BATCHES) >= FEWEST_BATCHES)

    def source(self, plain: Source) -> Source:
        if not self.enabled:
            return plain
        source: FastSource = Watched(plain, self.watch)
        if isinstance(plain, LoaderSource):
            room = self.room if self.trains else Room()
            source = UnwrappedLoader(plain, self.watch, self._tables, self._passes(plain.steps or 1), room)
        elif isinstance(plain, ArraySource):
            arrays = [column.values for column in plain.table.columns]
            if not (self.trains and changes_with_training(arrays, plain.table.schema.module)):
                source = ReadAhead(plain, self.watch, self._tables)
        self.sources += [source] * self.trains
        return source

    def step(self, plain: TrainStep) -> Step:
        self._step = FastStep(plain, self.watch, self.threads) if self.enabled else None
        return self._step or plain

    def own_step(self, plain: OwnStep) -> OwnStep | FusedOwnStep:
        self._step = fused = FusedOwnStep(plain, self.watch) if self.enabled else None
        return fused or plain

    def evaluator(self, plain: Evaluator) -> Callable[[], dict[str, float]]:
        if not self.enabled:
            return plain
        setup, compute = plain.setup, None if self.trains else self._compute
        if compute is None:
            # Only a fit ends with the signal that puts the number of threads back.
            threads = self.threads if self.trains else None
            cache = TraceCache(plain.compute, partial(inspect_loss, setup), self.watch, setup.device, threads=threads)
            # Only torch's own losses are known to give the same mean at any batch size.
            sees_batches = any(isinstance(metric, PerBatch) for metric in setup.objective.metrics.values())
            may_merge = setup.objective.is_torch and not sees_batches and plain.limit in (None, plain.source.steps)
            forward = partial(setup.options.forward, setup.module, setup.device) if may_merge else None
            self._compute = compute = FastCompute(cache, Swaps(setup.module, setup.device), forward)
        return FastPass(plain, compute)

    def predictor(self, plain: Predictor) -> Callable[[], Any]:
        if not self.enabled:
            return plain
        if self._compute is None:
            module = plain.modes.module
            cache = TraceCache(plain.compute, partial(inspect_code, module), self.watch, plain.device)
            self._compute = FastCompute(cache, Swaps(module, plain.device), plain.forward)
        return FastPass(plain, self._compute)

    def report(self) -> list[Shortcut]:
        """What became of each shortcut of the fit."""
        if self._step is None:
            return [Shortcut("all shortcuts", False, "compile was given fast=False"), *filter(None, [self.stacking])]
        sources = map(of_source, ("training data", "validation data"), self.sources)
        passes = of_evaluation(self._compute) if self._compute else ()
        if self.stacking and self.stacking.ran:  # the other shortcuts then ran for only a few steps
            return [self.stacking]
        return [*filter(None, [self.stacking]), *sources, *of_step(self._step), *passes]


OpenFit: TypeAlias = tuple[FitLoop, Accelerator]
