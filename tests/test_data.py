import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Echo, assert_same_weights, batches, classes, fit, model, network, weights
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fitkit
from fitkit import Batch, split

X, y = classes(20)
FRAME = pd.DataFrame(X.numpy(), columns=list("abcde"))
LABELS = pd.Series(y.numpy(), name="kind")


def with_value(array, place, value):
    array = array.clone()
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X, y), {}, ValueError, r"fit\(\(X, y\)\)"),
        (((X, y, y),), {}, ValueError, "ambiguous"),
        (((X, y[:9]),), {}, ValueError, "x has 20, y has 9"),
        (((X[:0], y[:0]),), {}, ValueError, "empty"),
        (([],), {}, ValueError, "empty"),
        ((iter([]),), {}, ValueError, "empty"),
        ((None,), {}, TypeError, "Data must be"),
        (((X, y + 1),), {"batch_size": 2}, ValueError, "3 outputs.*label 3"),
        (((X, y), (X, y - 1)), {}, ValueError, "label -1"),
        ((batches(X, with_value(y, -1, 5), size=4),), {}, ValueError, "label 5"),
        (((X, y + 0.5),), {}, ValueError, "whole numbers"),
        (((with_value(X, (7, 2), torch.nan), y),), {}, ValueError, "nan at row 7, column 2"),
        (((X, y), (with_value(X, (3, 0), torch.inf), y)), {}, ValueError, "inf at row 3"),
        (((with_value(X.double(), (1, 1), 1e300), y),), {}, ValueError, "finite as torch.float32"),
        (((FRAME.assign(c=FRAME.c.where(FRAME.index != 4)), y),), {}, ValueError, "row 4, column 'c'"),
        (((np.ma.masked_greater(X.numpy(), 1), y),), {}, ValueError, "nan"),
        ((batches(with_value(X, -1, torch.nan), y, size=4),), {}, ValueError, "nan"),
        (((FRAME, LABELS[::-1]),), {}, ValueError, "index of y differs"),
        (((FRAME.assign(c="red"), y),), {}, TypeError, "'c'.*preprocess=True"),
        (((X, ["cat"] * 20),), {}, ValueError, "'cat'"),
        ((([[1.0, 2.0], [1.0]], [0, 1]),), {}, ValueError, "one shape"),
        (((X[:, :4], y),), {}, ValueError, r"shape \(20, 4\)"),
        (((X, y), (X[:, :4], y)), {}, ValueError, r"\(5,\) in train, but \(4,\)"),
        (((X.long(), y),), {}, ValueError, r"x.float\(\)"),
        ((Batch(X, y, -X[:, 0].abs()),), {}, ValueError, "0 or more"),
        ((iter(batches(X, y, size=10)),), {"epochs": 2}, ValueError, "empty after one pass"),
        (((X, y), iter(batches(X, y, size=10))), {"epochs": 2}, ValueError, "val is read more"),
        (((X, y), 1.5), {}, ValueError, "fraction"),
        ((DataLoader(TensorDataset(X, y)), 0.2), {}, TypeError, "Pass its dataset"),
        ((batches(X, y, size=4), 0.2), {}, TypeError, "list of batches"),
        (((FRAME.set_index(pd.date_range("2020", periods=20)), y), 0.2), {}, ValueError, "by='tail'"),
        (((X, y),), {"epochs": 0}, ValueError, "epochs"),
        (((X, y),), {"epochs": 1.5}, TypeError, "epochs"),
        (((X, y),), {"batch_size": 0}, ValueError, "batch_size"),
        (((X, y),), {"callbacks": [fitkit.EarlyStopping]}, TypeError, "instances"),
        (((X, y),), {"class_weight": {3: 2.0}}, ValueError, "class 3"),
        (((X, y), (X, y)), {"val_every": 2}, ValueError, "never validates"),
    ],
)
def test_bad_input_gets_a_clear_error_and_costs_nothing(arguments, options, error, message):
    fitted = model(network(batch_norm=True))
    history = fit(fitted, (X, y))
    before = weights(fitted)
    with pytest.raises(error, match=message):
        fit(fitted, *arguments, **options)
    assert_same_weights(fitted, before, exactly=True)
    assert fitted.history is history
    assert fit(fitted, (X, y)).stop_reason == "completed"


