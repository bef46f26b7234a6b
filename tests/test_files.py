"""Paths, locks, a full disk, and a display that fails."""

import io
import ntpath
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import ENVIRONMENT, assert_same_weights, batches, classes, fit, model, network, python
from torch import nn
from torch.utils.data import DataLoader

import fitkit
from fitkit import Checkpoint, CSVLogger, SaveBest

X, y = DATA = classes()


def writers(folder):
    paths = {Checkpoint: "run.pt", SaveBest: "best.pt", CSVLogger: "log.csv", fitkit.TensorBoard: "events"}
    return [*(kind(f"{folder}/{name}") for kind, name in paths.items()), fitkit.LivePlot(path=f"{folder}/live.png")]


def test_paths_are_fixed_when_the_fit_begins(tmp_path):
    Path("other").mkdir()
    leave = fitkit.LambdaCallback(on_train_begin=lambda logs: os.chdir("other"))
    fit(model(), DATA, DATA, 2, [leave, writers("out")])
    assert not os.listdir() and len(os.listdir(tmp_path / "out")) == 5


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    fitted = model()
    history = fit(fitted, DATA, DATA, 2, writers("~"))
    fitted.save("~/model.pt"), history.save("~/history.json"), history.plot(path="~/plot.png")
    assert fitted.load("~/model.pt") and fitkit.History.load("~/history.json") == history
    assert os.listdir() == ["home"] and len(os.listdir("home")) == 8


@pytest.mark.parametrize("writer", ["Checkpoint('run.pt', resume=True)", "CSVLogger('run.pt', overwrite=True)"])
def test_a_second_process_on_one_path_is_refused(writer):
    errors = []
    code = f"from support import *; fit(model(), classes(), None, 3, [fitkit.{writer}])"
    rival = fitkit.LambdaCallback(
        on_epoch_begin=lambda epoch, _: epoch == 2 and errors.append(python("-c", code, check=False))
    )
    fit(model(), DATA, None, 2, [Checkpoint("run.pt"), rival])
    assert "Another fit is writing" in errors[0].stderr and os.listdir() == ["run.pt"]


def test_nothing_else_is_saved_over_a_checkpoint():
    fitted = model()
    history = fit(fitted, DATA, callbacks=[Checkpoint("run.pt")])
    for save in (fitted.save, history.save):
        with pytest.raises(ValueError, match="is a checkpoint"):
            save("run.pt")
    fitted.save("model.pt"), fitted.save("model.pt")


@pytest.mark.parametrize(
    "call",
    [
        *(lambda kind=kind: kind("file", overwrite="no") for kind in (Checkpoint, SaveBest, CSVLogger)),
        *(lambda name=name: Checkpoint("file", **{name: "no"}) for name in ("resume", "strict")),
        *(lambda name=name: fitkit.EarlyStopping(**{name: "no"}) for name in ("restore_best", "consecutive")),
        *(lambda name=name: model(**{name: "no"}) for name in ("fast", "torch_compile", "shift_labels")),
        *(lambda name=name: fit(model(), DATA, **{name: "no"}) for name in ("shuffle", "eval_train", "check_finite")),
    ],
)
def test_a_flag_must_be_a_bool(call):
    with pytest.raises(TypeError, match="True or False, got 'no'"):
        call()


class Versioned(nn.Linear):
    """As MNASNet, it refuses weights that do not say which version wrote them."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata.get("version") == 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("strict", [True, False])
def test_the_versions_of_layers_are_kept(strict):
    fitted = model(nn.Sequential(Versioned(5, 3)))
    for epochs in (1, 2):
        fit(fitted, DATA, DATA, epochs, [Checkpoint("run.pt", resume=True), SaveBest("best.pt")])
    fitted.save("model.pt")
    assert torch.load("model.pt")["layer_versions"]["0"] == {"version": 2}
    for name in ("model.pt", "run.pt", "best.pt"):
        assert_same_weights(model(nn.Sequential(Versioned(5, 3))).load(name, strict=strict), fitted, exactly=True)


def test_a_file_on_another_drive_is_remembered_by_its_whole_path(monkeypatch):
    on_windows = SimpleNamespace(relpath=lambda *_: ntpath.relpath("D:\\log.csv", "C:\\run"))
    monkeypatch.setattr("fitkit._utils.output_files.os", SimpleNamespace(path=on_windows, unlink=os.unlink))
    for epochs in (1, 2):
        fit(model(), DATA, None, epochs, [Checkpoint("run.pt", resume=True), CSVLogger("logs/log.csv")])
    assert Path("logs/log.csv").resolve().as_posix() in torch.load("run.pt")["files"]


ON_A_FULL_DISK = """
import errno, os, shutil, torch, resumable
resumable.train("whole")
resumable.train("small/run", 2)
with open("small/filler", "wb") as filler:
    filler.write(bytes(shutil.disk_usage("small").free - 8192))
