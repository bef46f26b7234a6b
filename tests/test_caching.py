"""`cache=True` reads a Dataset once, and trains on the same batches."""

import pytest
import torch
from support import Interrupt, assert_same_weights, classes, fit, model, network
from torch.utils.data import DataLoader, Dataset, Subset, WeightedRandomSampler, default_collate

import fitkit
from fitkit.data import caching

X, y = classes(60)


class Counted(Dataset):
    def __init__(self, make=lambda x, label: (x, label)):
        self.make, self.reads = make, 0

    def __len__(self):
        return len(y)

    def __getitem__(self, row):
        self.reads += 1
        return self.make(X[row], y[row])


def popping(rows):
    labels = [row.pop() for row in rows]
    return default_collate([row[0].neg_() for row in rows]), default_collate(labels)


def padding(rows):
    return torch.stack([x[:5] for x, _ in rows]), torch.stack([label for _, label in rows])


BUFFER = torch.empty(5)
FORMS = {
    "tensors": (lambda x, label: (x, label), lambda data: data),
    "numpy and numbers": (lambda x, label: (x.double().numpy(), int(label)), lambda data: data),
    "dicts": (lambda x, label: {"input": x, "labels": label}, lambda data: data),
    "subset": (lambda x, label: (x, label), lambda data: Subset(data, range(10, 50))),
    "loader": (lambda x, label: (x, label), lambda data: DataLoader(data, 7, shuffle=True, drop_last=True)),
    "sampler": (
        lambda x, label: (x, label),
        lambda data: DataLoader(data, 7, sampler=WeightedRandomSampler(y + 1.0, 60)),
    ),
    "collate that edits": (lambda x, label: [x.clone(), label], lambda data: DataLoader(data, 8, collate_fn=popping)),
    "ragged": (lambda x, label: (x.repeat(label + 1), label), lambda data: DataLoader(data, 8, collate_fn=padding)),
}


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(("make", "wrap"), FORMS.values(), ids=FORMS)
def test_a_cached_fit_reads_once_and_gives_the_same_weights(make, wrap, fast):
    def train(cache):
        train, val = Counted(make), Counted(make)
        fit(fitted := model(fast=fast), wrap(train), wrap(val), 6, seed=0, cache=cache)
        return fitted, train.reads + val.reads

    (cached, few), (plain, many) = train(True), train(False)
    assert_same_weights(cached, plain)
    assert cached.history["val_loss"] == pytest.approx(plain.history["val_loss"]) and few <= 122 < many


def test_a_fraction_and_workers_are_cached_too():
    runs = [model() for _ in range(4)]
    for fitted, cache in zip(runs, (True, False) * 2, strict=True):
        data = (Counted(), 0.25) if fitted in runs[:2] else (DataLoader(Counted(), 8, True, num_workers=1), None)
        fit(fitted, *data, 2, seed=0, cache=cache)
    assert_same_weights(*runs[:2]), assert_same_weights(*runs[2:])


def test_what_does_not_fit_is_read_each_time(monkeypatch):
    monkeypatch.setattr(caching, "_total_memory", lambda: 4 * 16 * 1400)
    data, runs = Counted(lambda x, label: (x.repeat(30)[:100], label)), [model(network(inputs=100)) for _ in range(2)]
    fit(runs[0], data, None, 5, batch_size=4, seed=0, cache=True)
    assert 60 + 4 * 40 < data.reads < 60 + 4 * 56
    fit(runs[1], data, None, 5, batch_size=4, seed=0)
    assert_same_weights(*runs)


def test_a_random_transform_is_drawn_once_and_a_resume_is_exact():
    def train(*callbacks):
        torch.seed(), seen.clear()
        fitted = model(augment=lambda batch: seen.update(batch.x[:, 0].tolist()) or batch)
        torch.seed()
        return fit(fitted, Counted(lambda x, label: (x + torch.rand(5), label)), None, 4, callbacks, seed=0, cache=True)

    seen = set()
    with pytest.raises(KeyboardInterrupt):
        train(fitkit.Checkpoint("run.pt"), Interrupt(3))
    assert train(fitkit.Checkpoint("run.pt", resume=True)) == train() and len(seen) == 60


def test_what_cannot_be_cached_is_refused_before_training():
    following = Counted()
    following.set_epoch = lambda epoch: None
    by_name = DataLoader({"a": (X[0], y[0]), "b": (X[1], y[1])}, 2, sampler=["a", "b"])
    batching = Counted()
    batching.__getitems__ = lambda rows: (X[rows], y[rows])
    odd = by_name, DataLoader(batching, 8, collate_fn=lambda batch: batch)
    for data, error in [
        (iter([(X, y)]), "pass list"),
        (following, "follows the epoch"),
        *((each, "cache=True") for each in odd),
    ]:
        with pytest.raises(ValueError, match=error):
            fit(model(), data, cache=True)
    with pytest.raises((TypeError, ValueError), match="cache"):
        fit(model(), (X, y), cache="yes")
    assert fit(model(), (X, y), cache=True).epoch == [1]
