"""Rows, frames and loaders as people bring them, and splits of them."""

import itertools
import shutil

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from support import ROOT, Echo, classes, fit, model, network, python, with_forward
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset, TensorDataset

import fitkit
from fitkit import Batch, split
from fitkit.sklearn import Regressor

X, y = classes(40)
COLUMNS = dict(zip("abcde", X.T.numpy(), strict=True))
LIBRARIES = [pd.DataFrame, pl.DataFrame, pa.table]
RECORDS = [{"input": x.tolist(), "label": int(label), "text": "unused"} for x, label in zip(X, y, strict=True)]


@pytest.mark.parametrize("later", LIBRARIES)
@pytest.mark.parametrize("first", LIBRARIES)
def test_frames_of_any_library_are_matched_by_name(first, later):
    columns = COLUMNS | {"c": (X[:, 2] > 0).numpy(), "d": y.numpy()}
    values = np.column_stack(list(columns.values()))
    fitted, expected = model(), model()
    fit(fitted, (first(columns), y), 0.2, seed=0)
    fit(expected, (values, y), 0.2, seed=0)
    backwards = later(dict(reversed(columns.items())))
    np.testing.assert_array_equal(fitted.predict(backwards), expected.predict(values))
    assert fitted.evaluate([(backwards, y)]) == pytest.approx(expected.evaluate((values, y)))
    assert type(split((backwards, y), 0.2)[1][0]) is type(backwards)
    with pytest.raises(ValueError, match=r"Missing: 'a'.*Unexpected: 'z'"):
        fitted.predict(later({name.replace("a", "z"): column for name, column in columns.items()}))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("column", "error", "message"),
    [
        ([None] + [1] * 39, ValueError, "row 0, column 'c'"),
        ([None] + [True] * 39, ValueError, "row 0, column 'c'"),
        (["red"] * 40, TypeError, "Column 'c'"),
        (np.arange(40).astype("datetime64[ms]"), TypeError, "Column 'c'"),
    ],
)
def test_a_bad_column_is_named_in_any_library(library, column, error, message):
    with pytest.raises(error, match=message):
        fit(model(), (library(COLUMNS | {"c": column}), y))


def test_a_table_whose_names_cannot_be_read_is_refused():
    with pytest.raises(TypeError, match="RecordBatch cannot be read by name"):
        model().predict(pa.record_batch(COLUMNS))


def test_a_lazy_frame_must_be_collected():
    for data in (pl.LazyFrame(COLUMNS), (pl.LazyFrame(COLUMNS), y)):
        with pytest.raises(TypeError, match="Collect it"):
            model(loss=lambda output, target: output.sum()).evaluate(data)


@pytest.mark.parametrize("form", [*LIBRARIES, lambda c: np.column_stack([*c.values()]), lambda c: [pd.DataFrame(c)]])
def test_ids_that_a_float_would_merge_are_refused(form):
    net = with_forward(lambda self, x: self.table(x[:, 0].long() % 7), table=nn.Embedding(7, 2))
    ids, fitted = np.arange(3), model(net)
    with pytest.raises(ValueError, match=r"Column ('id'|0) of x.*cannot keep apart"):
        fitted.predict(form({"id": ids + 200_000_000, "size": ids / 3}))
    assert len(np.unique(fitted.predict(form({"id": ids + 2_000_000, "size": ids / 3 + 1e9})), axis=0)) == 3


class Rows:
    """Has only what a DataLoader needs."""

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row], y[row]


ROW_FORMS = {
    "dicts of lists": lambda: RECORDS,
    "dicts of tensors": lambda: [{"input": x, "labels": label} for x, label in zip(X, y, strict=True)],
    "dicts of arrays": lambda: [{"input": x, "labels": label} for x, label in zip(X.numpy(), y.numpy(), strict=True)],
    "hugging face": lambda: datasets.Dataset.from_list(RECORDS),
    "hugging face as tensors": lambda: datasets.Dataset.from_list(RECORDS).with_format("torch"),
    "tensor dataset": lambda: TensorDataset(X, y),
    "subset": lambda: Subset(TensorDataset(X.flip(0), y.flip(0)), range(39, -1, -1)),
    "pairs": lambda: list(zip(X, y, strict=True)),
    "with targets": lambda: type("Images", (Rows,), {"targets": y.tolist()})(),
}


