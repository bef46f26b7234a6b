import os

import matplotlib
import pytest
import torch
from hypothesis import settings
from spies import counting_shortcuts

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
os.environ.update(HF_HUB_OFFLINE="1", MLFLOW_DISABLE_TELEMETRY="true")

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
