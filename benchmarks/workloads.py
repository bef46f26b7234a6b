"""The three headline workloads, described once for every contender."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from examples import images


@dataclass
class Workload:
    layers: list[tuple[Any, ...]]
    train: tuple[torch.Tensor, torch.Tensor]
    val: tuple[torch.Tensor, torch.Tensor]
    batch_size: int
    epochs: int
    optimizer: type[torch.optim.Optimizer]
    options: dict[str, float]
    device: str = "cpu"

    def network(self) -> nn.Sequential:
        kinds: dict[str, Any] = {
            "dense": nn.Linear,
            "conv": lambda inputs, outputs: nn.Conv2d(inputs, outputs, 3, padding=1),
            "relu": nn.ReLU,
            "dropout": nn.Dropout,
            "pool": lambda: nn.MaxPool2d(2),
            "flatten": nn.Flatten,
        }
        return nn.Sequential(*(kinds[kind](*sizes) for kind, *sizes in self.layers)).to(self.device)


def wine(folders: dict[str, Path | None]) -> Workload:
    from sklearn.datasets import load_wine
    from sklearn.model_selection import train_test_split

    X, X_val, y, y_val = map(torch.tensor, train_test_split(*load_wine(return_X_y=True), test_size=36, random_state=0))
    X, X_val = (((part - X.mean(0)) / X.std(0)).float() for part in (X, X_val))
    layers = [
        ("dense", 13, 10),
        ("relu",),
        ("dropout", 0.2),
        ("dense", 10, 10),
        ("relu",),
        ("dropout", 0.1),
        ("dense", 10, 3),
    ]
    return Workload(layers, (X, y), (X_val, y_val), 16, 200, torch.optim.Adam, {"lr": 1e-3, "weight_decay": 0.01})


def mlp(folders: dict[str, Path | None]) -> Workload:
    (X, y), _ = images.load("mnist", folders["mnist"])
    X = X.flatten(1)
    layers = [("dense", 784, 128), ("relu",), ("dropout", 0.5), ("dense", 128, 10)]
    train, val = (X[:50_000], y[:50_000]), (X[50_000:], y[50_000:])
    return Workload(layers, train, val, 64, 5, torch.optim.Adam, {"lr": 1e-3, "weight_decay": 1e-4})


def cnn(folders: dict[str, Path | None]) -> Workload:
    (X, y), _ = images.load("fashion-mnist", folders["fashion-mnist"])
    layers = [("conv", 1, 16), ("relu",), ("pool",), ("conv", 16, 32), ("relu",), ("pool",), ("flatten",)]
    layers += [("dense", 32 * 7 * 7, 128), ("relu",), ("dropout", 0.5), ("dense", 128, 10)]
    train, val = (X[:12_800], y[:12_800]), (X[12_800:15_360], y[12_800:15_360])
    return Workload(layers, train, val, 64, 2, torch.optim.SGD, {"lr": 0.02, "momentum": 0.9, "weight_decay": 1e-4})


WORKLOADS = {"wine": wine, "mlp": mlp, "cnn": cnn}
