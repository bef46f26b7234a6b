import itertools
import random
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import resumable
import torch
from support import ROOT, Interrupt, Script, assert_same_weights, batches, classes, fit, model, network, python, weights
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchmetrics.classification import MulticlassAUROC

import fitkit
from fitkit import Checkpoint, CSVLogger, EarlyStopping, SaveBest

X, y = DATA = classes()


def assert_same_run(first, second):
    for name in ("final.pt", "best.pt"):
        assert_same_weights(torch.load(first / name), torch.load(second / name), exactly=True)
    for name in ("history.json", "log.csv"):
        assert (first / name).read_text() == (second / name).read_text()
    assert {path.name for path in first.iterdir()} == {path.name for path in second.iterdir()}


def test_a_run_extended_in_a_new_process_equals_a_whole_one(tmp_path):
    resumable.train("whole", 4)
    resumable.train("halves", 2)
    python(ROOT / "tests" / "resumable.py", "halves", 4)
    assert_same_run(tmp_path / "whole", tmp_path / "halves")


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_twenty_kills_twenty_signals_and_a_full_disk_lose_nothing(tmp_path):
    errors = python(ROOT / "tests" / "killer.py", tmp_path).stdout.splitlines()
    assert errors.pop().startswith("full OSError(27") and {line.split()[1] for line in errors} == {
        "KeyboardInterrupt()"
    }
    folders = [path for path in tmp_path.iterdir() if path.name != "whole"]
    assert len(folders) >= 41
    for folder in folders:
        assert_same_run(tmp_path / "whole", folder)


class Jittered(Dataset):
    def __len__(self):
        return len(y)

    def __getitem__(self, row):
        return X[row] + torch.rand(1) + random.random() + np.random.rand(), y[row]


class Counting(fitkit.Callback):
    """Has state, changes the module, and can die at a batch."""

    def __init__(self, dies_at=None):
        self.dies_at = dies_at

    def on_train_begin(self, logs):
        self.seen = np.zeros(2)
        self.model.module[0].requires_grad_(False)

    def on_epoch_begin(self, epoch, logs):
        self.seen[0] += 1
        logs["begun"] = self.seen[0]
        if epoch == 2:
            self.model.module.requires_grad_(True)

    def on_train_batch_end(self, batch, logs):
        self.seen[1] += 1
        logs["batches"] = self.seen[1]
        if self.seen[1] == self.dies_at:
            raise KeyboardInterrupt

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


RUNS = {
    "arrays": (lambda: DATA, {}, {}, []),
    "seeded": (lambda: DATA, {"scheduler": "one_cycle"}, {"seed": 3}, []),
    "dataset": (Jittered, {"accumulate": 2}, {}, []),
    "short last window": (
        lambda: DataLoader(Jittered(), 8, True, generator=torch.Generator()),
        {"accumulate": 5},
        {},
        [],
    ),
    "own generator": (lambda: DataLoader(TensorDataset(X, y), 8, True, generator=torch.Generator()), {}, {}, []),
    "stream": (lambda: itertools.cycle(batches(X, y, size=8)), {}, {"steps_per_epoch": 5}, []),
    "passes that run on": (lambda: DATA, {}, {"steps_per_epoch": 9}, []),
    "fp16": (lambda: DATA, {"precision": "fp16", "scheduler": lambda o: lr_scheduler.MultiStepLR(o, [1, 3])}, {}, []),
    "callbacks": (
        lambda: DATA,
        {"no_decay": ["bias"], "metrics": ["auroc", MulticlassAUROC(3)]},
        {},
        [
            fitkit.WeightAveraging(),
            fitkit.ReduceLROnPlateau(patience=1, min_delta=1),
            fitkit.Schedule(reset_optimizer=True, dropout={2: 0.1}, weight_decay={3: 0.1}, l1={2: 0.01}),
            EarlyStopping(),
        ],
    ),
}


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("dies_at", [6, 8, 15, 18])
@pytest.mark.parametrize("name", RUNS)
def test_a_resume_inside_an_epoch_is_exact(name, dies_at, device):
    data, compile_options, options, callbacks = RUNS[name]

    def train(*extra):
        random.seed(0), np.random.seed(0)
        fitted = fitkit.Model(network(0.3, batch_norm=True), device)
        fitted.compile("adam", "cross_entropy", **{"metrics": ["f1"], **compile_options})
        return fitted, fit(fitted, data(), DATA, 4, [*extra, *callbacks], batch_size=8, **options)

    whole, expected = train(Counting())
    with pytest.raises(KeyboardInterrupt):
        train(Counting(dies_at), Checkpoint("run.pt", every=9, every_steps=1 if name == "short last window" else 2))
    resumed, history = train(Checkpoint("run.pt", resume=True), Counting())
    assert_same_weights(resumed, whole, exactly=True)
    assert history.history == expected.history and resumed.settings == whole.settings