@pytest.mark.parametrize("make", ROW_FORMS.values(), ids=ROW_FORMS)
def test_rows_in_any_form_train_split_and_predict_as_arrays_do(make):
    fitted, by_split, expected = model(), model(), model()
    options = {"epochs": 2, "batch_size": 8, "seed": 0}
    history = fit(expected, (X, y), 0.25, **options).history
    torch.testing.assert_close(fit(fitted, make(), 0.25, **options).history, history)
    torch.testing.assert_close(fit(by_split, *split(make(), 0.25), **options).history, history)
    assert fitted.evaluate(make()) == pytest.approx(expected.evaluate((X, y)))
    torch.testing.assert_close(fitted.predict(make()), expected.predict(X))


def test_a_dataset_is_split_alike_in_every_process():
    code = "import fitkit, test_datasets; print(fitkit.split(test_datasets.Rows(), 0.2)[1].indices)"
    state = torch.get_rng_state()
    train, val = split(Rows(), 0.2)
    assert python("-c", code).stdout.strip() == str(val.indices) and torch.equal(state, torch.get_rng_state())
    assert sorted(train.indices + val.indices) == list(range(40)) and len(val) == 8


def pad(rows):
    words = pad_sequence([torch.tensor(row["words"]) for row in rows], batch_first=True)
    return words, torch.tensor([row["label"] for row in rows])


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list])
def test_a_collate_fn_makes_the_batches(form):
    rows = [{"words": list(range(1, 2 + row % 5)), "label": row % 3} for row in range(20)]
    fitted, expected = (model(nn.Sequential(nn.EmbeddingBag(7, 5, padding_idx=0), network())) for _ in range(2))
    expected.module.load_state_dict(fitted.module.state_dict())
    with pytest.raises(ValueError, match=r"'words'.*collate_fn"):
        fit(fitted, form(rows))
    train, val = (DataLoader(part, 4, collate_fn=pad) for part in split(rows, 0.2))
    history = fit(fitted, form(rows), 0.2, batch_size=4, shuffle=False, collate_fn=pad)
    assert history.history == fit(expected, train, val).history
    assert fitted.predict_classes(form(rows), collate_fn=pad).shape == (20,)


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ((X, y), {"collate_fn": pad}, ValueError, "is arrays"),
        (DataLoader(Rows()), {"collate_fn": pad}, ValueError, "its own batches"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)), {}, TypeError, r"data\['train'\]"),
        ([row | {"id": 1} for row in RECORDS], {}, TypeError, r"'id'.*prepare="),
        ([row | {"label": "cat"} for row in RECORDS], {}, TypeError, "'cat'"),
        ([*RECORDS[:3], RECORDS[3] | {"label": None}], {}, ValueError, "'label' has a missing value"),
        (datasets.Dataset.from_list(RECORDS).to_iterable_dataset(), {"val": 0.2}, TypeError, "with a length"),
    ],
)
def test_rows_that_cannot_be_read_get_a_clear_error(data, options, error, message):
    with pytest.raises(error, match=message):
        fit(model(), data, **options)


@pytest.mark.parametrize("form", [lambda data: data, lambda data: DataLoader(data, 8), lambda d: [*DataLoader(d, 8)]])
def test_prepare_turns_what_a_loader_yields_into_a_batch(form):
    calls, weight = [], X[:, 4].abs()
    fitted = model(prepare=lambda batch: calls.append(1) or Batch(batch[2] / 2, batch[0], batch[1]))
    data, expected = form(TensorDataset(y, weight, 2 * X)), model()
    options = {"epochs": 2, "batch_size": 8, "shuffle": False}
    history = fit(expected, Batch(X, y, weight), Batch(X, y, weight), **options).history
    torch.testing.assert_close(fit(fitted, data, data, **options).history, history)
    assert len(calls) == 20
    torch.testing.assert_close(fitted.predict(data), expected.predict(X))
    torch.testing.assert_close(fitted.predict(X), expected.predict(X))
    with pytest.raises(ValueError, match="would not be applied"):
        fit(fitted, data, (X, y))


