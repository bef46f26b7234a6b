"""A replay is checked against real calls. Here the earlier defences are switched off, to leave that one alone."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from support import assert_same_weights, batches, classes, fit, model, network, with_forward
from torch import nn

import fitkit
from fitkit.accel.guards import Change, Guards
from fitkit.accel.recorder import Recorder
from fitkit.accel.replay import Replay

X, y = DATA = classes(96)


@pytest.fixture
def frozen_lists(monkeypatch):
    monkeypatch.setattr(Recorder, "_may_come_from_tensors", lambda self, literal: False)


def last_steps(self, x, lengths):
    return self.b(x)[torch.arange(len(x)), [n - 1 for n in lengths]]


@pytest.mark.parametrize("batches_alike", [1, 40])
def test_a_replay_is_not_trusted_on_an_input_that_no_check_has_seen_change(batches_alike, frozen_lists, shortcuts):
    net, inputs = (
        with_forward(last_steps),
        (torch.randn(3200, 4, 5), torch.arange(3200) // (32 * batches_alike) % 4 + 1),
    )
    expected = torch.cat([net(*part) for part in batches(*inputs, size=32)])
    with pytest.warns(RuntimeWarning, match="differed") if batches_alike > 1 else nullcontext():
        torch.testing.assert_close(model(net).predict(inputs), expected)
    assert shortcuts["failed checks"] == 1 and bool(shortcuts["replayed evaluations"]) is (batches_alike > 1)


def test_a_change_that_no_guard_sees_is_found_and_reported(monkeypatch, shortcuts):
    monkeypatch.setattr(Guards, "check", lambda self: Change.NOTHING)
    net = with_forward(lambda self, x: self.b(x) * self.factor, factor=1.0)
    change = fitkit.LambdaCallback(on_epoch_end=lambda *_: setattr(net, "factor", 2.0))
    with pytest.warns(RuntimeWarning, match="after 16 calls.*fast=False"):
        fit(model(net), DATA, None, 10, change, batch_size=8)
    assert (shortcuts["replayed steps"], shortcuts["failed checks"]) == (14, 1)


def test_checks_come_at_growing_intervals(shortcuts):
    fit(model(), DATA, epochs=25, batch_size=8)
    assert (shortcuts["passed checks"], shortcuts["replayed steps"]) == (3, 300 - 2 - 3)


def writes_to_everything(self, x):
    x *= 2
    self.calls.add_(1)
    return self.b(self.drop(self.norm(x + self.ids(self.first)) + torch.randn_like(x))) / self.calls.sqrt()


def test_a_check_leaves_no_trace(monkeypatch, shortcuts):
    members = {"norm": nn.BatchNorm1d(5), "drop": nn.Dropout(0.3), "ids": nn.Embedding(2, 5, max_norm=0.5)}
    members |= {"calls": nn.Buffer(torch.zeros(())), "first": nn.Buffer(torch.tensor([0]))}
    net = with_forward(writes_to_everything, **members)

    def train(needs_check):
        monkeypatch.setattr(Replay, "needs_check", lambda self, inputs: needs_check)
        torch.manual_seed(0)
        fit(fitted := model(copy.deepcopy(net)), DATA, epochs=2, batch_size=8)
        return fitted.module.state_dict() | {"next number": torch.rand(1)}

    assert_same_weights(train(True), train(False), exactly=True)
    assert (shortcuts["passed checks"], shortcuts["failed checks"]) == (22, 0)


def test_a_module_is_replayed_again_once_its_hook_is_gone_and_a_resume_stays_exact(shortcuts):
    class Briefly(fitkit.Callback):
        def on_optimizer_step(self, step):
            if step == 5:
                self.handle = self.model.module[0].register_forward_hook(lambda *_: None)
            elif step == 6:
                self.handle.remove()

    def train(epochs, path):
        fitted = model(network(0.5))
        fit(fitted, DATA, None, epochs, [Briefly(), fitkit.Checkpoint(path, resume=True)], batch_size=8, seed=0)
        return fitted

    whole = train(6, "whole.pt")
    assert 25 < shortcuts["replayed steps"] < 40
    train(2, "halves.pt")
    assert_same_weights(train(6, "halves.pt"), whole, exactly=True)


def test_a_draw_on_another_thread_during_a_check_is_not_blamed_on_the_module(monkeypatch, shortcuts):
    check, calls = Replay.check, []

    def disturbed(self, inputs, real_call):
        calls.append(None)
        return check(self, inputs, lambda: (len(calls) > 1 and other.submit(torch.rand, 1).result(), real_call())[1])

    monkeypatch.setattr(Replay, "check", disturbed)
    with ThreadPoolExecutor(1) as other:
        fit(model(network(0.5)), DATA, None, 3, batch_size=8)  # a warning would be an error
    assert (shortcuts["passed checks"], shortcuts["failed checks"]) == (1, 1)
