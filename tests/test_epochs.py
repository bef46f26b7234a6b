"""What a loader is told about the epochs, further validation sets, and a limit on time."""

import time
from datetime import timedelta

import pandas as pd
import pytest
import torch
from support import assert_same_weights, batches, classes, fit, model, network, weights
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

import fitkit

X, y = DATA = classes(24)
SHIFTED = X + 1, y


class Told(TensorDataset):
    def set_epoch(self, epoch):
        self.epochs = [*getattr(self, "epochs", []), epoch]


@pytest.mark.parametrize("form", [lambda data: data, lambda data: DataLoader(Subset(data, range(9)), 4)])
def test_a_dataset_is_told_each_epoch(form):
    data = Told(X, y)
    fit(model(), form(data), form(data), 3, eval_train=True)
    assert data.epochs == [1, 2, 3]


def test_set_epoch_counts_on_across_fits_and_a_callback_has_the_last_word():
    data, fitted = Told(X, y), model()
    fit(fitted, data)
    fit(fitted, data, None, 2, [fitkit.LambdaCallback(on_epoch_begin=lambda epoch, logs: data.set_epoch(-epoch))])
    assert data.epochs == [1, 2, -1, 3, -2]


@pytest.mark.parametrize("in_batch_sampler", [False, True])
def test_a_sampler_gets_a_new_order_in_each_epoch_also_on_a_resume(in_batch_sampler):
    def orders(*callbacks):
        data, seen = TensorDataset(X, y), []
        sampler = DistributedSampler(data, num_replicas=1, rank=0)
        options = {"batch_sampler": BatchSampler(sampler, 8, False)} if in_batch_sampler else {"sampler": sampler}
        loader = DataLoader(data, **options, **{} if in_batch_sampler else {"batch_size": 8})
        fit(model(augment=lambda batch: seen.append(batch.x[0, 0].item()) or batch), loader, None, 3, callbacks)
        return seen

    whole = orders()
    assert len({tuple(whole[start : start + 3]) for start in (0, 3, 6)}) == 3
    for _ in range(4):
        orders(fitkit.Checkpoint("run.pt", resume=True), fitkit.TimeLimit(0))
    assert orders(fitkit.Checkpoint("run.pt", resume=True)) == whole[4:]


class LikeKeras:
    """A PyDataset: its items are batches, and it shuffles itself after each epoch."""

    ended = 0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return batches(X, y, size=8)[index]

    def __iter__(self):
        return (self[index] for index in range(3))

    def on_epoch_end(self):
        self.ended += 1


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_keras_dataset_hears_of_the_end_of_each_epoch(accumulate):
    data = LikeKeras()
    fit(model(accumulate=accumulate), data, epochs=3)
    assert data.ended == 3


class IgnoresWorkers(IterableDataset):
    def __len__(self):
        return 24

    def __iter__(self):
        return zip(X, y, strict=True)


@pytest.mark.filterwarnings("ignore:Length of IterableDataset", "ignore:.*fork", "ignore:This DataLoader will create")
@pytest.mark.parametrize("scheduler", ["one_cycle", fitkit.warmup_cosine()])
def test_a_stream_that_each_worker_repeats(scheduler, capsys):
    loader, fitted = DataLoader(IgnoresWorkers(), 8, num_workers=2), model(scheduler=scheduler)
    rates = fitted.fit(loader, epochs=4)["lr"]
    assert "Each pass read 48 rows" in capsys.readouterr().out and rates[3] > 1e-4
    with pytest.raises(ValueError, match="num_workers=0"):
        fitted.predict(loader)


