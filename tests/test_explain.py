"""`model.explain()` says where the time went, and which line kept a shortcut off."""

import inspect
import time

import pytest
import torch
from support import Interrupt, classes, fit, model, network, with_forward
from torch.utils.data import Dataset

import fitkit
from fitkit._utils import stopwatch

X, y = DATA = classes(64)


def notes(fitted):
    return {name: (ran, note) for name, ran, note in fitted.explain().shortcuts}


def test_each_moment_counts_for_its_part(monkeypatch):
    class Slow(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, row):
            return spend(1) or X[row], y[row]

    def spend(seconds):
        clock.append(clock[-1] + seconds)

    clock = [time.perf_counter() // 1]
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: clock[-1])
    fitted = model(with_forward(lambda self, x: spend(100 if self.training else 10_000) or self.b(x)))
    hooks = fitkit.LambdaCallback(on_optimizer_step=lambda _: spend(7), on_epoch_end=lambda *_: spend(5))
    fit(fitted, Slow(), DATA, 3, hooks, batch_size=8)
    assert fitted.explain().seconds == {"data": 48, "step": 600, "validation": 240_000, "callbacks": 57, "other": 0}
    assert fitted.explain().batches == 6 and "pass cache=True" in notes(fitted)["training data"][1]


def test_the_shortcuts_of_a_small_fit_are_on(shortcuts):
    fit(fitted := model(network(0.2)), DATA, DATA, 10, batch_size=8)
    assert [name for name, (ran, _) in notes(fitted).items() if not ran] == ["quicker kernels"]
    assert notes(fitted)["replayed steps"][1] == f"{shortcuts['replayed steps']} of 80 batches"
    assert max(map(len, str(fitted.explain()).splitlines())) <= 80


def printing(self, x):
    x = self.a(x)
    print(end="")  # here
    return self.b(x)


def storing(self, x):
    self.latest = x.sum()  # here
    return self.b(x)


def reading(self, x):
    scale = x.abs().max().item()  # here
    return self.b(x / scale)


def importing(self, x):
    from torch import tanh  # here

    return self.b(tanh(x))


def helped(self, x):
    return reading(self, x)


@pytest.mark.parametrize(
    ("forward", "culprit", "reason"),
    [
        (printing, printing, "it uses print"),
        (storing, storing, "it sets latest"),
        (reading, reading, "from the values of a tensor"),
        (importing, importing, "it imports torch"),
        (helped, reading, "from the values of a tensor"),
    ],
)
def test_the_line_that_keeps_the_replay_off_is_named(forward, culprit, reason):
    fit(fitted := model(with_forward(forward)), DATA, epochs=10, batch_size=8)
    lines, first = inspect.getsourcelines(culprit)
    line = first + next(place for place, text in enumerate(lines) if "# here" in text)
    ran, note = notes(fitted)["replayed steps"]
    assert not ran and reason in note and f"({__file__}, line {line})" in str(fitted.explain())


def test_only_the_kernels_that_ran_are_named():
    data = torch.randn(64, 200), y
    for dtype, dropout, expected in [(torch.float64, 0.0, False), (torch.float64, 0.5, True)]:
        layers = [torch.nn.Linear(200, 400), torch.nn.Dropout(dropout, inplace=True), torch.nn.Linear(400, 3)]
        fit(fitted := model(torch.nn.Sequential(*layers).to(dtype)), data)
        ran, note = notes(fitted)["quicker kernels"]
        assert ran is expected and ("dropout masks" in note) is expected and "products" not in note
    fit(fitted := model(), [{"input": x, "labels": label} for x, label in zip(X, y, strict=True)], cache=True)
    assert notes(fitted)["training data"] == (True, "read once, and kept as items")


def test_other_reasons_are_given_and_names_stay_text():
    net = type("Odd\x1b[2J", (torch.nn.Linear,), {})(5, 3)
    net.register_forward_hook(lambda *_: None)
    fit(fitted := model(net, "rmsprop"), DATA)
    assert "Odd\\x1b[2J has a hook" in str(fitted.explain()) and not notes(fitted)["fused updates"][0]
    fit(fitted := model(fast=False), DATA)
    assert "fast=False" in str(fitted.explain())


def test_it_describes_the_latest_fit_however_that_ended():
    with pytest.raises(ValueError, match="Call fit first"):
        (fitted := model()).explain()
    with pytest.raises(KeyboardInterrupt):
        fit(fitted, DATA, None, 5, Interrupt(3))
    with pytest.raises(ValueError, match="label"):
        fit(fitted, (X, y + 5))
    fitted.find_lr(DATA, steps=10)
    assert fitted.explain().batches == 4
    fit(fitted := model(), DATA, None, 2, fitkit.Checkpoint("run.pt"))
    fit(fitted, DATA, None, 3, fitkit.Checkpoint("run.pt", resume=True))
    assert fitted.explain().batches == 2
