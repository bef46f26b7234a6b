import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot
from support import ENVIRONMENT, Script, classes, fit, model, network, with_forward
from torch import nn

import fitkit
from fitkit import History
from fitkit.display import progress
from fitkit.display.changes import plot_changes
from fitkit.display.plots import plot_spread
from fitkit.display.screens import TerminalScreen

DATA = classes()
HOSTILE = "_[red]$\\frac{$<b>\x1b[2J"


def test_piped_lines_show_the_historys_numbers(capsys):
    callbacks = [Script([3, 1, 2.0, 4]), fitkit.EarlyStopping(patience=1), fitkit.Schedule(lr={4: 0.5})]
    history = fit(model(metrics=["accuracy"]), DATA, DATA, 4, callbacks, verbose="auto")
    out, err = capsys.readouterr()
    _, *rows, closing = out.splitlines()
    assert not err and "\x1b" not in out and "\r" not in out
    for row, loss, accuracy in zip(rows, history["loss"], history["val_accuracy"], strict=True):
        assert f" loss {loss:.4f}" in row and f"val_accuracy {accuracy:.4f}" in row
    for part in (
        "Stopped early after epoch 3",
        "Kept the weights of epoch 2",
        "lr to 0.5 at epoch 4 was never reached",
    ):
        assert part in closing


def test_the_best_epoch_so_far_is_marked(capsys):
    fit(model(), DATA, DATA, 4, [Script([3.0, 1.0, 2.0, 0.5])], verbose=1)
    assert [row.endswith("* best") for row in capsys.readouterr().out.splitlines()[1:-1]] == [True, True, False, True]


def test_weights_of_16_bits_are_pointed_out(capsys):
    model(network().bfloat16()).fit(classes())
    assert "The weights are bfloat16" in capsys.readouterr().out


def test_thousands_of_epochs_do_not_flood(capsys):
    fit(model(), DATA, epochs=2345, batch_size="full", verbose=1)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 60 and lines[-2].startswith("epoch 2345/2345")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar_and_aligned_rows():
    import fcntl
    import pty
    import termios

    code = f"""
import time, fitkit
from support import *
slow = fitkit.LambdaCallback(on_train_batch_end=lambda *_: time.sleep(0.01))
start = time.monotonic()
model(metrics={{{HOSTILE!r}: "accuracy"}}).fit(classes(), classes(), 2, [slow], batch_size=1)
print("seconds", time.monotonic() - start)
"""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    environment = ENVIRONMENT | {"TERM": "xterm", "COLUMNS": "120", "LINES": "24"}
    with subprocess.Popen([sys.executable, "-c", code], stdout=theirs, env=environment):
        screen = b""
        while not re.search(rb"seconds \S+\s", screen):
            screen += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    text = screen.decode()
    bars = re.findall(r"epoch \d/2: +\d+%.*?/50 \[.*?<", text)
    assert 2 <= len(bars) <= 10 * float(text.split()[-1])
    assert "\x1b[2J" not in text and "[red]" in text
    lines = [re.sub(r"\x1b\[[\d;]*m", "", line).split("\r")[-1] for line in text.split("\r\n")]
    assert len({len(line.removesuffix(" *")) for line in lines[1:4]}) == 1


def test_summary_counts_shared_and_frozen_parameters(capsys):
    net = network()
    net[0].requires_grad_(False)
    fitkit.Model(net.append(net[2])).summary()
    out = capsys.readouterr().out
    assert "75 parameters, 27 trainable" in out and "Linear (frozen)" in out


def legend_of(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_a_plot_has_a_panel_per_quantity_with_its_marks():
    callbacks = [Script([3, 1, 2, 4]), fitkit.EarlyStopping(patience=2), fitkit.Schedule(weight_decay={3: 0.1})]
    history = fit(model(metrics=["accuracy"]), DATA, DATA, 9, [*callbacks, fitkit.WeightNormLogger(every=2)])
    before = dict(matplotlib.rcParams)
    figure = history.plot(path="plots/run.png")
    assert [axes.get_ylabel() for axes in figure.axes] == ["loss", "accuracy", "weight norm"]
    marks = ["best: epoch 2", "early stop: epoch 4", "weight_decay → 0.1: epoch 3"]
    assert legend_of(figure.axes[0]) == ["train", "validation", *marks]
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[1, 3], [2, 1], [3, 2], [4, 4]]
    assert Path("plots/run.png").read_bytes().startswith(b"\x89PNG")
    assert not pyplot.get_fignums() and dict(matplotlib.rcParams) == before


@pytest.mark.parametrize("epochs", [1, 5000])
def test_legends_stay_clear_of_the_lines_and_inside_the_figure(epochs):
    norms = {f"weight_norm/blocks.{n}.attention.projection.weight": [n + 1.0] * epochs for n in range(50)}
    figure = History({"loss": [1 / (n + 1) for n in range(epochs)], **norms}).plot(path="run.png")
    figure.draw_without_rendering()
    assert len(figure.axes[1].lines) == 50
    for axes in figure.axes:
        box = axes.get_legend().get_window_extent()
        assert axes.bbox.x1 <= box.x0 and box.x1 <= figure.bbox.x1 and axes.bbox.width > figure.bbox.width / 2


