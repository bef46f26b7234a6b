"""The plain evaluation and prediction passes, made quicker."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Generic

import torch

from fitkit._utils.rng import RNGState
from fitkit.accel.merging import merge_factor
from fitkit.accel.sources import FastSource, ReadAhead
from fitkit.accel.swaps import Swaps
from fitkit.accel.trace_cache import TraceCache
from fitkit.data.batch import Batch
from fitkit.data.source import Source
from fitkit.engine.evaluation import InferencePass, T

# In a single pass with fewer of both, looking for shortcuts costs more than they save.
FEWEST_BATCHES = 16
FEWEST_ROWS = 512


class FastPass(Generic[T]):
    """Runs a pure module from its recordings, on merged batches.

    Args:
        plain: The pass.
        cache: Around the function that the pass computes.
        forward: The module's forward pass, if batches may be merged.
        repeats: Whether the pass will be made again and again.
    """

    def __init__(
        self, plain: InferencePass[T], cache: TraceCache, forward: Callable[[Any], Any] | None, repeats: bool
    ) -> None:
        self.plain, self.cache, self.forward, self.repeats = plain, cache, forward, repeats
        self.swaps = Swaps(plain.modes.module, cache.device)
        self._is_pure = False
        self._merged: Source | None = None
        self._merged_for: tuple[object, int] | None = None

    def __call__(self) -> T:
        plain, source = self.plain, self.plain.source
        with plain.modes.kept(training=False), torch.no_grad():
            self._is_pure = is_pure = (self.repeats or _is_long(source)) and self.cache.is_pure()
            arrays = source.as_arrays() if is_pure and isinstance(source, FastSource) else None
            rng = plain.rng
            if (
                rng and arrays and self.cache.code and self.cache.code.is_certain
            ):  # nothing here draws from NumPy's or Python's generator, which are slow to save
                rng = RNGState(rng.device, source.generator, torch_only=True)
            with rng.kept() if rng else nullcontext():
                if arrays and self.forward:
                    source = self._with_merged_batches(arrays, self.forward) or source
                self.cache.expect(None if self.repeats else source.steps)
                return plain.run(source, self._run)

    def _with_merged_batches(self, arrays: ReadAhead, forward: Callable[[Any], Any]) -> Source | None:
        if self.cache.code and self._merged_for != (arrays, self.cache.version):
            factor = merge_factor(arrays.plain, forward, self.cache.code)
            self._merged = arrays.merged(factor) if factor > 1 else None
            self._merged_for = arrays, self.cache.version
        return self._merged

    def _run(self, batch: Batch) -> Any:
        with self.swaps.around(batch):
            # Code that has shown itself not to be pure is inspected again in the next pass.
            self._is_pure = self._is_pure and self.cache.code is not None
            if self._is_pure and self.cache.accepts(batch):
                return self.cache(batch)
            self.cache.watch.before_user_code()
            return self.plain.compute(batch)


def _is_long(source: Source) -> bool:
    return source.steps is None or source.steps >= FEWEST_BATCHES or (source.rows or 0) >= FEWEST_ROWS
