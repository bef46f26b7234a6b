"""Counting what the shortcuts do, so that a test can assert that the one it is about has run."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from fitkit.accel import products, swaps
from fitkit.accel.fused import FusedUpdate
from fitkit.accel.guards import Guards
from fitkit.accel.loaders import _LoaderArrays
from fitkit.accel.recorder import Recorder
from fitkit.accel.replay import Replay
from fitkit.accel.sources import ReadAhead


@contextmanager
def counting_shortcuts():
    counts = Counter()

    def replayed(replay, is_checked):
        counts["replayed steps" if torch.is_grad_enabled() else "replayed evaluations"] += not is_checked

    def checked(replay, _):
        counts["passed checks" if replay.is_sound else "failed checks"] += 1

    def fused(update, has_stepped):
        counts["fused updates"] += has_stepped

    def recorded(recorder, recording):
        counts["recordings" if recording else "recordings refused"] += 1

    def guarded(guards, change):
        counts["guard checks"] += 1

    def unwrapped(source, _):
        counts["passes of a loader as arrays"] += isinstance(source.plain, _LoaderArrays)

    def counted(swap):
        return lambda *arguments, **options: counts.update([swap.name]) or swap.kernel(*arguments, **options)

    spies = [(Replay, "needs_check", replayed), (Replay, "check", checked), (FusedUpdate, "step", fused)]
    spies += [(Guards, "check", guarded), (ReadAhead, "read_in", unwrapped), (Recorder, "finish", recorded)]
    with ExitStack() as patches:
        table = {op: swap._replace(kernel=counted(swap)) for op, swap in swaps.TABLE.items()}
        patches.enter_context(mock.patch.dict(swaps.TABLE, table))
        for owner, name, note in spies:
            patches.enter_context(mock.patch.object(owner, name, _noting(getattr(owner, name), note)))
        yield counts


@contextmanager
def swapping_everything():
    """Even the smallest products and poolings, on any CPU."""
    with (
        mock.patch.multiple(swaps, TINY=0, FEWEST_POOLED=0, FEWEST_CHANNELS=1),
        mock.patch.multiple(
            products, FEWEST_PRODUCTS=1, is_onednn_quicker=lambda: torch.backends.mkldnn.is_available()
        ),
    ):
        yield


def _noting(method, note):
    def spy(self, *arguments):
        result = method(self, *arguments)
        note(self, result)
        return result

    return spy
