"""Everyday styles of `forward` and of the loss give the plain path's result, and most of them are replayed."""

import random
import sys
from argparse import Namespace
from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest
import torch
from support import assert_same_weights, fit, model, with_forward
from torch import nn

import fitkit
from benchmarks import styles
from benchmarks.styles import STYLES
from fitkit.accel.replay import Replay

X = torch.randn(96, 16, generator=torch.Generator().manual_seed(0))
DATA = X, X[:, :3].argmax(1)
RUN_FOR_REAL = {
    "keeps its activations": "it sets hidden",
    "python randomness": "uses Random.random",
    "boolean mask": "a shape from the values",
    "logs to a list": "it calls append",
}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", STYLES)
def test_a_style_gives_the_plain_result(name, accumulate, shortcuts):
    runs = []
    for fast in (True, False):
        fitted = STYLES[name](fast=fast, accumulate=accumulate)
        random.seed(0)
        runs.append((fitted, fit(fitted, DATA, DATA, 5, batch_size=4), torch.rand(1)))
    (fast, fast_history, fast_draw), (plain, plain_history, plain_draw) = runs
    assert_same_weights(fast, plain, tolerance=1e-4)
    assert fast_history["val_loss"] == pytest.approx(plain_history["val_loss"], rel=1e-3) and fast_draw == plain_draw
    assert not shortcuts["failed checks"]
    if accumulate == 1:
        assert RUN_FOR_REAL.get(name, "") in fast.explain().shortcuts[2].note
        assert (shortcuts["replayed steps"] > 60) is (name not in RUN_FOR_REAL), shortcuts


def both_ways(build, edit=lambda fitted: None, epochs=6):
    """`edit` comes in the middle of the third epoch. Returns the fast fit, which has given the plain one's weights."""
    runs = []
    for fast in (True, False):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        fitted = build(fast=fast)
        hook = fitkit.LambdaCallback(on_optimizer_step=lambda step, fitted=fitted: step == 60 and edit(fitted))
        fit(fitted, DATA, DATA, epochs, hook, batch_size=4)
        runs.append((fitted, torch.rand(1)))
    assert_same_weights(runs[0][0], runs[1][0], tolerance=1e-4)
    assert runs[0][1] == runs[1][1]
    return runs[0][0], runs[1][0]


