"""The closure that an optimizer calls to recompute the loss and the gradients."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fitkit._utils import private

NEEDS_CLOSURE = (
    "{name} evaluates the loss again inside its step, so it cannot be combined with another optimizer, train_step, "
    "accumulate, clip_grad_norm, precision='fp16' or several processes."
)


class Closures:
    """Steps an optimizer that takes a closure. The gradients are computed first, as sharpness-aware optimizers need.

    The closure's first call therefore reuses them, unless the optimizer has changed the weights or the gradients.

    Attributes:
        is_required: Whether `step` cannot be called without one.
        is_taken: Whether to pass one. It is not passed to torch's optimizers that would only return its loss.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        step = type(optimizer).step
        argument = inspect.signature(step).parameters.get("closure")
        self.is_required = argument is not None and argument.default is inspect.Parameter.empty
        self.is_taken = self.is_required or (argument is not None and not step.__module__.startswith("torch.optim"))
        self.optimizer = optimizer
        self._compares_values = True

    def step(self, loss: Tensor, recompute: Callable[[], Tensor]) -> None:
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        # A write through `.data` leaves the version unchanged, so values are compared until a step recomputes nothing.
        copies = [parameter.detach().clone() for parameter in parameters] if self._compares_values else []
        before, calls = _versions(parameters), list[bool]()

        def closure() -> Tensor:
            is_fresh = not calls and _versions(parameters) == before and all(map(torch.equal, parameters, copies))
            calls.append(is_fresh)
            with torch.enable_grad():
                return loss if is_fresh else recompute()

        self.optimizer.step(closure)  # type: ignore[arg-type]
        self._compares_values = self.is_required or not all(calls)


def step_without_closure(optimizer: Optimizer, step: Callable[[], object]) -> None:
    """Call `step`, and explain the error of an optimizer that needs a closure although its signature does not."""
    try:
        step()
    except Exception as error:
        if not any(
            sign in f"{type(error).__name__} {error}".lower() for sign in ("closure", "'nonetype' object is not")
        ):
            raise
        raise ValueError(NEEDS_CLOSURE.format(name=type(optimizer).__name__)) from error


def _versions(parameters: list[Any]) -> list[object]:
    tensors = [tensor for parameter in parameters for tensor in (parameter, parameter.grad) if tensor is not None]
    return [(id(tensor), private.version(tensor)) for tensor in tensors]