def test_the_stopper_remembers_and_an_early_stop_is_final():
    def train(epochs):
        fitted = model()
        return fitted, fit(
            fitted, DATA, DATA, epochs, [Checkpoint("run.pt", resume=True), EarlyStopping(patience=3), script]
        )

    script = Script([1, 2, 3, 4])
    train(2)
    assert_same_weights(model().load("run.pt"), script.weights[2], exactly=True)
    for epochs in (9, 20):
        fitted, history = train(epochs)
        assert (history.epoch[-1], history.best_epoch, history.stop_reason) == (4, 1, "early_stopping")
        assert_same_weights(fitted, script.weights[1], exactly=True)


def test_a_one_cycle_run_can_be_extended():
    def train(epochs, path):
        return fit(model(scheduler="one_cycle"), DATA, None, epochs, [Checkpoint(path, resume=True)])

    train(2, "run.pt")
    assert train(5, "run.pt")["lr"][2:] == train(5, "whole.pt")["lr"][2:]


@pytest.mark.parametrize(
    ("net", "options", "data", "message"),
    [
        (nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)), {}, DATA, "ReLU.*Tanh"),
        (network(outputs=4), {}, DATA, r"2.weight: \(3, 8\) there, \(4, 8\) here"),
        (None, {"optimizer": "adamw"}, DATA, "Adam there, AdamW here"),
        (None, {"lr": 0.5}, DATA, "lr: 0.001 there, 0.5 here"),
        (None, {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 9, 1]))}, DATA, "loss's weight"),
        (None, {"scheduler": lambda o: lr_scheduler.StepLR(o, 7)}, DATA, "StepLR here.*step_size: None there, 7"),
        (None, {"accumulate": 2}, DATA, "accumulate"),
        (None, {}, classes(51), "training rows: 50 there, 51 here"),
    ],
)
def test_another_runs_checkpoint_is_refused(net, options, data, message):
    fit(model(), DATA, callbacks=[Checkpoint("run.pt")])
    other, content = model(net, **options), Path("run.pt").read_bytes()
    before = weights(other)
    with pytest.raises(ValueError, match=message):
        fit(other, data, None, 2, [Checkpoint("run.pt", resume=True)])
    assert_same_weights(other, before, exactly=True)
    assert Path("run.pt").read_bytes() == content


@pytest.mark.parametrize("kind", [Checkpoint, SaveBest, CSVLogger])
def test_paths_are_checked_before_training(kind):
    Path("earlier").write_text("precious")
    fitted = model()
    before = weights(fitted)
    for path, error in [("earlier", FileExistsError), ("earlier/file", OSError), (".", IsADirectoryError)]:
        with pytest.raises(error):
            fit(fitted, DATA, DATA, 2, [kind(path), Checkpoint("other.pt", resume=True)])
    with pytest.raises(ValueError, match="label 3"):
        fit(fitted, (X, y + 1), DATA, 2, [kind("earlier", overwrite=True), Checkpoint("other.pt", resume=True)])
    assert_same_weights(fitted, before, exactly=True)
    assert [path.read_text() for path in Path().iterdir()] == ["precious"]
    fit(fitted, DATA, DATA, 2, [kind("earlier", overwrite=True)])
    assert Path("earlier").read_bytes() != b"precious"


