"""What became of each shortcut, in words for `Model.explain`."""

from collections.abc import Iterator

from fitkit.accel.inference import FastCompute
from fitkit.accel.loaders import UnwrappedLoader
from fitkit.accel.own_step import FusedOwnStep
from fitkit.accel.sources import FastSource, ReadAhead
from fitkit.accel.step import FastStep
from fitkit.accel.trace_cache import TraceCache
from fitkit.outcome import Shortcut


def of_source(name: str, source: FastSource) -> Shortcut:
    if isinstance(source, UnwrappedLoader) and source.plain.is_cached and source.refusal:
        kept = source.plain.iterable.dataset  # type: ignore[attr-defined]
        count = len(getattr(kept, "items", kept))
        return Shortcut(
            name, True, "read once, and kept as items" if count == len(kept) else f"{count:,} items are kept"
        )
    if isinstance(source, UnwrappedLoader):
        how = "read once, and kept" if source.is_copy else "read as arrays"
        return Shortcut(name, source.refusal is None, source.refusal or how)
    is_read_ahead = isinstance(source, ReadAhead)
    return Shortcut(
        name, is_read_ahead, "read many batches at a time" if is_read_ahead else "training changes this data"
    )


def of_step(step: FastStep | FusedOwnStep) -> Iterator[Shortcut]:
    if isinstance(step, FastStep):
        yield _of_replays("replayed steps", step.cache, step.batches)
    else:
        yield Shortcut("replayed steps", False, "train_step is your own code, and runs as it is")
    swaps = step.swaps
    why_not = swaps.reason or (
        "none of them suits this network and CPU" if swaps.were_on else "the network is too small to gain"
    )
    yield Shortcut(
        "quicker kernels", bool(swaps.used), f"for {', '.join(sorted(swaps.used))}" if swaps.used else why_not
    )
    fused = step.optimizers
    why_not = "it needs exactly Adam, AdamW or SGD, with no hooks, fp16 or foreach, and dense float gradients"
    yield Shortcut("fused updates", fused.has_fused, "without the optimizer's Python" if fused.has_fused else why_not)


def of_evaluation(compute: FastCompute) -> Iterator[Shortcut]:
    yield _of_replays("replayed validation", compute.cache, compute.batches)
    why_not = "it needs several small batches of arrays, torch's own loss, and a pure module that keeps rows apart"
    yield Shortcut("merged validation", compute.has_merged, "many batches go as one" if compute.has_merged else why_not)


def _of_replays(name: str, cache: TraceCache, batches: int) -> Shortcut:
    if not cache.replayed:
        return Shortcut(name, False, cache.refusal or "too few batches had the same shape")
    rest = f"; for the others, {cache.refusal}" if cache.refusal and cache.replayed < 0.8 * batches else ""
    return Shortcut(name, True, f"{cache.replayed:,} of {batches:,} batches{rest}")