@pytest.mark.parametrize("as_loader", [False, True])
@pytest.mark.parametrize("others", [{}, {"mask": lambda rows: rows > -1}])
def test_a_dict_whose_first_entry_is_not_per_row(as_loader, others):
    def collate(rows):
        rows = torch.tensor(rows)
        return {"table": torch.ones(7, 2), "errors": rows, **{name: make(rows) for name, make in others.items()}}

    data = DataLoader([0.0, 0.0, 9.0], 2, collate_fn=collate)
    data = data if as_loader else list(data)
    mean = with_forward(lambda self, table, errors, mask=None: errors.mean() + 0 * self.b.bias[0])
    assert model(mean, loss=None).evaluate(data) == {"loss": 3}
    assert model(with_forward(lambda self, table, errors, mask=None: errors)).predict(data).tolist() == [0, 0, 9]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ERRORS)


ERRORS = TensorDataset(torch.tensor([0.0, 0.0, 9.0]), torch.zeros(3))


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(ERRORS, 2, drop_last=True),
        DataLoader(ERRORS, 4, drop_last=True, shuffle=True),
        DataLoader(ERRORS, batch_sampler=BatchSampler(range(3), 2, drop_last=True)),
        DataLoader(Stream(), 2, drop_last=True),
    ],
)
def test_evaluation_drops_no_row(loader):
    fitted = model(Echo(), loss="mae", lr=0.0)
    assert fitted.evaluate(loader) == {"loss": 3} and fit(fitted, ERRORS, loader)["val_loss"] == [3]


def test_a_loader_of_the_users_that_drops_rows_is_refused():
    own = type("Own", (DataLoader,), {"__iter__": lambda self: DataLoader.__iter__(self)})
    with pytest.raises(ValueError, match="drop_last=False"):
        model(Echo(), loss="mae").evaluate(own(ERRORS, 2, drop_last=True))
    with pytest.raises(ValueError, match="drop_last=False"):
        model(Echo(), loss="mae").evaluate(DataLoader(ERRORS, None, sampler=BatchSampler(range(3), 2, True)))


def prices():
    """Most are round and repeated. The highest occur once each."""
    return np.concatenate([np.repeat([100, 150, 200, 250], 20), 1000 + 37 * np.arange(20)])


@pytest.mark.parametrize("dtype", [int, float])
def test_whole_number_prices_get_a_fair_sample(dtype):
    values = prices().astype(dtype)
    held_out = np.concatenate([split((np.arange(100), values), 0.2, seed=seed)[1][1] for seed in range(100)])
    assert held_out.mean() == pytest.approx(values.mean(), rel=0.05) and held_out.max() == values.max()


def test_the_loss_says_whether_whole_numbers_are_classes():
    counts = np.concatenate([np.arange(80) % 4, 4 + np.arange(20)])
    worst = {"worst": lambda output, target: target.max()}
    for loss in ("mse", lambda out, y: (out - y).abs().mean()):
        fitted = model(network(outputs=1), loss=loss, metrics=worst)
        assert fit(fitted, (classes(100)[0], counts), 0.2)["val_worst"][0] > 3
    assert fit(model(network(outputs=24), metrics=worst), (classes(100)[0], counts), 0.2)["val_worst"] == [3]


@pytest.mark.parametrize("labels", [[0, 1] * 9 + [2, 3], [10, 20] * 9 + [20, 99], ["a", "b"] * 9 + ["c", "d"]])
def test_the_only_row_of_a_class_stays_in_training(labels):
    assert all(labels[-1] not in split((X[:20], labels), 0.3, seed=seed)[1][1] for seed in range(20))


