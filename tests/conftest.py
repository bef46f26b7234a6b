import os
import sys

import matplotlib
import pytest
import torch
from hypothesis import settings
from spies import counting_shortcuts

from fitkit.accel.trace_cache import TraceCache

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
os.environ.update(HF_HUB_OFFLINE="1", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # a worker's spinning threads would starve the other workers

# The plain loops that the tests compare with run on the CPU, and on a GPU must not round to TF32.
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture
def shortcuts():
    with counting_shortcuts() as counts:
        yield counts


@pytest.fixture(autouse=True)
def seeded_and_in_a_folder_of_its_own(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def coverage_gives_way_to_watched_calls(monkeypatch):
    """fitkit traces a call of code with doubtful lines, and takes no shortcut if another tracer is running.

    coverage.py is therefore paused for just those calls, so that the tests take the same paths with and without it.
    """
    real_call = TraceCache.real_call

    def untraced_call(cache, *arguments):
        if not (_is_coverage(tracer := sys.gettrace()) and (cache.code.doubts or cache.code.writes)):
            return real_call(cache, *arguments)
        sys.settrace(None)
        try:
            return real_call(cache, *arguments)
        finally:
            sys.settrace(tracer)

    if _is_coverage(sys.gettrace()):
        monkeypatch.setattr(TraceCache, "real_call", untraced_call)


def _is_coverage(tracer):
    return type(getattr(tracer, "__self__", tracer)).__module__.startswith("coverage")