def test_a_resume_replaces_only_its_own_files():
    Path("old").mkdir(), Path("old/log.csv").write_text("precious")

    def train(log, epochs):
        fit(model(), DATA, None, epochs, [Checkpoint("second.pt"), Checkpoint("run.pt", resume=True), CSVLogger(log)])

    train("new/log.csv", 1)
    with pytest.raises(FileExistsError):
        train("old/log.csv", 2)
    train("new/log.csv", 2)
    assert Path("old/log.csv").read_text() == "precious" and len(pd.read_csv("new/log.csv")) == 2


def test_an_overwritten_run_is_never_resumed():
    earlier = fit(model(), DATA, None, 3, [Checkpoint("run.pt")], seed=0)
    with pytest.raises(KeyboardInterrupt):
        fit(model(), (-X, y), None, 3, [Checkpoint("run.pt", every=3, overwrite=True), Interrupt(2)], seed=0)
    resumed = fit(model(), (-X, y), None, 3, [Checkpoint("run.pt", resume=True)], seed=0)
    assert resumed == fit(model(), (-X, y), None, 3, seed=0) != earlier


def test_state_that_could_not_be_loaded_is_refused_before_training():
    class Odd(fitkit.Callback):
        def state_dict(self):
            return {"where": Path("here")}

    with pytest.raises(TypeError, match=r"Odd.*'where'"):
        fit(model(), DATA, callbacks=[Odd(), Checkpoint("run.pt"), Interrupt(1)])


def test_save_best_and_the_csv_follow_each_epoch():
    script, lines = Script([3, 1, 2]), []
    look = fitkit.LambdaCallback(
        on_epoch_begin=lambda epoch, _: epoch > 1 and lines.append(Path("log.csv").read_text())
    )
    callbacks = [SaveBest("best.pt"), CSVLogger("log.csv"), fitkit.WeightNormLogger(every=2), script, look]
    fit(model(), DATA, DATA, 3, callbacks).to_csv("expected.csv")
    assert [text.count("\n") for text in lines] == [2, 3]
    assert Path("log.csv").read_bytes() == Path("expected.csv").read_bytes()
    assert_same_weights(torch.load("best.pt", weights_only=True), script.weights[2], exactly=True)


def test_a_loaded_model_goes_on_as_the_saved_one_would():
    frame = pd.DataFrame(X.numpy(), columns=list("abcde"))
    saved = model(network(0.3), lr={"0": 0.1, "*": 0.01}, l1=0.01, no_decay=["bias"], weight_decay=0.1)
    fit(saved, (frame, y))
    saved.save("model.pt")
    bare = fitkit.Model(network(0.0), "cpu").load("model.pt")
    np.testing.assert_array_equal(bare.predict_proba(frame.iloc[:, ::-1]), saved.predict_proba(frame))
    loaded = model(network(0.0)).load("model.pt")
    for each in (saved, loaded):
        fit(each.set(weight_decay=0.2), DATA, epochs=2, seed=0)
    assert_same_weights(loaded, saved, exactly=True)


def flip_a_weight(path):
    content, weight = path.read_bytes(), network()[0].weight.detach().numpy().tobytes()
    path.write_bytes(content.replace(weight, b"\0" + weight[1:]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (flip_a_weight, "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (lambda path: torch.save(torch.load(path) | {"version": 99}, path), "version 99"),
        (lambda path: torch.save(network(outputs=4).state_dict(), path), "different model"),
        (lambda path: torch.save(network(), path), "not a fitkit model"),
        (lambda path: model(network(outputs=4)).save(path), "different model"),
        (lambda path: model(optimizer="sgd").save(path), "SGD there"),
    ],
)
def test_a_bad_file_leaves_the_model_as_it_was(spoil, message):
    fitted = model()
    fitted.save("model.pt")
    spoil(Path("model.pt"))
    fit(fitted, DATA)
    before = weights(fitted)
    with pytest.raises(ValueError, match=message):
        fitted.load("model.pt")
    assert_same_weights(fitted, before, exactly=True)
