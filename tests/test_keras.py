"""Each habit from Keras gets an error that shows the call that works here.

`python tests/test_keras.py` writes the table of those habits into docs/keras.md.
"""

import copy
import re
from functools import partial

import numpy as np
import pytest
import torch
from support import ROOT, batches, by_hand, classes, fit, model, network
from torch import nn

import fitkit
from fitkit._utils.keras_names import HABITS

PAGE = ROOT / "docs" / "keras.md"
TABLE = re.compile(r"\| where \| in Keras \|.*?\n(?=\n)", re.DOTALL)
X, y = classes()
CASES = [(place, name, habit) for habit in HABITS for place in habit.places.split() for name in habit.names.split()]


def table():
    rows = ["| where | in Keras | in fitkit |", "| --- | --- | --- |"]
    for habit in HABITS:
        places = [
            place for place in habit.places.split() if place not in ("setting", "predict_proba", "predict_classes")
        ]
        form = {"loss": '`"{}"`', "metric": '`"{}"`', "keras": "`{}`", "hook": "`{}`"}.get(places[0], "`{}=`")
        where = ", ".join({"keras": "import"}.get(place, place) for place in places)
        ours = " ".join(filter(None, [f"`{habit.ours}`." if habit.ours else "Leave it out.", habit.note]))
        rows.append(f"| {where} | {', '.join(map(form.format, habit.names.split()))} | {ours} |")
    return "\n".join(rows) + "\n"


def as_in_keras(place, name):
    if place in ("loss", "metric"):
        return model(loss=name) if place == "loss" else model(metrics=[name])
    if place == "keras":
        return getattr(fitkit.callbacks, name)
    if place == "hook":
        return fit(model(), (X, y), callbacks=[type("Own", (fitkit.Callback,), {name: print})()])
    return (model().set if place == "setting" else getattr(model(), place, None) or getattr(fitkit, place))(**{name: 1})


@pytest.mark.parametrize(("place", "name", "habit"), CASES, ids=[f"{place} {name}" for place, name, _ in CASES])
def test_the_error_names_the_habit_and_shows_our_call(place, name, habit):
    with pytest.raises((TypeError, ValueError, AttributeError), match=name) as caught:
        as_in_keras(place, name)
    assert (habit.ours or habit.note) in str(caught.value)


@pytest.mark.parametrize("code", sorted({habit.ours for habit in HABITS if habit.ours}))
def test_each_call_that_an_error_shows_works(code):
    names = {"torch": torch, "nn": nn, "fitkit": fitkit, "model": model(), "X": X, "y": y, "X_val": X, "y_val": y}
    names |= {"loss": "cross_entropy", "net": network()}
    model().save("model.pt")
    assert eval(code, {**vars(fitkit.Callback), **names, "weights": torch.ones(len(y))}) is not None


def test_a_whole_call_from_keras_is_corrected_at_once_and_costs_nothing():
    fitted = model()
    with pytest.raises(TypeError, match=r"(?s)val=0\.2.*Batch\(X, y, weights\)"):
        fitted.fit(X, y, batch_size=8, epochs=3, validation_split=0.2, sample_weight=y)
    with pytest.raises(TypeError, match=re.escape("model.evaluate((X, y))")):
        fitted.evaluate(X, y)
    assert fitted.history is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: exec("from fitkit.callbacks import ModelCheckpoint"), "SaveBest"),
        (lambda: exec("from fitkit import ModelCheckpoint"), "SaveBest"),
        (lambda: fitkit.ModelCheckpoint, "SaveBest"),
        (lambda: fitkit.Nothing, "has no attribute 'Nothing'"),
        (lambda: fitkit.Schedule(learning_rate={2: 0.1}), "lr="),
        (lambda: fitkit.compare(model, (X, y), 0.2, {"learning_rate": [0.1]}, epochs=1), "lr="),
        (lambda: fitkit.LambdaCallback(on_batch_end=print), "on_train_batch_end"),
        (lambda: fitkit.Model(network()).compile("adam", "Binary_Crossentropy"), "bce_with_logits"),
    ],
)
def test_other_ways_to_the_same_names(call, message):
    with pytest.raises((TypeError, ValueError, AttributeError, ImportError), match=message):
        call()


def test_the_callbacks_are_also_where_keras_has_them():
    public = {
        name
        for name in fitkit.__all__
        if isinstance(kind := getattr(fitkit, name), type) and issubclass(kind, fitkit.Callback)
    }
    assert public == set(fitkit.callbacks.__all__) and fitkit.callbacks.EarlyStopping is fitkit.EarlyStopping
    assert not hasattr(fitkit, "ModelCheckpoint")