def train_on_prices(*data, epochs):
    fitted = model(
        network(outputs=1), loss="mae", lr=0.1, metrics={"mean": lambda output, target: target.double().mean()}
    )
    return fit(fitted, *data, epochs=epochs, callbacks=[fitkit.Checkpoint("prices.pt", resume=True)], seed=0)


def test_a_version_1_run_goes_on_with_the_rows_that_it_held_out():
    """`prices.pt` holds two epochs of `train_on_prices`."""
    shutil.copy(ROOT / "tests" / "fixtures" / "v1" / "prices.pt", ".")
    data = classes(100)[0], prices()
    with pytest.raises(ValueError, match="the fraction as val"):
        train_on_prices(*split(data, 0.2), epochs=3)
    for epochs in (3, 4):
        assert train_on_prices(data, 0.2, epochs=epochs)["val_mean"] == [175] * epochs


class Windows(Rows):
    def __getitem__(self, row):
        return SERIES[row : row + 5, 0], 0


SERIES = np.random.default_rng(0).normal(size=(300, 2)).cumsum(0)
WINDOWS = {
    "flat": sliding_window_view(SERIES[:, 0], 12),
    "newest first": sliding_window_view(SERIES[:, 0], 12)[:, ::-1],
    "time second": sliding_window_view(SERIES, 12, axis=0).transpose(0, 2, 1),
    "time last": torch.tensor(SERIES).unfold(0, 12, 1),
    "half overlap": sliding_window_view(SERIES[:, 0], 12)[::6],
    "flattened": sliding_window_view(SERIES, 12, axis=0).transpose(0, 2, 1).reshape(-1, 24),
    "tokens": sliding_window_view(np.random.default_rng(0).integers(4, size=200), 16),
    "a frame of lags": pl.DataFrame(sliding_window_view(SERIES[:, 0], 3).copy()),
    "lags and a weekday": np.c_[sliding_window_view(SERIES[:, 0], 10), np.arange(291) % 7],
    "one series after another": sliding_window_view(SERIES, 5, axis=0).reshape(-1, 10),
    "standardized": sliding_window_view(SERIES[:, 0], 10) * np.arange(1, 11) + np.arange(10),
    "many short series": sliding_window_view(SERIES.reshape(50, 12), 6, axis=1).reshape(-1, 6),
}


@pytest.mark.parametrize("windows", [*WINDOWS.values(), Windows()], ids=[*WINDOWS, "dataset"])
def test_overlapping_windows_are_not_split_at_random_unless_asked(windows):
    data = windows if isinstance(windows, Windows) else (windows, np.zeros(len(windows)))
    with pytest.raises(ValueError, match=r"overlapping windows.*by='tail'"):
        fit(model(), data, 0.2)
    for by in ("random", "tail"):
        assert len(split(data, 0.2, by=by)) == 2


def shuffled(rows):
    return [rows[place] for place in np.random.default_rng(1).permutation(len(rows))]


RANDOM = np.random.default_rng(2)
LONG = RANDOM.normal(size=20_000)
RAGGED = [LONG[start : start + RANDOM.integers(5, 30)] for start in range(300)]
HIDDEN_WINDOWS = {
    **{name: np.array(shuffled(np.asarray(rows))) for name, rows in WINDOWS.items() if name != "standardized"},
    "a long series": RANDOM.permutation(sliding_window_view(LONG, 8)[::4]),
    "random starts": sliding_window_view(LONG[:2000], 32)[RANDOM.integers(1900, size=500)],
    "mostly zeros": sliding_window_view(LONG[:1000] * (RANDOM.random(1000) < 0.1), 48),
    "ragged": RAGGED,
    "ragged and shuffled": shuffled([torch.tensor(np.c_[row, -row]) for row in RAGGED]),
    "ragged and padded": pad_sequence([torch.tensor(row) for row in shuffled(RAGGED)], batch_first=True),
    "lags beside text": pd.DataFrame(WINDOWS["flat"]).assign(shop="north"),
}


