"""Ctrl-C and SIGTERM, as real signals."""

import io
import os
import random
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Script, assert_same_weights, batches, classes, fit, model, network, python, weights, with_forward
from torch import nn

import fitkit
from fitkit._utils import files

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="os.kill ends a process there")
DATA = classes(40)


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def sending(number, at_step):
    return fitkit.LambdaCallback(on_optimizer_step=lambda step: step == at_step and signal.raise_signal(number))


SCRIPT = """
import os, signal, sys
from support import *
from torch.utils.data import DataLoader
def send(step):
    if sys.argv[1:] and step == 22:
        os.killpg(0, signal.Signals[sys.argv[1]])  # to the loader's workers too, as a scheduler or a terminal does
signal.signal(signal.SIGINT, signal.default_int_handler)
hooks = fitkit.LambdaCallback(on_optimizer_step=send, on_train_end=lambda logs: print("ended"))
loader, fitted = DataLoader(list(zip(*classes(40))), 8, shuffle=True, num_workers=1), model(network(0.3))
history = fitted.fit(loader, None, 6, [hooks, fitkit.Checkpoint("run.pt", every=10, resume=True)], seed=0)
print(history["loss"])
"""


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_saves_at_the_next_step_runs_end_hooks_and_exits_as_signalled(name):
    done = python("-c", SCRIPT, name, check=False, start_new_session=True)
    assert done.returncode == -signal.SIGTERM if name == "SIGTERM" else done.stderr.endswith("KeyboardInterrupt\n")
    assert "ended" in done.stdout and "Interrupted in epoch 5" in done.stdout
    assert os.listdir() == ["run.pt"]
    resumed = python("-c", SCRIPT).stdout
    assert re.search("Resuming after batch [23] of epoch 5", resumed)  # 2, if the next batch died with its worker
    os.remove("run.pt")
    assert resumed.splitlines()[-1] == python("-c", SCRIPT).stdout.splitlines()[-1]


@pytest.mark.parametrize(("accumulate", "error"), [(1, RuntimeError), (3, EOFError), (1, ConnectionResetError)])
def test_a_source_that_dies_of_the_signal_still_leaves_an_exact_checkpoint(accumulate, error):
    class Dying:
        def __init__(self, dies_at=None):
            self.dies_at = dies_at

        def __iter__(self):
            for place, batch in enumerate(batches(*DATA, size=4)):
                if place == self.dies_at:
                    signal.raise_signal(signal.SIGINT)
                    raise error("the worker has gone")
                yield batch

    def train(data, *callbacks):
        return fit(model(network(0.3), accumulate=accumulate), data, None, 2, callbacks, seed=0).history

    with pytest.raises(KeyboardInterrupt):
        train(Dying(5), fitkit.Checkpoint("run.pt"))
    assert torch.load("run.pt")["fit"]["position"]["step"] == 5 // accumulate
    assert train(Dying(), fitkit.Checkpoint("run.pt", resume=True)) == train(Dying())


class Mortal:
    """A shuffled loader that dies of a signal, once, at the start of its third pass."""

    def __init__(self, dies):
        self.dies, self.passes = dies, 0

    def __iter__(self):
        self.passes, order = self.passes + 1, torch.randperm(40)
        if self.dies and self.passes == 3:
            signal.raise_signal(signal.SIGINT)
            raise EOFError
        yield from batches(*(part[order] for part in DATA), size=8)


@pytest.mark.parametrize(("victim", "step"), [("train", 10), ("val", 15), ("further", 15)])
def test_a_signal_that_kills_a_loader_at_its_first_batch_loses_nothing(victim, step):
    def train(dying, *callbacks):
        train, val, further = (Mortal(dying == name) for name in ("train", "val", "further"))
        return fit(model(network(0.3)), train, val, 4, [fitkit.Evaluate(further=further), *callbacks]).history

    with pytest.raises(KeyboardInterrupt):
        train(victim, fitkit.Checkpoint("run.pt", every=10))
    assert torch.load("run.pt")["fit"]["position"]["step"] == step
    assert train(None, fitkit.Checkpoint("run.pt", resume=True)) == train(None)


def test_an_interrupt_inside_a_save_stays_an_interrupt(monkeypatch):
    class Interrupted(io.BytesIO):
        def write(self, data):
            if self.tell():
                self.write = super().write
                raise KeyboardInterrupt
            return super().write(data)

    monkeypatch.setattr(files, "atomic", lambda path: Interrupted())
    with pytest.raises(KeyboardInterrupt):
        model().save("model.pt")


