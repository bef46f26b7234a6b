import csv
import gc
import json
import math
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import classes, fit, model
from torch import nn

import fitkit
from fitkit import History

DATA = classes()
VALUES = st.one_of(st.none(), st.floats(), st.integers(), st.text(max_size=4), st.booleans())
COLUMNS = st.integers(0, 4).flatmap(
    lambda epochs: st.dictionaries(st.text(max_size=5), st.lists(VALUES, min_size=epochs, max_size=epochs), max_size=4)
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(columns=COLUMNS)
def test_it_round_trips_through_strict_json_and_pickle(columns):
    history = History(columns)
    history.stop_reason = "early_stopping"
    history.save("history.json")
    json.loads(Path("history.json").read_text(), parse_constant=pytest.fail)
    for twin in (History.load("history.json"), pickle.loads(pickle.dumps(history))):
        assert repr(twin.history) == repr(columns)
        assert (twin.epoch, twin.stop_reason) == (history.epoch, "early_stopping")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": "fitkit.history", "version": 99}', "version 99"),
        ('{"format": "fitkit.history", "version": 1}', "damaged"),
        ('{"format": "fitkit.hist', "damaged"),
        ("[1]", "not a fitkit history"),
    ],
)
def test_a_bad_file_gets_a_clear_error(content, message):
    Path("history.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        History.load("history.json")


def test_exports():
    history = History({"loss": [0.1 + 0.2, -1.0], "=cmd()": [None, "@sum,1"]})
    history.to_csv("deep/history.csv")
    rows = list(csv.reader(Path("deep/history.csv").read_text().splitlines()))
    assert rows == [["epoch", "loss", "'=cmd()"], ["1", "0.30000000000000004", ""], ["2", "-1.0", "'@sum,1"]]
    assert history.to_pandas().loc[2, "loss"] == -1


def test_the_best_epoch_skips_gaps_and_nan():
    assert History({"val_loss": [math.nan, None, 2.0, 1.0, 1.0]}).best_epoch == 4
    assert History({"loss": [1.0]}).best_epoch is None


def test_joined_fits_show_the_setting_that_changed_between_them():
    fitted = model()
    first = fit(fitted, DATA, epochs=2)
    joined = first + fit(fitted.set(lr=0.5), DATA, DATA)
    assert (joined.epoch, joined["lr"], joined.best_epoch) == ([1, 2, 3], [0.001, 0.001, 0.5], 3)
    assert joined["val_loss"][:2] == [None, None] and first.epoch == [1, 2]


def test_it_does_not_keep_the_model_alive():
    fitted = model()
    history, module = fit(fitted, DATA, DATA, 3, [fitkit.EarlyStopping()]), weakref.ref(fitted.module)
    del fitted
    gc.collect()
    assert module() is None and len(history.epoch) == 3


def real_run(signal, rows, epochs, hidden=64, **options):
    torch.manual_seed(0)
    X = torch.randn(rows, 8)
    y = signal * X.sum(1) + torch.randn(rows)
    fitted = model(nn.Sequential(nn.Linear(8, hidden), nn.ReLU(), nn.Linear(hidden, 1)), loss="mse", **options)
    try:
        return fit(fitted, (X, y), 0.3, epochs, batch_size="full")
    except FloatingPointError:
        return fitted.history


@pytest.mark.parametrize(
    ("run", "verdict", "advice"),
    [
        ({"signal": 0, "rows": 120, "epochs": 150, "lr": 0.01}, "overfitting", "EarlyStopping"),
        ({"signal": 1, "rows": 500, "epochs": 30}, "improving", "more epochs"),
        ({"signal": 1, "rows": 3000, "epochs": 300, "hidden": 4, "lr": 0.03}, "plateau", "larger model"),
        ({"signal": 1, "rows": 100, "epochs": 50, "optimizer": "sgd", "lr": 5.0}, "diverged", "learning rate"),
        ({"signal": 1, "rows": 100, "epochs": 30, "lr": 1e-6}, "plateau", "find_lr"),
        ({"signal": 1, "rows": 100, "epochs": 3}, "unclear", "too few"),
    ],
)
def test_diagnose_on_real_runs(run, verdict, advice):
    diagnosis = real_run(**run).diagnose()
    assert diagnosis.verdict == verdict and advice in str(diagnosis)


def test_diagnose_gives_the_numbers():
    history = History(
        {"loss": [1 / n for n in range(1, 21)], "val_loss": [1 + (n - 5) ** 2 / 100 for n in range(1, 21)]}
    )
    message = history.diagnose().message
    assert "after epoch 5" in message and "75% of the epochs" in message and "3.25" in message


@pytest.mark.parametrize("epochs", [6, 10, 30, 200])
def test_diagnose_finds_no_story_in_noise(epochs):
    runs = [
        History(
            {"loss": (1 + 0.2 * torch.randn(epochs)).tolist(), "val_loss": (1 + 0.2 * torch.randn(epochs)).tolist()}
        )
        for _ in range(200)
    ]
    assert sum(run.diagnose().verdict == "unclear" for run in runs) >= 190
