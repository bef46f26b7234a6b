"""The loops that people write by hand."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional


def call(net: nn.Module, x: Any) -> torch.Tensor:
    return net(*x) if isinstance(x, tuple | list) else net(x)  # type: ignore[no-any-return]


def plain_pass(net: nn.Module, batches: Iterable[Any], device: str, optimizer: Any = None) -> tuple[float, float]:
    """The loss and accuracy of one pass, as tutorials write it. It trains if given an optimizer."""
    net.train(optimizer is not None)
    total = correct = rows = 0.0
    with torch.set_grad_enabled(optimizer is not None):
        for x, y in batches:
            if device != "cpu":
                x, y = x.to(device), y.to(device)
            output = call(net, x)
            loss = functional.cross_entropy(output, y)
            if optimizer:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            total += loss.item() * len(y)
            correct += (output.argmax(1) == y).sum().item()
            rows += len(y)
    return total / rows, correct / rows


def slices(X: torch.Tensor, y: torch.Tensor, size: int, shuffle: bool) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    order = torch.randperm(len(y), device=y.device) if shuffle and size < len(y) else None
    for start in range(0, len(y), size):
        rows = slice(start, start + size) if order is None else order[start : start + size]
        yield X[rows], y[rows]


def tuned_pass(net: nn.Module, batches: Iterable[Any], optimizer: Any = None) -> tuple[float, float]:
    """The same on data that is already on the device, reading the numbers once at the end."""
    net.train(optimizer is not None)
    total = correct = rows = 0
    with torch.set_grad_enabled(optimizer is not None):
        for x, target in batches:
            output = net(x)
            loss = functional.cross_entropy(output, target)
            if optimizer:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            total = total + loss.detach() * len(target)
            correct = correct + (output.argmax(1) == target).sum()
            rows += len(target)
    return float(total) / rows, float(correct) / rows


def tuned_fit(net: nn.Module, train: Any, val: Any, size: int, epochs: int) -> float:
    """With a fused Adam. Tensors are sliced, and any other `train` gives its own batches."""
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    for _ in range(epochs):
        tuned_pass(net, slices(*train, size, True) if isinstance(train, tuple) else train, optimizer)
        _, accuracy = tuned_pass(net, slices(*val, size, False))
    return accuracy


def plain_fit(net: nn.Module, optimizer: Any, train: Any, val: Any, epochs: int, device: str = "cpu") -> float:
    for _ in range(epochs):
        plain_pass(net, train, device, optimizer)
        _, accuracy = plain_pass(net, val, device)
    return accuracy


Fit = Callable[[], float]
