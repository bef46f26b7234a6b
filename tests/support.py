"""Small networks, data, and the hand-written loop that is the oracle."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import fitkit

ROOT = Path(__file__).parent.parent


def network(dropout=None, batch_norm=False, inputs=5, outputs=3):
    torch.manual_seed(1)
    extras = [nn.BatchNorm1d(8)] * batch_norm + [nn.ReLU()] + ([] if dropout is None else [nn.Dropout(dropout)])
    return nn.Sequential(nn.Linear(inputs, 8, bias=not batch_norm), *extras, nn.Linear(8, outputs))


def with_forward(forward, **members):
    net = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in {"a": nn.Linear(5, 5), "b": nn.Linear(5, 3), **members}.items():
        setattr(net, name, member)
    return net


def classes(rows=50, seed=0):
    X = torch.randn(rows, 5, generator=torch.Generator().manual_seed(seed))
    return X, X[:, :3].argmax(1)


def model(net=None, optimizer="adam", loss="cross_entropy", **options):
    return fitkit.Model(network() if net is None else net, "cpu").compile(optimizer, loss, **options)


def fit(model, *arguments, **options):
    return model.fit(*arguments, **{"verbose": 0, **options})


def batches(*arrays, size):
    return list(zip(*(array.split(size) for array in arrays), strict=True))


def by_hand(net, optimizer, data, epochs, loss=F.cross_entropy, after_step=None):
    """Returns each epoch's mean loss."""
    losses = []
    for _ in range(epochs):
        net.train()
        total = rows = 0
        for x, y in data:

            def closure(x=x, y=y):
                optimizer.zero_grad()
                value = loss(net(x), y)
                value.backward()
                return value

            total, rows = total + optimizer.step(closure).item() * len(y), rows + len(y)
            if after_step:
                after_step()
        losses.append(total / rows)
    return losses


def weights(net):
    return copy.deepcopy((net.module if isinstance(net, fitkit.Model) else net).state_dict())


def assert_same_weights(first, second, exactly=False, tolerance=2e-5):
    first, second = (each if isinstance(each, dict) else weights(each) for each in (first, second))
    limit = 0 if exactly else tolerance
    torch.testing.assert_close(first, second, rtol=limit * 10, atol=limit, check_device=False)


class Script(fitkit.Callback):
    """Forces the monitored values, and keeps the weights of each epoch."""

    def __init__(self, values, name="val_loss"):
        self.values, self.name, self.weights = values, name, {}

    def on_epoch_end(self, epoch, logs):
        logs[self.name] = self.values[epoch - 1]
        self.weights[epoch] = weights(self.model)


class Interrupt(fitkit.Callback):
    def __init__(self, epoch, error=KeyboardInterrupt):
        self.epoch, self.error = epoch, error

    def on_epoch_begin(self, epoch, logs):
        if epoch == self.epoch:
            raise self.error


class Echo(nn.Module):
    """Returns its input, so that a test chooses the outputs."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x + 0 * self.unused


ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests"), *sys.path[1:]])}


def python(*arguments, check=True, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=240, **options)
    assert not check or done.returncode == 0, done.stderr
    return done