def test_a_custom_loss_also_explains_the_keras_habit():
    with pytest.raises(ValueError, match=r"fit\(\(X, y\)\)"):
        fit(model(loss=lambda output, target: (output - target).mean()), X, X[:, :3])


def test_an_iterable_that_runs_dry_is_an_error():
    class Once:
        batches = iter(batches(X, y, size=10))

        def __iter__(self):
            return self.batches

    with pytest.raises(ValueError, match="empty on pass 2"):
        fit(model(), Once(), epochs=2)


def test_missing_values_can_be_let_through():
    masked = lambda output, target: (output - target.nan_to_num()).square().mean()  # noqa: E731
    history = fit(model(loss=masked), (X, with_value(X[:, :3], 0, torch.nan)), check_finite=False)
    assert history["loss"][0] > 0


@pytest.mark.parametrize("form", [lambda *a: a, TensorDataset, lambda *a: DataLoader(list(zip(*a, strict=True)), 2)])
@pytest.mark.parametrize(("batch_norm", "expected"), [(True, [2, 3]), (False, [2, 2, 1])])
def test_a_lone_last_row_joins_the_batch_before_only_for_batch_norm(form, batch_norm, expected):
    net, sizes = network(batch_norm=batch_norm), []
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    fit(model(net), form(X[:5], y[:5]), batch_size=2)
    assert sizes == expected


def test_integers_become_floats_unless_they_are_tensors_or_meet_an_embedding():
    pixels = np.array([[0], [255]], dtype=np.uint8)
    assert fitkit.Model(Echo()).predict(pixels).tolist() == [[0.0], [255.0]]
    assert fitkit.Model(nn.Identity()).predict(torch.tensor(pixels)).dtype == torch.uint8
    assert fitkit.Model(nn.Embedding(256, 2)).predict(pixels).shape == (2, 1, 2)
    assert fitkit.Model(Echo().double(), "cpu").predict(X.numpy()).dtype == np.float64


@pytest.mark.parametrize("size", [4, "full"])
@pytest.mark.parametrize("form", [lambda *a: a, lambda a, b: (a.numpy(), b), lambda *a: batches(*a, size=4)])
def test_a_module_that_writes_to_its_input_never_reaches_the_users_arrays(form, size):
    class Doubling(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2))

    mine = X.clone()
    data = form(mine, y)
    history = fit(model(Doubling(5, 3), lr=0.0), data, data, epochs=4, batch_size=size, shuffle=False)
    assert torch.equal(mine, X)
    assert history["loss"] + history["val_loss"] == pytest.approx([history["loss"][0]] * 8)


def test_a_large_array_is_never_copied_whole():
    large = np.zeros((40_000, 500))
    large.flags.writeable = False  # keeps the work in NumPy, which tracemalloc can see
    fitted, labels = model(network(inputs=500)), np.arange(40_000) % 3
    tracemalloc.start()
    fit(fitted, (large, labels), 0.2, batch_size=512)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1e6 < peak < 0.15 * large.nbytes


def test_frames_are_matched_by_column_name():
    fitted = model()
    fit(fitted, (FRAME, LABELS))
    backwards = FRAME[FRAME.columns[::-1]]
    np.testing.assert_array_equal(fitted.predict(backwards), fitted.predict(FRAME))
    assert fitted.evaluate((backwards, LABELS)) == fitted.evaluate((X, y))
    for inputs in ((backwards,), {"input": backwards}):
        np.testing.assert_array_equal(fitted.predict(inputs), fitted.predict(FRAME))
    with pytest.raises(ValueError, match=r"Missing: 'a'.*Unexpected: 'z'"):
        fitted.predict(FRAME.rename(columns={"a": "z"}))


@pytest.mark.parametrize("rows", [1, 20, 9000])
def test_predictions_come_in_order_and_in_the_kind_of_the_input(rows):
    fitted, (inputs, labels) = model(network(0.5)), classes(rows)
    expected = fitted.module.eval()(inputs).detach()
    fitted.module.train()
    for data in (inputs, TensorDataset(inputs, labels), DataLoader(inputs, 7), batches(inputs, labels, size=16)):
        torch.testing.assert_close(fitted.predict(data), expected)
    for data in (inputs.numpy(), inputs.tolist(), pd.DataFrame(inputs.numpy())):
        assert isinstance(fitted.predict(data), np.ndarray)
        np.testing.assert_allclose(fitted.predict_proba(data), expected.softmax(1), atol=1e-6)
    assert torch.equal(fitted.predict_classes(inputs), expected.argmax(1))
    assert fitted.module.training