def test_the_manual_has_the_same_table():
    assert TABLE.findall(PAGE.read_text("utf-8")) == [table()]


def pinball(y_true, y_pred):
    return torch.maximum(0.9 * (y_true - y_pred), 0.1 * (y_pred - y_true)).mean()


class Pinball(nn.Module):
    def forward(self, y_true, y_pred):
        return pinball(y_true, y_pred)


@pytest.mark.parametrize("loss", [pinball, Pinball(), partial(pinball)])
def test_a_loss_of_y_true_and_y_pred_gets_the_targets_first(loss, shortcuts):
    net, data = nn.Linear(5, 1), (X, X[:, :1] ** 2)
    reference = copy.deepcopy(net)
    fit(model(net, "sgd", loss, lr=0.1), data, epochs=8, batch_size=10, shuffle=False)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    by_hand(reference, optimizer, batches(*data, size=10), 8, lambda output, target: pinball(target, output))
    torch.testing.assert_close(net.state_dict(), reference.state_dict())
    assert shortcuts["replayed steps"]


class Autoencoder(fitkit.Model):
    def __init__(self):
        super().__init__(nn.Linear(5, 2), "cpu")
        self.decoder = nn.Linear(2, 5)

    def compute_loss(self, batch):
        return (self.decoder(self.module(batch.x)) - batch.x).square().mean()


class WithOwnOptimizer(Autoencoder):
    def train_step(self, batch):
        (loss := self.compute_loss(batch)).backward()
        for optimizer in (self.optimizer, self.second):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return loss


def test_a_layer_that_is_an_attribute_of_the_model_must_be_frozen_or_have_an_optimizer():
    fitted = Autoencoder().compile("adam")
    with pytest.raises(ValueError, match=r"self\.decoder.*ModuleDict"):
        fit(fitted, X)
    fitted.decoder.requires_grad_(False)
    assert fit(fitted, X).stop_reason == "completed"
    own = WithOwnOptimizer().compile("adam")
    own.second = torch.optim.SGD(own.decoder.parameters())
    assert fit(own, X).stop_reason == "completed"


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_train_step_without_an_update_is_noticed_under_lazy_layers_too(epochs):
    class Idle(fitkit.Model):
        def train_step(self, batch):
            return self.compute_loss(batch)

    with pytest.raises(ValueError, match="No update was made"):
        fit(Idle(nn.LazyLinear(3), "cpu").compile("adam", "cross_entropy"), (X, y), epochs=epochs)
    busy = type("Busy", (fitkit.Model,), {"train_step": lambda self, batch: fitkit.Model.train_step(self, batch)})
    fit(busy(nn.LazyLinear(3), "cpu").compile("adam", "cross_entropy"), (X, y), epochs=epochs, batch_size="full")


class Recurrent(nn.Module):
    def __init__(self, layer, order):
        super().__init__()
        self.layer, self.order = layer, order

    def forward(self, x):
        return self.layer(x.unsqueeze(2).permute(self.order))[0].permute(self.order)[:, -1]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("batch_size", [5, 32, 1000])
def test_a_recurrent_layer_may_not_run_across_shuffled_rows(kind, batch_size):
    def train(layer, order, **options):
        return fit(model(Recurrent(layer, order)), (X, y), batch_size=batch_size, **options)

    if batch_size != X.shape[1]:  # or else the two axes cannot be told apart
        with pytest.raises(ValueError, match="batch_first=True"):
            train(kind(1, 3), (0, 1, 2))
    train(kind(1, 3, batch_first=True), (0, 1, 2))
    train(kind(1, 3), (1, 0, 2))
    train(kind(1, 3), (0, 1, 2), shuffle=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: model().fit(X, y, val=0.2), re.escape("model.fit((X, y))")),
        (lambda: fitkit.Schedule(lr=lambda epoch, lr: lr), "takes only the epoch"),
        (lambda: fit(model(), (X, y), 0.2, callbacks=[fitkit.SaveBest("at_{epoch:02d}.pt")]), "one file"),
        (lambda: fit(model(nn.Sequential(nn.LSTM(5, 4), nn.Linear(4, 3))), (X, y), shuffle=False), "returns a tuple"),
        (lambda: fit(model(nn.Embedding(2, 3)), (y, y)), "num_embeddings"),
        (lambda: fit(model(), (np.array([[1, 2], [3]], dtype=object), [0, 1])), "differ in length"),
    ],
)
def test_what_a_port_runs_into_next(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text("utf-8")), "utf-8")