def test_overlays_names_and_given_axes():
    first, second = History({"val_loss": [2.0, 1.0], "loss": [1.0, 0.5]}), History({"val_loss": [3.0]})
    figure, axes = pyplot.subplots()
    assert fitkit.plot({HOSTILE: first, "b": second}, "val_loss", ax=axes, path="runs.svg") is figure
    assert legend_of(axes)[:2] == [HOSTILE.replace("\x1b", "\\x1b"), "b"]
    pyplot.close(figure)
    with pytest.raises(ValueError, match=r"'acc' was not logged.*'val_loss'"):
        first.plot("acc")


def test_a_name_stays_text_in_html():
    page = History({HOSTILE: ["<script>"]})._repr_html_()
    assert "<b>" not in page and "<script>" not in page and "&lt;script&gt;" in page


def test_live_plot_draws_to_a_file_while_training():
    seen = []
    look = fitkit.LambdaCallback(on_epoch_begin=lambda epoch, logs: seen.append(Path("live.png").exists()))
    fit(model(), DATA, DATA, 2, [fitkit.LivePlot(path="live.png"), look])
    assert seen == [False, True]


@pytest.fixture
def terminal(capsys, monkeypatch):
    """Gives the lines that a terminal of 80 columns has been sent."""
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(TerminalScreen, "_draw_bar", lambda *_: None)
    monkeypatch.setattr(progress, "PlainScreen", TerminalScreen)
    return lambda: capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("scale", [1e-3, 1, 30, 100, 1e3, 1e5])
def test_rows_stay_aligned_within_80_columns_at_any_size_of_loss(scale, terminal):
    data = DATA[0], scale * (DATA[0][:, 0] + 1)
    fitted = model(nn.Linear(5, 1), "sgd", "mse", lr=0.05, metrics=["mae", "rmse", "r2"])
    fit(
        fitted,
        data,
        data,
        8,
        [fitkit.LambdaCallback(on_epoch_end=lambda e, logs: logs.update(a=-scale / e))],
        verbose=1,
    )
    ends, rows = None, 0
    for line in terminal():
        assert len(line) <= 80
        own = [match.end() for match in re.finditer(r"[^ *]+", line)]
        if line.startswith("epoch"):
            ends = own
        elif re.match(r" +\d ", line):
            assert own == ends
            rows += 1
    assert rows == 8


def test_several_heads_show_their_validation_first_and_name_what_is_left_out(terminal):
    net = with_forward(lambda self, x: {"kind": self.b(x), "price": self.a(x)[:, 0]})
    fitted = model(
        net, loss={"kind": "cross_entropy", "price": "mse"}, metrics={"kind": ["accuracy"], "price": ["mae"]}
    )
    fit(fitted, (DATA[0], {"kind": DATA[1], "price": DATA[0][:, 0]}), 0.2, verbose=1)
    _, above, below, _, *closing = terminal()
    assert above.split() == ["kind", "price", "kind", "price"] and below.split()[-2:] == ["val_accuracy", "val_mae"]
    assert "also has 'loss/kind', 'loss/price'" in closing[0]


def test_the_long_labels_of_a_grid_are_wrapped_and_stay_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    vary = {"lr": [0.003], "dropout": [0.25, 0.5], "weight_decay": [0.0001]}
    report = fitkit.compare(lambda: model(network(0.1)), DATA, 0.2, vary, grid=True, seeds=2, epochs=1, verbose=0)
    assert max(map(len, str(report).splitlines())) <= 60
    assert all(f"{row['val_loss']:.4f}" in str(report) for row in report.rows)
    labels = report.plot_changes("changes.png").axes[0].get_yticklabels()
    assert [label.get_text().replace("\n", " ") for label in labels] == [row["variant"] for row in report.rows[1:]]


def test_last_weights_that_are_also_the_best_are_called_so(capsys):
    fit(model(), DATA, DATA, 2, [Script([2.0, 1.0])], verbose=1)
    assert "Kept the last weights, which were the best (val_loss 1.0000)." in capsys.readouterr().out


def test_a_large_sweep_names_its_baseline_and_its_best_variants():
    groups = {
        f"v{level}": [History({"val_loss": [50.0, level + seed]}) for seed in (0, 1)] for level in range(40, 0, -1)
    }
    axes = plot_spread(groups, ["val_loss"], "sweep.png", None, ranking=list(reversed(groups))).axes[0]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["v40", *(f"v{n}" for n in range(6, 0, -1))]
    assert len(axes.get_lines()) == 40 and not axes.collections


def test_one_huge_change_does_not_hide_the_others():
    rows = [
        {"variant": "v", "verdict": "worse", "change": c, "change_low": c / 2, "change_high": 2 * c} for c in (1, 2)
    ]
    assert plot_changes(rows, "val_loss", 1, "a.png", None).axes[0].get_xscale() == "linear"
    rows.append(rows[0] | {"change": 1e4, "change_high": 2e4})
    assert plot_changes(rows, "val_loss", 1, "a.png", None).axes[0].get_xscale() == "symlog"