def test_rows_are_never_taken_for_features():
    fitted = model(nn.Linear(5, 5))
    np.testing.assert_array_equal(fitted.predict(list(X.numpy())), fitted.predict(X))
    with pytest.raises(ValueError, match=r"x\[None\]"):
        fitted.predict(X[0])
    assert model(nn.Linear(1, 2)).predict(FRAME.a).shape == (20, 2)


def test_batches_of_different_lengths_give_a_list_of_rows():
    fitted, data = model(), [torch.randn(2, 4, 5), torch.randn(1, 6, 5)]
    expected = [row for x in data for row in fitted.module(x).argmax(2)]
    torch.testing.assert_close(fitted.predict_classes(data), expected)


def test_the_loss_says_what_the_outputs_are():
    outputs = torch.tensor([[0.3], [0.7]])
    assert model(Echo(), loss="bce").predict_classes(outputs).tolist() == [0, 1]
    assert model(Echo(), loss="bce_with_logits").predict_classes(outputs).tolist() == [1, 1]
    torch.testing.assert_close(model(Echo(), loss="nll").predict_proba(X.log_softmax(1)), X.softmax(1))
    with pytest.raises(ValueError, match="outputs='logits'"):
        model(Echo(), loss=lambda output, target: output).predict_proba(outputs)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"drop_last": True}])
def test_predict_refuses_a_loader_that_loses_the_order(options):
    with pytest.raises(ValueError, match="one output per row"):
        model().predict(DataLoader(X, 8, **options))


def test_a_rare_class_is_on_both_sides():
    (_, train), (_, val) = split((X[:10], [0] * 8 + [1] * 2), 0.5)
    assert train == val == [0, 0, 0, 0, 1]


@given(counts=st.lists(st.integers(3, 30), min_size=1, max_size=5), percent=st.integers(10, 90), seed=st.integers(0, 9))
def test_a_split_loses_no_row_and_gives_each_class_its_share(counts, percent, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    (train, _), (val, val_labels) = split((np.arange(len(labels)), labels), percent / 100, seed=seed)
    assert sorted([*train, *val]) == list(range(len(labels)))
    shares = np.array(counts) * len(val) / len(labels)
    assert np.abs(np.bincount(val_labels, minlength=len(counts)) - shares).max() <= 1
    assert abs(len(val) - len(labels) * percent / 100) <= 1


def test_splits_by_group_and_by_tail_keep_the_form_of_the_data():
    groups = np.arange(20) % 5
    train, val = split(Batch(FRAME, LABELS, groups), 0.4, groups=groups)
    assert len(val.x) == 8 and not set(train.weight) & set(val.weight)
    assert val.x.index.equals(val.y.index)
    train, val = split({"x": X}, 0.25, by="tail")
    assert torch.equal(train["x"], X[:15]) and torch.equal(val["x"], X[15:])


def test_a_fraction_is_short_for_split_whatever_the_seed():
    first, second = model(), model()
    by_fraction = fit(first, (X, y), 0.3, epochs=2, batch_size=4, seed=5)
    assert by_fraction.history == fit(second, *split((X, y), 0.3), epochs=2, batch_size=4, seed=5).history


def test_a_tail_of_groups_never_trains_on_later_rows():
    visits = np.arange(40) // 4
    visits[[30, 33]] = visits[[33, 30]]
    visits[-1] = 0  # the first group returns at the very end
    train, val = split(np.arange(40), 0.2, by="tail", groups=visits)
    assert train.tolist() == list(range(30)) and set(visits[val]) == {8, 9}
    train, val = split(np.arange(40), 0.2, by="tail", groups=np.arange(40) // 4)
    assert [*train, *val] == list(range(40)) and len(val) == 8
    with pytest.raises(ValueError, match="side by side"):
        split(np.arange(40), 0.2, by="tail", groups=np.arange(40) % 5)