EDITS = {
    "config dataclass": lambda m: setattr(m.module.config, "heads", 4),
    "argparse namespace": lambda m: setattr(m.module.args, "residual", False),
    "nested namespace": lambda m: setattr(m.module.config.model, "slope", 0.9),
    "config dict": lambda m: m.module.options.update(gain=0.5),
    "attribute dict": lambda m: m.module.config.update(gain=0.5),
    "list of sizes": lambda m: m.module.config.widths.__setitem__(slice(None), [4, 12]),
    "enum choice": lambda m: setattr(m.module.config, "activation", styles.Activation.RELU),
    "dict of functions": lambda m: setattr(m.module, "choice", "gelu"),
    "numpy attribute": lambda m: m.module.means.fill(2),
    "getattr of a function": lambda m: setattr(m.module, "name", "softsign"),
    "getattr of layers": lambda m: vars(m.module).update(fc1=lambda x: x * random.random()),
    "hasattr check": lambda m: setattr(m.module, "norm", torch.tanh),
    "table made once": lambda m: setattr(m.module, "table", torch.ones(16)),
    "loss object": lambda m: setattr(m.train_setup.objective.functions[""], "gamma", 0.0),
    "compute loss with a teacher": lambda m: (m.teacher.weight.data.neg_(), setattr(m, "temperature", 0.5)),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_change_to_what_a_style_reads_takes_effect_at_once(name, shortcuts):
    def build(fast):
        fitted = STYLES[name](fast=fast)
        if name == "loss object":
            fitted.compile("sgd", styles.FocalLoss(2.0), lr=0.05, fast=fast)
        return fitted

    changed, _ = both_ways(build, EDITS[name])
    assert shortcuts["replayed steps"] > 50 and not shortcuts["failed checks"]
    assert not torch.allclose(changed.module.last.weight, both_ways(build)[0].module.last.weight, atol=1e-3)


@dataclass(slots=True)
class Slim:
    gain: float = 1.0


def rename(table):
    table["new"] = table.pop("old")


UNNAMED = {
    "in a namespace": (lambda self: "flag" in self.args, lambda net: setattr(net.args, "flag", True)),
    "equal configs": (lambda self: self.config == self.default, lambda net: net.config.widths.append(1)),
    "a key of layers": (lambda self: "old" in self.heads, lambda net: rename(net.heads)),
    "slots": (lambda self: self.slim.gain, lambda net: setattr(net.slim, "gain", 0.0)),
    "a default": (lambda self: getattr(self.args, "gain", 1), lambda net: setattr(net.args, "gain", 0)),
}


@pytest.mark.parametrize(("read", "edit"), UNNAMED.values(), ids=UNNAMED)
def test_a_change_to_what_is_read_without_its_name_takes_effect(read, edit, shortcuts):
    def build(fast):
        members = {"args": Namespace(), "config": styles.Config(), "default": styles.Config(), "slim": Slim()}
        members |= {"heads": nn.ModuleDict({"old": nn.Identity()}), "b": nn.Linear(16, 3)}
        return model(with_forward(lambda self, x: self.b(x) * (1 + read(self)), **members), "sgd", lr=0.05, fast=fast)

    both_ways(build, lambda fitted: edit(fitted.module))
    assert shortcuts["replayed steps"] > 120 and not shortcuts["failed checks"]


def test_a_store_that_changes_nothing_is_replayed(shortcuts):
    def forward(self, x):
        self.steps += 1
        self.mask = torch.ones(16) if self.mask is None else self.mask
        return self.b(x * self.mask) / self.steps.sqrt()

    members = lambda: {"steps": nn.Buffer(torch.zeros(())), "mask": None, "b": nn.Linear(16, 3)}  # noqa: E731
    fitted, _ = both_ways(lambda fast: model(with_forward(forward, **members()), "sgd", fast=fast))
    assert fitted.module.steps == 2 * 6 * 24 and shortcuts["replayed steps"] > 90


def test_a_line_that_comes_to_be_reached_runs_on_every_step(capsys, shortcuts):
    both_ways(STYLES["print never reached"], lambda fitted: setattr(fitted.module, "debug", True), epochs=3)
    assert capsys.readouterr().out.count("input") == 2 * (12 + 24) and shortcuts["replayed steps"] > 50


@dataclass
class Tally:
    calls: int = 0

    def bump(self):
        self.calls += 1
        return self.calls

    def __getitem__(self, key):
        return self.bump()

    @property
    def fresh(self):
        return self.bump()


class Slotted:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0


class Noting:
    def __init__(self, tally):
        tally.calls += 1


def add_in_place(self, x):
    self.state["seen"] += [1]
    return len(self.state["seen"])


def count_in_a_dict(self, x):
    self.state["calls"] = self.state["calls"] + 1
    return self.state["calls"]


def count_in_slots(self, x):
    self.slotted.calls += 1
    return self.slotted.calls


def rarely(self, x):
    if x[0, 0] > 1:
        self.tally.calls += 1
    return self.tally.calls


def in_a_handler(self, x):
    try:
        assert x[0, 0] < 1
    except AssertionError:
        return random.randrange(3)
    return 0


def with_a_fallback(limit):
    def number(self, x):
        try:
            torch.linalg.cholesky(x[:1, :1] + limit)
        except RuntimeError:
            return 1
        return 0

    return number


def stores_a_sign(self, x):
    earlier, self.sign = getattr(self, "sign", 0), int(x[0, 0] > 1)
    return earlier


# Each gives a number that a frozen recording would get wrong.
NUMBERS = {
    "+= on a list": add_in_place,
    "an item of a dict": count_in_a_dict,
    "slots": count_in_slots,
    "a rare line": rarely,
    "an except clause": in_a_handler,
    "an operator that mostly fails": with_a_fallback(-1),
    "an operator that mostly works": with_a_fallback(1),
    "a store that seldom changes anything": stores_a_sign,
    "a tensor as text": lambda self, x: len(str(x[0, :1])),
    "a method": lambda self, x: self.tally.bump(),
    "a property": lambda self, x: self.tally.fresh,
    "__getitem__": lambda self, x: self.tally[0],
    "a constructor": lambda self, x: Noting(self.tally) and self.tally.calls,
    "a computed name": lambda self, x: getattr(self.tally, "bu" + "pm"[::-1])(),
    "setattr": lambda self, x: setattr(self.tally, "calls", self.tally.calls + 1) or self.tally.calls,
    "vars": lambda self, x: vars(self.tally).update(calls=self.tally.calls + 1) or self.tally.calls,
    "a bound method": lambda self, x: self.note(1) or len(self.state["seen"]),
    "a deque": lambda self, x: self.queue.rotate() or self.queue[0],
    "a defaultdict": lambda self, x: self.lazy[len(self.lazy)] + len(self.lazy),
    "an iterator": lambda self, x: next(self.counter),
    "an array in place": lambda self, x: int(np.add(self.array, 1, out=self.array)[0]),
    "an array through torch": lambda self, x: (
        torch.from_numpy(self.array).copy_(x[0, :1].floor()).numel() * int(self.array[0])
    ),
    "numpy's generator": lambda self, x: np.random.randint(3) if self.training else 0,
    "an own generator": lambda self, x: int(self.rng.integers(3)),
    "numpy on a tensor": lambda self, x: int(np.floor(np.asarray(x)[0, 0])),
    "a ufunc on a tensor": lambda self, x: np.floor(x)[0, 0],
    "a list of tensors": lambda self, x: torch.tensor([x[0, 0].floor()]),
    "a legacy list of tensors": lambda self, x: torch.Tensor([x[0, 0].floor()]),
    "a whole number": lambda self, x: x[0].argmax().item(),
    "the optimizer": lambda self, x: len(self.box[0].optimizer.state) + self.box[0].fit_state.step,
    "the epoch": lambda self, x: self.box[0].epoch,
}


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize("number", NUMBERS.values(), ids=NUMBERS)
def test_whatever_changes_from_call_to_call_is_never_frozen(number, monkeypatch):
    monkeypatch.setattr(Replay, "needs_check", lambda self, inputs: False)  # the last defence is off

    def build(fast):
        state = {"seen": [], "calls": 0}
        members = {"state": state, "note": state["seen"].append, "tally": Tally(), "slotted": Slotted(), "box": []}
        members |= {"queue": deque(range(3)), "lazy": defaultdict(int), "counter": count(), "array": np.zeros(1)}
        forward = lambda self, x: self.b(x) * (1 + number(self, x) % 3 / 2)  # noqa: E731
        net = with_forward(forward, b=nn.Linear(16, 3), rng=np.random.default_rng(0), **members)
        net.box.append(model(net, "sgd", lr=0.05, fast=fast))
        return net.box[0]

    both_ways(build, epochs=3)


def test_a_replay_that_meets_another_branch_leaves_no_trace(shortcuts):
    def forward(self, x):
        x *= 2
        hidden = self.norm(x) + torch.randn_like(x)
        return self.b(hidden / 3 if x[0, 0] > 2 else hidden)

    both_ways(lambda fast: model(with_forward(forward, b=nn.Linear(16, 3), norm=nn.BatchNorm1d(16)), "sgd", fast=fast))
    assert shortcuts["replayed steps"] > 120 and not shortcuts["failed checks"]


def test_an_assert_still_fires_after_many_replays(shortcuts):
    x = X.clone().index_fill_(0, torch.tensor([90]), torch.nan)
    with pytest.raises(AssertionError, match="NaN in the input"):
        fit(STYLES["assert on values"](), (x, DATA[1]), batch_size=2, shuffle=False, check_finite=False)
    assert shortcuts["replayed steps"] > 35


def test_a_debugger_keeps_its_place(shortcuts):
    calls, earlier = [], sys.gettrace()
    sys.settrace(tracer := lambda frame, *_: calls.append(frame.f_code.co_name))
    try:
        fit(fitted := STYLES["print never reached"](), DATA, batch_size=4)
        assert sys.gettrace() is tracer and calls.count("print_never_reached") == 24
    finally:
        sys.settrace(earlier)
    assert "a debugger" in fitted.explain().shortcuts[1].note and not shortcuts["replayed steps"]
