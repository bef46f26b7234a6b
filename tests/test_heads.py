"""A loss, a weight and metrics for each output."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import pandas as pd
import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from support import Interrupt, assert_same_weights, by_hand, classes, fit, model
from torch import nn
from torch.nn import functional as F

import fitkit

X, KINDS = classes(24)
PRICES = 3 * X[:, 3] + 1
TARGETS = {"kind": KINDS, "price": PRICES}
LOSSES = {"kind": "cross_entropy", "price": "mse"}
Named = namedtuple("Named", ["kind", "price"])


@dataclass
class Fields:
    kind: torch.Tensor
    price: torch.Tensor


class TwoHeads(nn.Module):
    def __init__(self, wrap=dict, width=1):
        super().__init__()
        torch.manual_seed(1)
        self.body, self.kind, self.price, self.wrap = nn.Linear(5, 8), nn.Linear(8, 3), nn.Linear(8, width), wrap

    def forward(self, x):
        hidden = self.body(x).relu()
        return self.wrap(kind=self.kind(hidden), price=self.price(hidden))


def as_tuple(kind, price):
    return kind, price


def two_heads(net=None, **options):
    options = {"loss_weights": {"price": 0.1}, "metrics": {"kind": ["accuracy"], "price": ["mae"]}, **options}
    return model(net or TwoHeads(), "sgd", options.pop("loss", LOSSES), lr=0.1, **options)


@pytest.mark.parametrize(
    ("wrap", "targets"),
    [(dict, TARGETS), (Named, TARGETS), (Fields, TARGETS), (dict, (KINDS, PRICES)), (dict, pd.DataFrame(TARGETS))],
)
def test_each_head_is_logged_and_the_loss_is_their_weighted_sum(wrap, targets):
    net = TwoHeads()
    out = net(X)
    kind, price = F.cross_entropy(out["kind"], KINDS), F.mse_loss(out["price"][:, 0], PRICES)
    (kind + 0.1 * price).backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    expected = {
        "loss": (kind + 0.1 * price).item(),
        "loss/kind": kind.item(),
        "loss/price": price.item(),
        "accuracy/kind": (out["kind"].argmax(1) == KINDS).float().mean().item(),
        "mae/price": F.l1_loss(out["price"][:, 0], PRICES).item(),
    }
    fitted = two_heads(TwoHeads(wrap))
    found = fitted.evaluate((X, targets), batch_size=5)
    assert list(found) == list(expected) and found == pytest.approx(expected)
    history = fit(fitted, (X, targets), (X, targets))
    assert list(history) == [*expected, *(f"val_{name}" for name in expected)]
    assert_same_weights(fitted, net)


@given(
    size=st.integers(1, 24),
    fast=st.booleans(),
    second=st.sampled_from(
        [
            "cross_entropy",
            lambda out, y: F.cross_entropy(out, y),
            lambda out, y: (F.cross_entropy(out, y, reduction="none") * (y >= 0)).sum() / (y >= 0).sum(),
            None,
        ]
    ),
)
def test_each_head_is_a_mean_over_its_own_labels_at_any_batch_size(size, fast, second):
    rare = KINDS.flip(0).where(torch.arange(24) % 7 == 3, -100)
    net = TwoHeads(as_tuple, width=3)
    loss = ["cross_entropy", second] if second else "cross_entropy"
    fitted = model(copy.deepcopy(net), "sgd", loss, lr=0.1, loss_weights=[1, 2], accumulate=24, fast=fast)
    history = fit(fitted, (X, (KINDS, rare)), (X, (KINDS, rare)), 3, batch_size=size)
    both = lambda out, y: F.cross_entropy(out[0], y) + 2 * F.cross_entropy(out[1], rare)  # noqa: E731
    expected = by_hand(net, torch.optim.SGD(net.parameters(), 0.1), [(X, KINDS)], 3, both)
    assert history["loss"] == pytest.approx(expected, rel=1e-5)
    assert history["val_loss"][:2] == pytest.approx(expected[1:], rel=1e-5)
    assert_same_weights(fitted, net)


def test_several_heads_are_replayed(shortcuts):
    def forward(self, x):
        return {"kind": self.kind(self.body(x)), "price": self.price(self.body(x))}

    targets = {"kind": KINDS.where(X[:, 4] > 0, -100), "price": PRICES}
    fast, plain = (two_heads(type("Net", (TwoHeads,), {"forward": forward})(), fast=f) for f in (True, False))
    histories = [fit(each, (X, targets), epochs=10, batch_size=2, seed=0).history for each in (fast, plain)]
    torch.testing.assert_close(*histories, rtol=1e-4, atol=1e-5)
    assert shortcuts["replayed steps"] > 100 and not shortcuts["failed checks"]


def test_an_output_may_have_no_loss_and_one_target_may_serve_several():
    net = TwoHeads(as_tuple, width=3)
    first, second = (F.cross_entropy(output, KINDS).item() for output in net(X))
    found = model(net, loss=["cross_entropy", None], metrics={1: ["perplexity"]}, outputs={1: "logits"})
    assert found.evaluate((X, KINDS)) == pytest.approx(
        {"loss": first, "loss/0": first, "perplexity/1": 2.718282**second}
    )
    found = model(net, loss=["cross_entropy"] * 2, loss_weights=[1, 0.4]).evaluate((X, KINDS))
    assert found["loss"] == pytest.approx(first + 0.4 * second)


def test_metrics_of_every_kind_find_their_outputs():
    def both(outputs, targets):
        return len(outputs) + len(targets)

    metrics = {"kind": {"hits": sk.accuracy_score}, "price": torchmetrics.MeanAbsoluteError(), "both": both}
    found = two_heads(metrics=metrics).evaluate((X, TARGETS))
    named = two_heads().evaluate((X, TARGETS))
    assert found["hits/kind"] == named["accuracy/kind"] and found["both"] == 4
    assert found["mean_absolute_error/price"] == pytest.approx(named["mae/price"])
    one_loss = lambda out, y: F.cross_entropy(out["kind"], y["kind"])  # noqa: E731
    found = model(TwoHeads(), loss=one_loss, metrics={"kind": ["accuracy"], "price": "mae"}).evaluate((X, TARGETS))
    assert found == pytest.approx({"loss": named["loss/kind"], **{n: named[n] for n in ("accuracy/kind", "mae/price")}})


@pytest.mark.parametrize("wrap", [dict, Named])
def test_predictions_read_each_output_as_its_loss_says_also_from_a_file(wrap):
    fitted, out = two_heads(TwoHeads(wrap)), TwoHeads()(X)
    fitted.save("model.pt")
    for each in (fitted, fitkit.Model(TwoHeads(wrap), "cpu").load("model.pt")):
        torch.testing.assert_close(each.predict_proba(X), wrap(kind=out["kind"].softmax(1), price=out["price"]))
        torch.testing.assert_close(each.predict_classes(X), wrap(kind=out["kind"].argmax(1), price=out["price"]))


def test_heads_can_be_watched_smoothed_plotted_and_resumed():
    def train(*callbacks, **options):
        fitted = two_heads(label_smoothing=0.1, metrics={"kind": [sk.matthews_corrcoef], "price": ["mae"]}, **options)
        stoppers = [fitkit.EarlyStopping(monitor="val_loss/kind"), fitkit.ReduceLROnPlateau(monitor="val_mae/price")]
        return fit(fitted, (X, TARGETS), 0.25, 4, [*stoppers, *callbacks], batch_size=4, seed=0)

    def die(batch, logs):
        if batch == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(fitkit.Checkpoint("run.pt", every_steps=1), fitkit.LambdaCallback(on_train_batch_begin=die), Interrupt(9))
    with pytest.raises(ValueError, match="loss_weights"):
        train(fitkit.Checkpoint("run.pt", resume=True), loss_weights={"price": 1})
    history = train(fitkit.Checkpoint("run.pt", resume=True))
    assert history.history == train().history
    assert {"loss", "loss/kind", "loss/price"} <= {axes.get_ylabel() for axes in history.plot(path="heads.png").axes}


@pytest.mark.parametrize(
    ("options", "targets", "message"),
    [
        ({"loss_weights": {"prize": 1}}, TARGETS, "'prize', but the outputs are 'kind', 'price'"),
        ({"loss_weights": [1]}, TARGETS, "each of the 2"),
        ({"loss_weights": {"price": -1}}, TARGETS, "at least 0"),
        ({"metrics": ["accuracy"]}, TARGETS, r"metrics=\{'price': \['mae'\]\}"),
        ({"metrics": {"prize": ["mae"]}}, TARGETS, "output 'prize'"),
        ({}, {"kind": KINDS}, "losses for the outputs 'kind', 'price'"),
        ({"loss": {"kind": "cross_entropy", "size": "mse"}, "loss_weights": None}, (KINDS, PRICES), "module returned"),
        (
            {"loss": ["cross_entropy", "mse"], "loss_weights": None, "metrics": None},
            (KINDS, PRICES),
            "for a tuple of outputs",
        ),
        ({"loss": lambda out, y: 0}, TARGETS, "one loss takes them all"),
        ({}, {"kind": KINDS + 1, "price": PRICES}, "label 3"),
    ],
)
def test_a_declaration_that_does_not_fit_is_refused_before_any_update(options, targets, message):
    net = TwoHeads()
    with pytest.raises(ValueError, match=message):
        fit(two_heads(net, **options), (X, targets))
    assert_same_weights(net, TwoHeads(), exactly=True)


def test_an_augment_that_masks_one_head_cannot_be_accumulated():
    def mask(batch):
        return batch._replace(y=batch.y | {"kind": batch.y["kind"].where(batch.x[:, 4] > 0, -100)})

    with pytest.raises(ValueError, match="prepare="):
        fit(two_heads(augment=mask, accumulate=2), (X, TARGETS), batch_size=12)
