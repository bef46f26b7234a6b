"""Data that cannot be used gets an error that says what to do."""

import numpy as np
import pandas as pd
import pytest
from support import assert_same_weights, batches, classes, fit, model, with_forward
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import fitkit
from fitkit import Batch, split

X, y = classes(20)
ROWS = TensorDataset(X, y)
FRAME = pd.DataFrame(X.numpy(), columns=list("abcde"))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class OwnLoader(DataLoader):
    def __iter__(self):
        return super().__iter__()


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ((X, 3), {}, TypeError, "y must be an array with one entry per row, got 3"),
        ((np.array([{}] * 20), y), {}, TypeError, "x must hold numbers"),
        ((FRAME[[]], y), {}, ValueError, "no columns"),
        (Batch(X, y, (y + 1.0, y + 1.0)), {}, ValueError, "weight must be one array.*a tuple of 2"),
        (({"input": X}, y), {"val": (X, y)}, ValueError, "same inputs and targets as train"),
        (Subset(ROWS, []), {}, ValueError, "no rows"),
        (DataLoader(ROWS, 32, drop_last=True), {}, ValueError, "no batches"),
        (ROWS, {"collate_fn": "pad"}, TypeError, "collate_fn must be a function.*'pad'"),
        (Stream(), {"batch_size": "full"}, ValueError, "known length"),
        (OwnLoader(ROWS, 4), {"cache": True}, ValueError, "needs a plain DataLoader.*OwnLoader"),
        ([{"input": X[0], "label": 0}, {"label": 1}], {}, ValueError, "same keys"),
        ([{"input": X[0], "label": 0}, {}], {"shuffle": False}, ValueError, "same keys"),
        ([(X[0], 0), (X[1, :4], 1)], {}, ValueError, "cannot be stacked.*collate_fn"),
    ],
)
def test_data_that_cannot_be_batched(data, options, error, message):
    with pytest.raises(error, match=message):
        fit(model(), data, **options)


def test_a_loader_that_a_callback_leaves_without_a_full_batch():
    rows = Subset(ROWS, range(20))
    shrink = fitkit.LambdaCallback(on_epoch_end=lambda *_: setattr(rows, "indices", range(3)))
    with pytest.raises(ValueError, match="3 rows do not fill a batch of 8"):
        fit(model(), DataLoader(rows, 8, drop_last=True), epochs=2, callbacks=[shrink])


def test_prepare_must_return_the_batch():
    with pytest.raises(TypeError, match="prepare must return"):
        fit(model(prepare=lambda batch: None), ROWS)


def test_predict_needs_rows_and_one_output_for_each():
    with pytest.raises(ValueError, match="no batches"):
        model().predict(iter([]))
    with pytest.raises(ValueError, match=r"one entry per row, but 20 rows gave \[\(3,\)\]"):
        model(with_forward(lambda self, x: self.b(x).mean(0))).predict(X)


def test_too_few_rows_or_groups_to_split():
    with pytest.raises(ValueError, match="at least two rows"):
        split((X[:1], y[:1]), 0.5)
    with pytest.raises(ValueError, match="20 rows, with 1 different"):
        split((X, y), 0.5, groups=["same"] * 20)
    with pytest.raises(ValueError, match="3 rows are too few for 5 folds"):
        fitkit.cross_validate(model, (X[:3], y[:3]), folds=5, epochs=1, verbose=0)
    with pytest.raises(ValueError, match="5 different ones, got 2"):
        fitkit.cross_validate(model, (X, y), folds=5, groups=np.arange(20) % 2, epochs=1, verbose=0)


def preprocessing(preprocess=True):
    return fitkit.Model(nn.LazyLinear(3), "cpu", preprocess=preprocess).compile("adam", "cross_entropy")


@pytest.mark.parametrize(
    ("preprocess", "data", "error", "message"),
    [
        ("yes", (X, y), TypeError, "preprocess must be True, False or a dict.*'yes'"),
        (True, iter(batches(X, y, size=10)), TypeError, r"use up a generator. Pass list\(train\)"),
        (True, [(FRAME[:10], y[:10]), (FRAME[10:], y[10:])], TypeError, "comes in batches"),
        (True, (FRAME.assign(c=[[1, 2]] * 20), y), TypeError, "Column 'c' of x must hold one number or one text"),
        (True, (np.full((20, 2, 2), "a"), y), ValueError, r"rows and columns, got shape \(20, 2, 2\)"),
        (True, (FRAME.set_axis(list("abcda"), axis=1), y), ValueError, "several named 'a'"),
        ({"a": "drop"}, (FRAME[["a"]], y), ValueError, "no columns to train on"),
    ],
)
def test_data_that_cannot_be_preprocessed(preprocess, data, error, message):
    with pytest.raises(error, match=message):
        fit(preprocessing(preprocess), data)


def test_a_standardized_array_must_keep_its_width():
    fit(fitted := preprocessing(), (X, y))
    with pytest.raises(ValueError, match=r"2 axes and 5 columns.*\(20, 4\)"):
        fitted.predict(X[:, :4])


@pytest.mark.parametrize("names", ["abc", ["cat"], ["cat", "cat"], [0, 1]])
def test_classes_must_be_different_strings(names):
    with pytest.raises(ValueError, match="two or more different strings"):
        model().classes = names


def test_items_that_differ_in_shape_are_cached_one_by_one():
    rows = [(X[row].repeat(1 + row // 10), y[row]) for row in range(20)]
    short_rows, cached, plain = DataLoader(rows, 20, sampler=range(10)), model(), model()
    fit(cached, short_rows, cache=True), fit(plain, short_rows)
    assert_same_weights(cached, plain)


def test_an_array_of_text_gets_the_same_error_with_a_cache():
    with pytest.raises(ValueError, match="cannot be stacked into a batch"):
        fit(model(), [(np.array(["a", "b"]), 0)] * 4, cache=True)