try:
    resumable.train("small/run")
except OSError as error:
    print(errno.errorcode[error.errno])
os.remove("small/filler")
resumable.train("small/run")
print(sorted(os.listdir("small/run")) == sorted(os.listdir("whole")))
print(open("small/run/history.json").read() == open("whole/history.json").read())
"""


def test_a_really_full_disk_loses_nothing():
    Path("small").mkdir()
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs small && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("no small file system can be mounted here")
    done = subprocess.run(
        [*mount, sys.executable, "-c", ON_A_FULL_DISK], capture_output=True, text=True, env=ENVIRONMENT
    )
    assert done.stdout.split() == ["ENOSPC", "True", "True"], done.stderr


@pytest.mark.parametrize("part", ["train", "val"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_bad_row_of_a_loader_is_refused_at_its_batch_with_nothing_undone(part, value):
    spoilt = X.clone()
    spoilt[23, 4] = value
    data = {"train": DATA, "val": DATA, part: DataLoader(list(zip(spoilt, y, strict=True)), 10)}
    fitted, expected = model(), model()
    with pytest.raises(ValueError, match=r"x of a batch must be finite.*row 3, column 4"):
        fit(fitted, **data, batch_size=10, shuffle=False)
    fit(expected, batches(X, y, size=10)[: 2 if part == "train" else 5])
    assert_same_weights(fitted, expected)
    assert fitted.optimizer.state[fitted.module[0].bias]["step"] == (2 if part == "train" else 5)


def test_one_of_several_inputs_may_be_a_mask_with_minus_infinity():
    net = type("Masked", (nn.Linear,), {"forward": lambda self, x, mask: nn.Linear.forward(self, x) * mask.exp()})(5, 3)
    assert fit(model(net), iter([((X, torch.tensor([0, 0, -torch.inf])), y)])).stop_reason == "completed"


class Broken(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal = is_terminal

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        raise OSError(5, "Input/output error")


def closed():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.mark.parametrize("stream", [lambda: None, closed, lambda: Broken(False), lambda: Broken(True)])
def test_a_fit_goes_on_without_a_display(stream, monkeypatch):
    monkeypatch.setattr("fitkit.display.progress.REDRAW_SECONDS", 0)
    monkeypatch.setattr(sys, "stdout", stream())
    assert model().fit(DATA, DATA, 3).stop_reason == "completed"


def test_a_fit_outlives_the_reader_of_its_output():
    code = "from support import *; model().fit(classes(), None, 50, batch_size=2); open('done', 'w')"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=ENVIRONMENT) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0 and Path("done").exists()


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_everything_can_be_printed_in_a_narrow_encoding(encoding, is_terminal, monkeypatch):
    stream = type("Out", (io.TextIOWrapper,), {"isatty": lambda self: is_terminal})(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", stream)
    fitted = model(nn.Sequential().append(network()), metrics={"准确": "accuracy"})
    fitted.module.add_module("层", nn.Identity())
    history = fitted.fit(DATA, DATA, 2)
    print(
        fitted.summary(),
        history.diagnose(),
        fitkit.compare(model, DATA, 0.2, {"lr": [0.1]}, seeds=2, epochs=1),
        flush=True,
    )
    text = stream.buffer.getvalue().decode(encoding)
    assert all(part in text for part in ("\\u51c6\\u786e", "Completed 2 epochs", "\\u5c42", "lr=0.1"))
