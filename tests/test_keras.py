"""Each habit from Keras gets an error that shows the call that works here.

`python tests/test_keras.py` writes the table of those habits into docs/keras.md.
"""

import re

import pytest
import torch
from support import ROOT, classes, fit, model, network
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


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text("utf-8")), "utf-8")
