"""A few dozen seeds of `fuzz.py`, and proof that they notice a broken shortcut."""

from collections import Counter

import fuzz
import pytest

from fitkit.accel import step
from fitkit.accel.fused import FusedUpdate
from fitkit.accel.guards import Change, Guards
from fitkit.accel.loaders import _LoaderArrays
from fitkit.accel.purity import inspect_loss
from fitkit.accel.recorder import Recorder
from fitkit.accel.recording import Expectation
from fitkit.accel.replay import Replay
from fitkit.accel.watch import UserCodeWatch
from fitkit.data.arrays import ArraySource

SEEDS = range(80)


def test_random_fits_give_the_hand_written_loops_result():
    fired_between_replays, fits_with = Counter(), Counter()
    for seed in SEEDS:
        fired, shortcuts = fuzz.check(seed)
        fits_with.update(name for name, count in shortcuts.items() if count)
        if shortcuts["replayed steps"]:
            fired_between_replays += fired
    assert set(fired_between_replays) == set(fuzz.EDITS)
    for shortcut in ("replayed steps", "replayed evaluations", "fused updates", "passes of a loader as arrays"):
        assert fits_with[shortcut] >= len(SEEDS) // 4
    assert fits_with["matrix products"] >= 8 and fits_with["pooling"]


FAULTS = {
    "nothing hears of the user's code": (UserCodeWatch, "before_user_code", lambda self: None),
    "the guards see no change": (Guards, "check", lambda self: Change.NOTHING),
    "static gradients are handed out": (step, "_copy_static_gradients", lambda parameters: None),
    "any tensor may need a gradient": (step, "inspect_loss", lambda setup, parameters: inspect_loss(setup)),
    "an index list is a literal": (Recorder, "_may_come_from_tensors", lambda self, literal: False),
    "a replay never leaves its branch": (Expectation, "__call__", lambda self, *arguments: None),
    "the fused update keeps its state": (FusedUpdate, "_fingerprint", lambda self, parts: []),
    "a loader keeps its tensors": (_LoaderArrays, "has_same_tensors", lambda self: True),
    "a batch is not read again": (
        ArraySource,
        "fill",
        lambda self, tensors, places, number: (self.table.as_batch(tensors), True),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    """The checks against real calls are off, so only the comparison with the loop can notice."""
    monkeypatch.setattr(*FAULTS[fault])
    monkeypatch.setattr(Replay, "needs_check", lambda self, inputs: False)
    with pytest.raises(AssertionError, match="not close"):
        for seed in SEEDS:
            fuzz.check(seed)