@pytest.mark.parametrize("windows", HIDDEN_WINDOWS.values(), ids=HIDDEN_WINDOWS)
def test_windows_are_found_in_any_order_and_of_any_length(windows):
    with pytest.raises(ValueError, match="overlapping windows"):
        split((windows, np.zeros(len(windows))), 0.2)


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list, lambda rows: Subset(rows, range(len(rows)))])
def test_ragged_windows_are_found_among_rows(form):
    with pytest.raises(ValueError, match="overlapping windows"):
        split(form([{"input": row.tolist(), "label": 0} for row in shuffled(RAGGED)]), 0.2)


def test_the_search_for_windows_reads_a_small_share_of_a_large_dataset():
    reads = []
    members = {"__len__": lambda _: 250_000, "__getitem__": lambda _, row: reads.append(row) or (X[row % 40], 0)}
    split(type("Large", (), members)(), 0.2)
    assert 0 < len(reads) < 5000


def squares():
    images = np.zeros((12, 12, 16, 16))
    for top, left in np.ndindex(12, 12):
        images[top, left, top : top + 4, left : left + 4] = np.arange(1, 17).reshape(4, 4)
    return RANDOM.permutation(images.reshape(-1, 16, 16))


SENTENCES = [torch.tensor(RANDOM.zipf(1.5, RANDOM.integers(2, 20)) % 1000 + 1) for _ in range(3000)]
NOT_WINDOWS = {
    "sentences": SENTENCES,
    "padded sentences": pad_sequence(SENTENCES, batch_first=True),
    "a shape in every position": squares(),
    "flattened shapes": squares().reshape(144, -1),
    "every string of bits": RANDOM.permutation(list(np.ndindex(*[2] * 9))),
    "every permutation": RANDOM.permutation(list(itertools.permutations(range(6)))),
    "one-hot columns": np.eye(6)[RANDOM.integers(6, size=(2000, 4))].reshape(2000, -1),
    "mostly missing": np.where(RANDOM.random((300, 400)) < 0.03, RANDOM.random((300, 400)), np.nan),
}


@pytest.mark.parametrize("rows", NOT_WINDOWS.values(), ids=NOT_WINDOWS)
def test_rows_that_overlap_by_chance_are_not_taken_for_windows(rows):
    assert len(split((rows, np.zeros(len(rows))), 0.2)[1][0]) == round(0.2 * len(rows))


@given(rows=st.integers(2, 200), width=st.integers(1, 30), levels=st.sampled_from([2, 3, 50]), share=st.floats(0, 1))
def test_ordinary_tables_are_not_taken_for_windows(rows, width, levels, share):
    random = np.random.default_rng([rows, width])
    table = random.integers(levels, size=(rows, width)) * (random.random((rows, width)) < share)
    for values in (table, table[np.lexsort(table.T[::-1])], np.eye(rows), table[:, :1].repeat(width, axis=1)):
        assert len(split((values, np.zeros(rows)), 0.2)[1][0])


def test_a_frame_indexed_by_time_is_split_at_random_only_if_asked():
    frame = pd.DataFrame(COLUMNS, index=pd.date_range("2020", periods=40))
    with pytest.raises(ValueError, match="indexed by time"):
        Regressor(val=0.2).fit(frame, frame.a)
    assert len(split((frame, frame.a), 0.2, by="random")[1][0]) == 8
    assert Regressor(epochs=1).fit(frame, frame.a).history_.stop_reason == "completed"


def test_a_version_1_run_resumes_though_its_validation_dropped_rows():
    """`dropping.pt` holds one epoch of this fit."""
    shutil.copy(ROOT / "tests" / "fixtures" / "v1" / "dropping.pt", ".")
    val = DataLoader(TensorDataset(X, y), 16, drop_last=True)
    assert len(fit(model(), (X, y), val, 2, [fitkit.Checkpoint("dropping.pt", resume=True)])["val_loss"]) == 2