def test_evaluate_logs_further_sets_without_changing_the_fit():
    def train(*callbacks):
        fitted = model(network(0.3), metrics=["accuracy"], lr=0.05)
        return fitted, fit(fitted, DATA, DATA, 4, [*callbacks, fitkit.WeightAveraging()], val_every=2, seed=0)

    loader = DataLoader(TensorDataset(*DATA), 5, shuffle=True)
    fitted, history = train(fitkit.Evaluate(far_off=SHIFTED, same=loader))
    assert history["same_loss"] == [None if v is None else pytest.approx(v) for v in history["val_loss"]]
    assert {f"far_off_{name}": value for name, value in fitted.evaluate(SHIFTED).items()} == pytest.approx(
        {name: history[name][-1] for name in ("far_off_loss", "far_off_accuracy")}
    )
    assert_same_weights(fitted, train()[0], exactly=True)


def test_a_further_set_can_be_watched_without_val():
    callbacks = [fitkit.EarlyStopping(monitor="far_off_accuracy"), fitkit.Evaluate(far_off=SHIFTED)]
    history = fit(model(metrics=["accuracy"], lr=0.05), DATA, None, 8, callbacks)
    assert history["far_off_accuracy"][history.best_epoch - 1] == max(history["far_off_accuracy"])


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"val": DATA}, "another name"),
        ({"balanced": DATA}, "a metric's name"),
        ({"test": iter([DATA])}, "more than once"),
        ({"test": (X, y + 1)}, "label 3"),
        ({"test": (X[:, :4], y)}, r"\(4,\)"),
    ],
)
def test_a_further_set_is_checked_before_training(named, message):
    fitted = model(metrics=["accuracy", "balanced_accuracy"])
    with pytest.raises(ValueError, match=message):
        fit(fitted, DATA, callbacks=[fitkit.Evaluate(**named)])
    assert_same_weights(fitted, network(), exactly=True)


def test_a_time_limit_stops_after_the_step_under_way_and_validates(monkeypatch, capsys):
    steps = []
    monkeypatch.setattr(time, "monotonic", lambda: 60.0 * len(steps))
    callbacks = [fitkit.TimeLimit(timedelta(minutes=7.5)), fitkit.LambdaCallback(on_optimizer_step=steps.append)]
    history = model().fit(DATA, DATA, 9, callbacks, batch_size=4)
    assert (history.stop_reason, len(steps), len(history["val_loss"])) == ("time_limit", 8, 2)
    assert "Stopped at the time limit in epoch 2" in capsys.readouterr().out


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_run_in_slices_of_time_equals_the_unbroken_one(accumulate):
    def train(*callbacks):
        fitted = model(network(0.3, batch_norm=True), accumulate=accumulate, scheduler="one_cycle", metrics=["f1"])
        history = fit(fitted, DATA, 0.25, 3, [fitkit.EarlyStopping(), *callbacks], batch_size=4, seed=0)
        return history.stop_reason, weights(fitted), history.history

    callbacks = [fitkit.TimeLimit(0), fitkit.Checkpoint("run.pt", every=5, resume=True), fitkit.CSVLogger("log.csv")]
    slices = [train(*callbacks) for _ in range(15 if accumulate == 1 else 9)]
    assert [reason for reason, *_ in slices] == ["time_limit"] * (len(slices) - 1) + ["completed"]
    torch.testing.assert_close(slices[-1][1:], train()[1:], rtol=0, atol=0)
    assert pd.read_csv("log.csv").loss.tolist() == pytest.approx(slices[-1][2]["loss"])


@pytest.mark.parametrize("batch_size", [8, 24])
def test_every_slice_validates_and_the_best_file_is_that_of_the_unbroken_run(batch_size):
    def train(name, *callbacks):
        callbacks = [fitkit.SaveBest(name), *callbacks]
        return fit(model(lr=0.3), DATA, (X, y.flip(0)), 4, callbacks, batch_size=batch_size, val_every=2, seed=0)

    expected = train("whole.pt")
    for _ in range(20):
        history = train("best.pt", fitkit.TimeLimit(0), fitkit.Checkpoint("run.pt", resume=True))
        assert history["val_loss"][-1] is not None
    assert history.history == expected.history
    assert_same_weights(torch.load("best.pt"), torch.load("whole.pt"), exactly=True)
