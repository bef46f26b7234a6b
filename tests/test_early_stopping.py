import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Interrupt, Script, assert_same_weights, classes, fit, model, network, weights

from fitkit import EarlyStopping

DATA = classes(8)
NAN = math.nan
SLOW = [0.9, 0.7, 0.6, 0.5, 0.45, 0.4495, 0.42, 0.4195, 0.3, 0.2]


def run(values, name="val_loss", **options):
    fitted, script = model(network(batch_norm=True)), Script(values, name)
    # The stopper comes first in the list, and must still see what the script logs.
    history = fit(fitted, DATA, DATA, len(values), [EarlyStopping(name, **options), script])
    return fitted, script, history


@pytest.mark.parametrize(
    ("values", "options", "last", "best"),
    [
        ([1, 2, 3], {"patience": 5}, 3, 1),
        ([1, 2], {}, 2, 1),
        ([1, 2, 2, 2], {"patience": 2}, 3, 1),
        ([3, 2, 1], {"patience": 0}, 3, 3),
        ([1, 0.95, 0.96, 0.97], {"min_delta": 0.1, "patience": 2}, 3, 2),
        ([1, 0.94, 0.88, 0.82, 0.76], {"min_delta": 0.1, "patience": 2}, 5, 5),
        (SLOW, {"min_delta": 0.001, "patience": 2}, 10, 10),
        (SLOW, {"min_delta": 0.001, "patience": 2, "consecutive": False}, 8, 8),
        ([NAN, 0.5, 0.4], {"patience": 2}, 3, 3),
        ([0.5, 0.9, 0.6], {"name": "val_f1"}, 3, 2),
        ([0.5, 0.9, 0.6], {"name": "score", "mode": "max"}, 3, 2),
        ([1, 5, 4, 6, 7, 8], {"start_from_epoch": 2, "patience": 2}, 5, 3),
    ],
)
def test_when_it_stops_and_what_it_restores(values, options, last, best):
    fitted, script, history = run(values, **options)
    assert (history.epoch[-1], history.best_epoch) == (last, best)
    assert history.stop_reason == ("completed" if last == len(values) else "early_stopping")
    assert_same_weights(fitted, script.weights[best], exactly=True)


@given(
    values=st.lists(st.sampled_from([0, 0.25, 0.5, 0.75, 1, 1.25, NAN]), min_size=1, max_size=8),
    patience=st.integers(0, 3),
    min_delta=st.sampled_from([0, 0.25, 0.3]),
    consecutive=st.booleans(),
)
def test_it_agrees_with_a_ten_line_model(values, patience, min_delta, consecutive):
    best, best_epoch, last_good, bad = math.inf, None, math.inf, 0
    for epoch, value in enumerate(values, start=1):
        if value < (last_good if consecutive else best) - min_delta:
            last_good, bad = value, 0 if consecutive else bad
        else:
            bad += 1
        if value < best:
            best, best_epoch = value, epoch
        if bad >= max(patience, 1):
            break
    _, _, history = run(values, patience=patience, min_delta=min_delta, consecutive=consecutive)
    assert (len(history.epoch), history.best_epoch) == (epoch, best_epoch)


def test_without_restoring_it_keeps_the_last_weights():
    fitted, script, history = run([1, 2, 3], restore_best=False)
    assert history.best_epoch == 1
    assert_same_weights(fitted, script.weights[3], exactly=True)


@pytest.mark.parametrize(("error", "reason"), [(KeyboardInterrupt, "interrupted"), (RuntimeError, "error")])
def test_it_restores_however_the_fit_ends(error, reason):
    fitted, script = model(), Script([2, 1, 3, 4])
    with pytest.raises(error):
        fit(fitted, DATA, DATA, 4, [script, EarlyStopping(), Interrupt(4, error)])
    assert (fitted.history.stop_reason, fitted.history["val_loss"]) == (reason, [2, 1, 3])
    assert_same_weights(fitted, script.weights[2], exactly=True)
    assert fitted.optimizer.state_dict()["state"][0]["step"] == 3


def test_an_instance_starts_afresh_in_each_fit():
    stopper = EarlyStopping(patience=1)
    fit(model(), DATA, DATA, 3, [stopper, Script([0, 1, 2])])
    assert fit(model(), DATA, DATA, 3, [stopper, Script([9, 8, 7])]).best_epoch == 3


def test_patience_counts_validations():
    history = fit(model(lr=0.0), DATA, DATA, 20, [EarlyStopping(patience=2)], val_every=3, shuffle=False)
    assert [epoch for epoch, _ in history.points("val_loss")] == [3, 6, 9]
    assert history["val_loss"][:2] == [None, None]


def test_a_misspelt_name_lists_the_real_ones():
    with pytest.raises(ValueError, match=r"'val_los'.*'loss', 'val_loss'"):
        fit(model(), DATA, DATA, 3, [EarlyStopping("val_los")])


@pytest.mark.parametrize(
    ("val", "monitor", "message"), [(None, "val_loss", "no validation data"), (DATA, "val_odd", "mode=")]
)
def test_what_cannot_work_is_refused_before_training(val, monitor, message):
    fitted = model(metrics={"odd": lambda output, target: output.mean()})
    before = weights(fitted)
    with pytest.raises(ValueError, match=message):
        fit(fitted, DATA, val, 3, [EarlyStopping(monitor)])
    assert_same_weights(fitted, before, exactly=True)
