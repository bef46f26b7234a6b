"""Files written by released versions keep opening. Those in `fixtures/` must never be written again."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import resumable
import torch
from support import ROOT, assert_same_weights, classes, fit, model, network
from torchmetrics.classification import MulticlassF1Score

import fitkit

FIXTURES = ROOT / "tests" / "fixtures"


def train_with_everything(folder, dies_in_epoch=None):
    """Every part that has state, with a checkpoint inside each epoch. Returns the model and its History."""

    def log_and_perhaps_die(batch, logs):
        logs["batch"] = batch
        if (fitted.epoch, batch) == (dies_in_epoch, 5):
            raise KeyboardInterrupt

    X, y = classes(100)
    metrics = ["auroc", MulticlassF1Score(3)]
    fitted = model(network(0.3, batch_norm=True), lr=0.02, metrics=metrics, scheduler="one_cycle", no_decay=["bias"])
    callbacks = [
        fitkit.Checkpoint(Path(folder) / "run.pt", resume=True, every_steps=2),
        fitkit.CSVLogger(Path(folder) / "logs" / "log.csv"),
        fitkit.EarlyStopping(),
        fitkit.WeightAveraging(),
        fitkit.Schedule(weight_decay={2: 0.01}, dropout={3: 0.1}),
        fitkit.LambdaCallback(on_train_batch_end=log_and_perhaps_die),
    ]
    return fitted, fit(fitted, (pd.DataFrame(X.numpy(), columns=list("abcde")), y), 0.2, 4, callbacks, batch_size=8)


def test_files_of_format_version_1_still_open(tmp_path):
    """They hold two epochs of `resumable.train`."""
    for name in ("run.pt", "best.pt", "log.csv"):
        (tmp_path / name).write_bytes((FIXTURES / "v1" / name).read_bytes())
    stored = fitkit.History.load(FIXTURES / "v1" / "history.json")
    resumable.train(tmp_path, 3)
    resumed = pd.read_csv("log.csv")
    assert resumed.val_loss.tolist()[:2] == pytest.approx(stored["val_loss"], rel=1e-12) and len(resumed) == 3
    loaded = model(network(0.0, batch_norm=True), "sgd").load(FIXTURES / "v1" / "model.pt")
    assert (loaded.settings["dropout"], loaded.settings["momentum"]) == (0.3, 0.9)
    validation = fitkit.split(classes(100), 0.2)[1]
    assert loaded.evaluate(validation)["loss"] == pytest.approx(stored["val_loss"][-1], rel=1e-5)


def test_a_version_1_checkpoint_from_inside_an_epoch_goes_on_as_that_release_would_have():
    """`run.pt` is `train_with_everything`, killed in epoch 3. The other two files are of an unbroken run."""
    shutil.copytree(FIXTURES / "v1" / "inside_an_epoch", "moved")
    assert torch.load("moved/run.pt")["version"] == 1
    fitted, history = train_with_everything("moved")
    expected = fitkit.History.load("moved/history.json")
    assert list(history) == list(expected) and len(pd.read_csv("moved/logs/log.csv")) == 4
    torch.testing.assert_close(history.history, expected.history, rtol=1e-4, atol=1e-5)
    assert_same_weights(fitted, torch.load("moved/model.pt")["weights"], tolerance=1e-4)


@pytest.mark.parametrize("name", ["model.pt", "run.pt"])
def test_version_1_keeps_a_frames_columns_and_the_meaning_of_the_outputs(name):
    bare = fitkit.Model(network(0.0, batch_norm=True), "cpu").load(FIXTURES / "v1" / "inside_an_epoch" / name)
    X = classes(9)[0]
    reversed_frame = pd.DataFrame(X.numpy(), columns=list("abcde")).iloc[:, ::-1]
    assert bare.predict_proba(reversed_frame) == pytest.approx(bare.module.eval()(X).softmax(1).numpy(force=True))
