"""A fit gives the weights of the hand-written loop."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_same_weights, batches, by_hand, classes, fit, model, network
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, WeightedRandomSampler

import fitkit

X, y = classes()
OPTIMIZERS = [
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad),
    *(optim.Adadelta, optim.ASGD, optim.Rprop, optim.Adafactor),
]


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_optimizer_by_name(kind, fast):
    decay = {} if kind is optim.Rprop else {"weight_decay": 0.01}
    fitted, net = model(optimizer=kind.__name__.upper(), lr=0.01, fast=fast, **decay), network()
    history = fit(fitted, (X, y), epochs=3, batch_size=8, shuffle=False)
    losses = by_hand(net, kind(net.parameters(), lr=0.01, **decay), batches(X, y, size=8), 3)
    assert type(fitted.optimizer) is kind
    assert_same_weights(fitted, net)
    assert history["loss"] == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
        lambda p: optim.SGD(p, 0.1, momentum=0.5, dampening=0.3),
        lambda p: optim.SGD(p, 0.01, maximize=True),
        lambda p: optim.Adam(p, 0.01, betas=(0.8, 0.9), amsgrad=True, eps=1e-4),
        lambda p: optim.Adam(p, torch.tensor(0.01), fused=True),
        lambda p: optim.AdamW([{"params": (p := list(p))[:2], "lr": 0.05}, {"params": p[3:]}]),
        lambda p: optim.LBFGS(p, 0.1, max_iter=3),
    ],
)
@pytest.mark.parametrize("as_instance", [True, False])
def test_optimizer_options_and_state(make, as_instance):
    ours, net = network(), network()
    fitted, optimizer = model(ours, make(ours.parameters()) if as_instance else make), make(net.parameters())
    fit(fitted, (X, y), epochs=2, batch_size=10, shuffle=False)
    by_hand(net, optimizer, batches(X, y, size=10), 2)
    assert_same_weights(fitted, net)
    if not isinstance(optimizer, optim.LBFGS):
        torch.testing.assert_close(fitted.optimizer.state_dict(), optimizer.state_dict())


class Rows(Dataset):
    def __len__(self):
        return len(y)

    def __getitem__(self, row):
        return X[row].double().numpy(), int(y[row])


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, y, strict=True)


def read_only(array):
    array.flags.writeable = False
    return array


def on_disk(array):
    np.save("array.npy", array)
    return np.load("array.npy", mmap_mode="r")


FORMS = {
    "tensors": lambda: (X, y),
    "float64 and int32": lambda: (X.double().numpy(), y.int().numpy()),
    "float64 tensor and uint8": lambda: (X.double(), y.to(torch.uint8)),
    "whole floats as labels": lambda: (X.numpy(), y.double().numpy()),
    "a column of labels": lambda: (X, y[:, None]),
    "one-hot labels": lambda: (X, F.one_hot(y).numpy()),
    "lists": lambda: (X.tolist(), y.tolist()),
    "unzipped samples": lambda: tuple(zip(*zip(X, y.tolist(), strict=True), strict=True)),
    "list of samples": lambda: list(zip(X.numpy(), y.numpy(), strict=True)),
    "dict with labels": lambda: {"input": X, "labels": y},
    "lists of rows": lambda: (list(X), list(y.numpy())),
    "pandas": lambda: (pd.DataFrame(X.numpy()), pd.Series(y.numpy())),
    "nullable pandas": lambda: (pd.DataFrame(X.numpy()).astype("Float64"), pd.DataFrame(y.numpy()).astype("Int8")),
    "categorical labels": lambda: (X, pd.Series(y.numpy()).astype("category")),
    "objects": lambda: (X.numpy().astype(object), y.numpy().astype(object)),
    "odd memory": lambda: (X.flip(0).numpy().astype(">f8")[::-1], read_only(y.numpy().astype(np.uint16))),
    "memmap": lambda: (on_disk(X.numpy()), y),
    "equal row weights": lambda: fitkit.Batch(X, y, np.full(len(y), 3)),
    "Dataset": Rows,
    "IterableDataset": Stream,
    "TensorDataset": lambda: TensorDataset(X, y),
    "DataLoader": lambda: DataLoader(TensorDataset(X, y), 8),
    "DataLoader of a Dataset": lambda: DataLoader(Rows(), 8),
    "list of batches": lambda: batches(X, y, size=8),
    "list of NumPy batches": lambda: [(x.double().numpy(), t.tolist()) for x, t in batches(X, y, size=8)],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data(form):
    fitted, net = model(metrics=["accuracy"]), network()
    history = fit(fitted, FORMS[form](), FORMS[form](), epochs=3, batch_size=8, shuffle=False)
    by_hand(net, optim.Adam(net.parameters()), batches(X, y, size=8), 3)
    assert_same_weights(fitted, net)
    assert history["val_loss"][-1] == pytest.approx(F.cross_entropy(net(X), y).item(), rel=1e-5)
    assert history["val_accuracy"][-1] == (net(X).argmax(1) == y).sum().item() / len(y)


@pytest.mark.parametrize(
    "make",
    [
        lambda data: DataLoader(data, 8, shuffle=True),
        lambda data: DataLoader(data, 8, shuffle=True, drop_last=True),
        lambda data: DataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(3)),
        lambda data: DataLoader(data, 8, sampler=WeightedRandomSampler(y + 1.0, 30)),
        lambda data: DataLoader(Subset(Subset(data, range(10, 50)), [5, -1, 3, 3, 9, 20]), 4, shuffle=True),
    ],
)
def test_a_loader_keeps_its_own_batches_and_random_numbers(make):
    fitted = model()
    fit(fitted, make(TensorDataset(X, y)), (X, y), epochs=3)
    ours, net = torch.rand(1), network()
    by_hand(net, optim.Adam(net.parameters()), make(TensorDataset(X, y)), 3)
    assert_same_weights(fitted, net)
    assert torch.rand(1) == ours


def test_the_plain_path_also_draws_the_loops_dropout():
    fitted = model(network(0.5, batch_norm=True), fast=False)
    fit(fitted, (X, y), (X, y), epochs=3, batch_size=10)
    net = network(0.5, batch_norm=True)
    by_hand(net, optim.Adam(net.parameters()), DataLoader(TensorDataset(X, y), 10, shuffle=True), 3)
    assert_same_weights(fitted, net)


@pytest.mark.parametrize(
    ("loss", "oracle", "last", "target"),
    [
        ("nll", F.nll_loss, nn.LogSoftmax(1), y),
        ("bce", F.binary_cross_entropy, nn.Sigmoid(), F.one_hot(y).float()),
        ("bce_with_logits", F.binary_cross_entropy_with_logits, nn.Identity(), F.one_hot(y).float()),
        ("mse", F.mse_loss, nn.Identity(), X[:, :3]),
        ("mae", F.l1_loss, nn.Identity(), X[:, :3]),
        ("huber", F.huber_loss, nn.Identity(), X[:, :3]),
        (nn.MSELoss(reduction="sum"), nn.MSELoss(reduction="sum"), nn.Identity(), X[:, :3]),
        (nn.CrossEntropyLoss(reduction="none"), F.cross_entropy, nn.Identity(), y),
        (lambda output, target: (output - target).square().mean(1), F.mse_loss, nn.Identity(), X[:, :3]),
    ],
)
def test_each_loss(loss, oracle, last, target):
    fitted, net = model(network().append(last), "sgd", loss, lr=0.02), network().append(last)
    fit(fitted, (X, target), epochs=3, batch_size=8, shuffle=False)
    by_hand(net, optim.SGD(net.parameters(), 0.02), batches(X, target, size=8), 3, oracle)
    assert_same_weights(fitted, net)


class TwoInTwoOut(nn.Module):
    def __init__(self):
        super().__init__()
        self.ids, self.first, self.second = nn.Embedding(3, 5), nn.Linear(5, 1), nn.Linear(5, 2)

    def forward(self, features, ids):
        hidden = features + self.ids(ids)
        return self.first(hidden), self.second(hidden)


@pytest.mark.parametrize(
    "data",
    [
        ((X.numpy(), y.numpy()), (X[:, 0], X[:, 1:3])),
        ({"ids": y, "features": X}, (X[:, 0], X[:, 1:3])),
        DataLoader([((x, t), (x[0], x[1:3])) for x, t in zip(X, y, strict=True)], 8),
    ],
)
def test_several_inputs_and_outputs(data):
    net = TwoInTwoOut()
    fitted = model(copy.deepcopy(net), loss="mse", metrics=["mae"])
    fit(fitted, data, epochs=3, batch_size=8, shuffle=False)
    optimizer = optim.Adam(net.parameters())
    for x, ids in batches(X, y, size=8) * 3:
        first, second = net(x, ids)
        optimizer.zero_grad()
        (F.mse_loss(first[:, 0], x[:, 0]) + F.mse_loss(second, x[:, 1:3])).backward()
        optimizer.step()
    assert_same_weights(fitted, net)
    assert fitted.evaluate(data)["mae/1"] == pytest.approx(F.l1_loss(net(X, y)[1], X[:, 1:3]).item())
    torch.testing.assert_close(fitted.predict((X, y)), net(X, y))


def test_row_weights():
    weight = torch.rand(len(y))
    fitted, net = model(), network()
    fit(fitted, fitkit.Batch(X, y, weight), epochs=3, batch_size=8, shuffle=False)

    def weighted(output, target):
        return F.cross_entropy(output, target[:, 0].long(), reduction="none") @ target[:, 1] / target[:, 1].sum()

    by_hand(net, optim.Adam(net.parameters()), batches(X, torch.stack([y, weight], 1), size=8), 3, weighted)
    assert_same_weights(fitted, net)


def test_compute_loss_can_be_overridden():
    class Penalized(fitkit.Model):
        def compute_loss(self, batch):
            output = self.module(batch.x)
            kl = output.square().mean()
            return {"loss": F.cross_entropy(output, batch.y) + kl, "output": output, "kl": kl}

    fitted, net = Penalized(network(), "cpu").compile("adam", metrics=["accuracy"]), network()
    history = fit(fitted, (X, y), (X, y), epochs=2, batch_size=8, shuffle=False)
    loss = lambda output, target: F.cross_entropy(output, target) + output.square().mean()  # noqa: E731
    by_hand(net, optim.Adam(net.parameters()), batches(X, y, size=8), 2, loss)
    assert_same_weights(fitted, net)
    assert list(history) == ["loss", "accuracy", "kl", "val_loss", "val_accuracy", "val_kl"]
    assert history["val_kl"][-1] == pytest.approx(net(X).square().mean().item())


def test_a_module_may_return_its_own_loss():
    class Autoencoder(nn.Linear):
        def forward(self, x):
            return F.mse_loss(super().forward(x), x)

    net = Autoencoder(5, 5)
    fitted = model(copy.deepcopy(net), loss=None)
    fit(fitted, X, epochs=3, batch_size=8, shuffle=False)
    by_hand(net, optim.Adam(net.parameters()), batches(X, y, size=8), 3, lambda value, _: value)
    assert_same_weights(fitted, net)