def test_the_scripts_own_handler_runs_after_the_save_and_may_let_the_fit_go_on():
    saved = []

    def own(number, frame):
        saved.append(torch.load("run.pt")["fit"]["position"]["step"])

    earlier = signal.signal(signal.SIGTERM, own)
    try:
        callbacks = [sending(signal.SIGTERM, 7), fitkit.Checkpoint("run.pt", every=10)]
        assert fit(model(), DATA, None, 3, callbacks, batch_size=8).stop_reason == "completed"
        assert saved == [8] and signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, earlier)


def test_a_signal_in_validation_saves_at_the_end_of_that_epoch():
    send = fitkit.LambdaCallback(on_validation_begin=lambda logs: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(model(), DATA, DATA, 9, [send, fitkit.Checkpoint("run.pt", every=5)])
    assert torch.load("run.pt")["fit"]["position"]["completed_epochs"] == 1


def test_ctrl_c_at_random_moments_ends_cleanly_with_one_epochs_weights():
    moments, threads = random.Random(0), torch.get_num_threads()
    images = DATA[0][:, :4].reshape(-1, 1, 2, 2), DATA[1]
    for _ in range(60):
        net = nn.Sequential(nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Flatten(), nn.Linear(16, 3))
        fitted, script = model(net, metrics=["f1"]), Script([2, 1, *range(3, 10_000)])
        delay, second = moments.uniform(0, 0.02), moments.uniform(0, 0.002)

        def press_twice(delay=delay, second=second):
            for pause in (delay, second):
                time.sleep(pause)
                os.kill(os.getpid(), signal.SIGINT)

        presser = threading.Thread(target=press_twice)
        start = fitkit.LambdaCallback(
            on_epoch_begin=lambda epoch, logs, presser=presser: epoch == 3 and presser.start()
        )
        noise = fitkit.Schedule(dropout=lambda epoch: 0.1 + epoch % 2 / 10)  # so that it keeps recording
        earlier = signal.signal(signal.SIGINT, lambda *_, fitted=fitted: raise_if_fitting(fitted))
        try:
            with pytest.raises(KeyboardInterrupt):
                fit(
                    fitted,
                    images,
                    images,
                    9999,
                    [script, start, noise, fitkit.EarlyStopping(patience=9999)],
                    batch_size=8,
                )
            presser.join()
            time.sleep(0.001)
        finally:
            signal.signal(signal.SIGINT, earlier)
        assert fitted.history.stop_reason == "interrupted" and len(set(map(len, fitted.history.values()))) == 1
        assert_same_weights(fitted, script.weights[2], exactly=True)
        assert (
            torch.is_grad_enabled() and torch.get_num_threads() == threads and not torch._C._len_torch_function_stack()
        )


def raise_if_fitting(fitted):
    """As Ctrl-C, but a press that comes after the fit must not end the tests."""
    if fitted.history.stop_reason is None:
        raise KeyboardInterrupt


def test_a_second_ctrl_c_cannot_tear_the_restoring_of_weights(monkeypatch):
    fitted, script, copy = model(), Script([1, 2, 3]), torch.Tensor.copy_

    def pressing_copy(*arguments):
        signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)
        return copy(*arguments)

    def interrupt(epoch, logs):
        if epoch == 3:
            monkeypatch.setattr(torch.Tensor, "copy_", pressing_copy)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        fit(fitted, DATA, DATA, 3, [script, fitkit.EarlyStopping(), fitkit.LambdaCallback(on_epoch_begin=interrupt)])
    monkeypatch.undo()
    assert_same_weights(fitted, script.weights[1], exactly=True)


def test_a_second_ctrl_c_does_not_wait_for_a_step_that_hangs():
    reached = []

    def forward(self, x):
        for press in (1, 2, 3):
            reached.append(press)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        fit(model(with_forward(forward)), DATA, callbacks=[fitkit.Checkpoint("run.pt")])
    assert reached == [1, 2]


def test_fits_in_two_threads_work_and_leave_the_number_of_threads():
    before, both_running = torch.get_num_threads(), threading.Barrier(2, timeout=30)

    def train(name):
        meet = fitkit.LambdaCallback(on_optimizer_step=fitkit.read_only(lambda step: step == 9 and both_running.wait()))
        fitted = model(nn.Linear(5, 3))
        fit(fitted, DATA, None, 20, [meet, fitkit.Checkpoint(name)], batch_size=8)
        return weights(fitted)

    with ThreadPoolExecutor(2) as pool:
        assert len(list(pool.map(train, ["first.pt", "second.pt"]))) == 2
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == before
