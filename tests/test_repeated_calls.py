"""`predict` and `evaluate`, called again and again, keep their recordings and still see every change."""

import copy
import gc
import pickle
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import classes, fit, model, network, with_forward
from torch import nn
from torch.nn import functional as F

X, y = classes(300)
CALLS = 6


def bare(net, x):
    with torch.no_grad():
        return copy.deepcopy(net).eval()(torch.as_tensor(x).to(next(net.parameters()).dtype))


@pytest.mark.parametrize("rows", [1, 20, 100])
@pytest.mark.parametrize("form", [torch.Tensor.clone, torch.Tensor.numpy, lambda t: t.double().numpy()[::-1][::-1]])
def test_every_call_gives_the_bits_of_a_first_call(rows, form, shortcuts):
    fitted = model(network(0.5, batch_norm=True), metrics=["accuracy", "f1"])
    methods = ["predict", "predict_proba", "predict_classes"]
    kept = []
    for start in range(CALLS):
        x, labels, new = form(X[start : start + rows]), y[start : start + rows], copy.deepcopy(fitted)
        kept += [(getattr(fitted, method)(x), getattr(new, method)(x)) for method in methods]
        assert fitted.evaluate((x, labels)) == new.evaluate((x, labels))
        assert all(layer.training for layer in fitted.module.modules()) and torch.is_grad_enabled()
    assert all(type(found) is type(x) and (found == expected).all() for found, expected in kept)
    assert shortcuts["replayed evaluations"] >= 2 * CALLS and not shortcuts["failed checks"]


CHANGES = {
    "training": lambda m: fit(m, (X, y)),
    "weights in place": lambda m: m.module[0].weight.data.neg_(),
    "new weights": lambda m: setattr(m.module[0], "weight", nn.Parameter(torch.ones(8, 5))),
    "dtype": lambda m: m.module.double(),
    "layer": lambda m: m.module.__setitem__(1, nn.Tanh()),
    "new layer in training mode": lambda m: m.module.append(nn.Sequential(nn.Dropout(0.9), nn.Linear(3, 3))),
    "hook": lambda m: m.module.register_forward_hook(lambda layer, x, output: -output),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_calls_takes_effect(change, shortcuts):
    fitted = model(lr=0.1)
    for _ in range(CALLS):
        before = fitted.predict(X[:8]), fitted.evaluate((X[:8], y[:8]))
    assert shortcuts["replayed evaluations"] >= 4
    change(fitted)
    expected = bare(fitted.module, X[:8])
    for _ in range(CALLS):
        torch.testing.assert_close(fitted.predict(X[:8]), expected)
        assert fitted.evaluate((X[:8], y[:8]))["loss"] == pytest.approx(F.cross_entropy(expected, y[:8]).item())
    assert expected.dtype != before[0].dtype or not torch.allclose(expected, before[0])


@pytest.mark.parametrize(
    ("x", "labels", "error"),
    [
        (X[:8].index_fill(0, torch.tensor([3]), torch.nan), y[:8], "nan at row 3"),
        (X[:8], y[:8] + 5, "got label"),
        (X[:8], y[:8] - 5, "got label"),
        (X[:8], torch.full((8,), -100), "only ignored labels"),
    ],
)
def test_bad_values_are_refused_as_on_a_first_call(x, labels, error):
    fitted = model()
    for _ in range(CALLS):
        good = fitted.evaluate((X[:8], y[:8]))
    with pytest.raises(ValueError, match=error):
        fitted.evaluate((x, labels))
    assert fitted.evaluate((X[:8], y[:8])) == good


def test_bad_targets_that_torch_would_accept_are_refused_too():
    fitted, targets = model(loss="bce_with_logits"), F.one_hot(y[:8], 3).float()
    for _ in range(CALLS):
        fitted.evaluate((X[:8], targets))
    with pytest.raises(ValueError, match="0"):
        fitted.evaluate((X[:8], targets * 2))
    padded = y[:8].index_fill(0, torch.tensor([0]), -100)
    fitted = model(metrics=["accuracy"])
    for _ in range(CALLS):
        fitted.evaluate((X[:8], y[:8]))
    assert fitted.evaluate((X[:8], padded)) == pytest.approx(model(metrics=["accuracy"]).evaluate((X[1:8], y[1:8])))


def test_the_users_array_is_neither_changed_nor_kept():
    def forward(self, x):
        x += 1
        return x

    fitted, x = model(with_forward(forward)), np.zeros((4, 5), np.float32)
    assert all((fitted.predict(x) == 1).all() for _ in range(CALLS)) and not x.any()
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_threads_may_share_a_model_and_a_copy_starts_afresh():
    fitted, rows = model(network(0.5, batch_norm=True)), X.split(3)
    fitted.module[0].register_forward_hook(lambda *_: time.sleep(1e-5))  # lets another thread in
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(fitted.predict, rows * 5))
    torch.testing.assert_close(torch.cat(found), bare(fitted.module, X).repeat(5, 1))
    fitted.module[0]._forward_hooks.clear()
    assert fitted.module.training and not fitted.module[1].num_batches_tracked
    assert torch.equal(pickle.loads(pickle.dumps(fitted)).predict(rows[0]), found[0])


def test_a_metric_may_call_the_model_again():
    fitted = model(metrics={"inner": lambda output, target: fitted.predict(X[:8]).sum()})
    assert all(fitted.evaluate((X[:8], y[:8]))["inner"] == bare(fitted.module, X[:8]).sum() for _ in range(CALLS))


def test_inference_mode_and_autocast_may_come_and_go():
    fitted = model()
    for _ in range(CALLS):
        plain = fitted.predict(X[:8])
    with torch.inference_mode():
        assert all(torch.equal(fitted.predict(X[:8]), plain) for _ in range(CALLS))
    with torch.autocast("cpu"):
        assert fitted.predict(X[:8]).dtype is torch.bfloat16
    assert torch.equal(fitted.predict(X[:8]), plain)
