"""Where a shortcut is refused, the fit gives the plain loop's weights and `explain()` gives the reason."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import assert_same_weights, batches, by_hand, classes, fit, model, network, with_forward
from torch import nn, optim
from torch.utils.data import Subset, TensorDataset

from fitkit._utils import private
from fitkit.accel import swaps, trace_cache

X, y = DATA = classes(96)


def notes_of_a_fit_like_the_loop(build, data=DATA, given=None):
    """Fits one module from `build` and trains another by hand. Returns the notes of the shortcuts that were off."""
    nets = []
    for _ in range(2):
        torch.manual_seed(0)
        nets.append(build())
    fit(fitted := model(nets[0], "sgd", lr=0.05), given or data, epochs=3, batch_size=8, shuffle=False)
    by_hand(nets[1], optim.SGD(nets[1].parameters(), 0.05), batches(*data, size=8) * 3, 1)
    assert_same_weights(*nets)
    return {name: note for name, ran, note in fitted.explain().shortcuts if not ran}


def with_a_compiled_layer():
    net = network()
    net[0].compile(backend="eager")
    return net


def reshapes_a_buffer(self, x):
    self.table.t_()
    return self.b(x @ self.table)


def writes_to_an_array(self, x):
    return self.b(x * torch.from_numpy(self.array).abs_())


def reads_a_missing_name(self, x):
    try:
        x = x * SCALE
    except NameError:
        x = x * 2
    return self.b(x)


@dataclass(slots=True, init=False)
class Unset:
    gain: float


REFUSED = {
    "NumPy array of more than 1,000 items": lambda: with_forward(
        lambda self, x: self.b(x * float(self.array[7])), array=np.linspace(1, 2, 1001)
    ),
    "a Linear is compiled": with_a_compiled_layer,
    "it uses SCALE": lambda: with_forward(reads_a_missing_name),
    "changes the shape of an input or a parameter": lambda: with_forward(
        reshapes_a_buffer, table=nn.Buffer(torch.rand(5, 5))
    ),
    "it writes to a NumPy array": lambda: with_forward(writes_to_an_array, array=np.ones(5, np.float32)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_module_that_cannot_be_replayed_runs_for_real(reason):
    assert reason in notes_of_a_fit_like_the_loop(REFUSED[reason])["replayed steps"]


def test_a_step_with_large_gradients_is_not_recorded(monkeypatch, shortcuts):
    monkeypatch.setattr(trace_cache, "MOST_BYTES", 100)
    assert "so large" in notes_of_a_fit_like_the_loop(network)["replayed steps"] and not shortcuts["recordings"]


def test_there_are_no_swaps_if_the_dispatch_key_is_taken(monkeypatch):
    swaps._install()  # takes the key, as another library might have
    monkeypatch.setattr(swaps, "_install", lambda: private.register_own_kernels({}))
    monkeypatch.setattr(swaps, "TINY", 0)
    assert "dispatch key" in notes_of_a_fit_like_the_loop(network)["quicker kernels"]


def test_a_slot_that_is_not_set_is_no_obstacle():
    def build():
        return with_forward(lambda self, x: self.b(x * getattr(self.config, "gain", 2)), config=Unset())

    assert "replayed steps" not in notes_of_a_fit_like_the_loop(build)


def test_a_subset_may_have_negative_indexes_in_an_array():
    indexes = np.arange(-40, 40)
    subset = Subset(TensorDataset(X, y), indexes)
    assert "training data" not in notes_of_a_fit_like_the_loop(network, (X[indexes], y[indexes]), subset)


def test_a_metric_may_evaluate_the_model_that_it_is_scoring():
    other, inner = classes(20, seed=1), []

    def nested(output, target):
        if len(target) == len(y):
            inner.append(fitted.evaluate(other)["loss"])
        return 0.0

    net = network()
    fitted, plain = model(net, metrics=[nested]), model(copy.deepcopy(net), fast=False)
    for _ in range(3):
        assert fitted.evaluate(DATA)["loss"] == pytest.approx(plain.evaluate(DATA)["loss"])
    assert inner[-3:] == pytest.approx([plain.evaluate(other)["loss"]] * 3)
