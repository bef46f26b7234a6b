"""The plain evaluation and prediction passes, made quicker."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Generic, NamedTuple

import torch

from fitkit._utils import private
from fitkit._utils.rng import RNGState
from fitkit.accel.merging import Merger
from fitkit.accel.sources import FastSource, OneBatch, ReadAhead
from fitkit.accel.swaps import Swaps
from fitkit.accel.trace_cache import TraceCache
from fitkit.data.batch import Batch
from fitkit.engine.evaluation import InferencePass, T

# Impure code is inspected again only now and then, since an inspection takes longer than a short pass.
PASSES_BETWEEN_INSPECTIONS = 16


class Setting(NamedTuple):
    """What `run_again` needs from an earlier pass: the guards' version, and the dicts that hold `training`."""

    version: int
    flags: list[dict[str, Any]]


class FastCompute:
    """The function that a pass computes for each batch, with its shortcuts. It can serve one pass after another.

    Args:
        cache: The cache that wraps the plain function.
        forward: The module's forward pass, if batches may be merged.
    """

    def __init__(self, cache: TraceCache, swaps: Swaps, forward: Callable[[Any], Any] | None) -> None:
        self.cache, self.swaps, self.forward = cache, swaps, forward
        self.has_merged = self._is_pure = False
        self._plain_passes_left = self.batches = 0
        self._merger: tuple[Merger, int] | None = None

    def begin_pass(self) -> bool:
        """Call this once the module is in eval mode. Returns whether every call will be pure."""
        if self._is_pure and self.cache.code is None:
            self._plain_passes_left = PASSES_BETWEEN_INSPECTIONS
        self._is_pure = not self._plain_passes_left and self.cache.is_pure()
        if not self._is_pure:
            self._plain_passes_left = (self._plain_passes_left or PASSES_BETWEEN_INSPECTIONS) - 1
        return self._is_pure and self.cache.code is not None and self.cache.code.is_certain

    def run_again(self, plain: InferencePass[T], batch: Batch, setting: Setting) -> T | None:
        """Run a pass of one checked batch, skipping the usual preparation. Return `None` if the module has changed."""
        # The guards also vouch for the list of layers and their `train`, so the flags can be set directly.
        was_enabled, in_training = torch.is_grad_enabled(), [table for table in setting.flags if table["training"]]
        try:
            private.set_grad_enabled(False)
            for table in in_training:
                table["training"] = False
            is_same = self.begin_pass() and self.cache.version == setting.version
            return plain.run(OneBatch(batch), self) if is_same else None
        finally:
            private.set_grad_enabled(was_enabled)
            for table in in_training:
                table["training"] = True

    def merged(self, arrays: ReadAhead) -> ReadAhead:
        if not (self.forward and self.cache.code and arrays.plain.steps > 1):
            return arrays
        if self._merger is None or self._merger[1] != self.cache.version:
            self._merger = Merger(self.forward, self.cache.code), self.cache.version
        factor = self._merger[0].factor(arrays.plain)
        self.has_merged |= factor > 1
        return arrays.merged(factor) if factor > 1 else arrays

    def __call__(self, batch: Batch) -> Any:
        cache = self.cache
        self.batches += 1
        with self.swaps.around(batch):
            if self._is_pure and cache.code is not None and cache.accepts(batch):
                return cache(batch)
            cache.watch.before_user_code()
            return cache.function(batch)


class FastPass(Generic[T]):
    """Runs a pure module from its recordings, on merged batches.

    Attributes:
        setting: Set if the latest pass was a single pure call on arrays, which `run_again` can repeat.
    """

    def __init__(self, plain: InferencePass[T], compute: FastCompute) -> None:
        self.plain, self.compute = plain, compute
        self.setting: Setting | None = None
        self._same: tuple[int, Batch] | None = None  # the one batch, for as long as none of the user's code runs
        self._merged: tuple[ReadAhead, object, int] | None = None  # with the arrays and the version that it is for

    def merged_arrays(self) -> ReadAhead | None:
        """What the next pass would read, if it is certain to be pure and its source is arrays."""
        with self.plain.modes.kept(training=False), torch.no_grad():
            source = self.plain.source
            return self._merge(source) if isinstance(source, ReadAhead) and self.compute.begin_pass() else None

    def __call__(self) -> T:
        cache = self.compute.cache
        is_as_before = self._same is not None and self._same[0] == cache.watch.runs
        if is_as_before and self._same and self.setting:
            result = self.compute.run_again(self.plain, self._same[1], self.setting)
            if result is not None:
                return result
        self._same = self.setting = None
        plain, source = self.plain, self.plain.source
        with plain.modes.kept(training=False), torch.no_grad():
            is_certain = self.compute.begin_pass()
            arrays = source.as_arrays() if is_certain and isinstance(source, FastSource) else None
            rng = plain.rng
            if rng and arrays:  # nothing here draws from NumPy's or Python's generator, which are slow to save
                rng = RNGState(rng.device, source.generator, torch_only=True)
            with rng.kept() if rng else nullcontext():
                return self._run_merged(arrays) if arrays else plain.run(source, self.compute)

    def _merge(self, arrays: ReadAhead) -> ReadAhead:
        version = self.compute.cache.version
        if self._merged is None or self._merged[1:] != (arrays, version):
            self._merged = self.compute.merged(arrays), arrays, version
        return self._merged[0]

    def _run_merged(self, arrays: ReadAhead) -> T:
        plain, cache, merged = self.plain, self.compute.cache, self._merge(arrays)
        runs, source = cache.watch.runs, plain.source if merged is arrays else merged
        result = plain.run(source, self.compute)
        if source.steps == 1 and (flags := plain.modes.flag_tables()):
            self.setting = Setting(cache.version, flags)
            will_repeat = plain.rng is not None and runs == cache.watch.runs
            if will_repeat and cache.has_only_inert_replays() and arrays.plain.draw_order() is None:
                self._same = next(((runs, batch) for batch in source), None)
        return result
