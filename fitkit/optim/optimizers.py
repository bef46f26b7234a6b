"""Building, checking and resetting torch optimizers."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from fitkit._utils.checks import one_of
from fitkit._utils.names import abridged

OptimizerLike: TypeAlias = str | type[Optimizer] | Optimizer | Callable[[list[nn.Parameter]], Optimizer]


class Optimizers:
    """A model's optimizers, each under the glob of the parameters that it trains, and their loss scaler."""

    def __init__(self, by_glob: dict[str, Optimizer], scaler: GradScaler | None = None) -> None:
        self.by_glob, self.scaler = by_glob, scaler
        self.needs_closure = any(_is_required(type(optimizer).step, "closure") for optimizer in self)

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(self.by_glob.values())

    @property
    def name(self) -> str:
        return " and ".join(type(optimizer).__name__ for optimizer in self)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.by_glob.values() for group in optimizer.param_groups]

    def zero_grad(self) -> None:
        for optimizer in self:
            optimizer.zero_grad()

    def unscale(self) -> None:
        """Bring the gradients of a scaled loss to their true size."""
        for optimizer in self:
            if self.scaler:
                self.scaler.unscale_(optimizer)

    def step(self, closure: Callable[[], Any] | None) -> None:
        for optimizer in self:
            if self.scaler:
                self.scaler.step(optimizer)
            elif closure:
                optimizer.step(closure)
            else:
                optimizer.step()
        if self.scaler:
            self.scaler.update()


def build_optimizer(spec: Any, parameters: Mapping[str, nn.Parameter], lr: object) -> Optimizer:
    """Frozen parameters are included, so that they train once they are unfrozen."""
    if not parameters:
        raise ValueError("The module has no parameters to train.")
    if isinstance(spec, str):
        kinds = {
            name.lower(): kind
            for name, kind in vars(torch.optim).items()
            if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
        }
        one_of("An optimizer given by name", spec.lower(), sorted(kinds))
        spec = kinds[spec.lower()]
    if isinstance(spec, Optimizer):
        optimizer = spec
        if any(optimizer.state.values()):  # moves the state to where the parameters now are
            optimizer.load_state_dict(optimizer.state_dict())
    elif isinstance(spec, type) and _is_required(spec, "lr") and isinstance(lr, float):
        optimizer = spec(list(parameters.values()), lr=lr)
    else:
        optimizer = spec(list(parameters.values())) if callable(spec) else spec
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must be a torch.optim name, class or instance, or a function from the parameters "
            f"to an optimizer; got {optimizer!r:.80}."
        )
    if not set(held_by(optimizer)) <= set(parameters.values()):
        raise ValueError(
            "The optimizer holds parameters that are not this module's, so they would never train. "
            "Build it on module.parameters(), or give it by name: compile('adam', ...)."
        )
    return optimizer


def check_unchanged(known: Collection[Tensor], parameters: Mapping[str, nn.Parameter], optimizers: Optimizers) -> None:
    held = {parameter for optimizer in optimizers for parameter in held_by(optimizer)}
    new = [name for name, p in parameters.items() if p.requires_grad and p not in known and p not in held]
    if new:
        raise ValueError(f"The optimizer does not know {abridged(new)}, added since compile. Compile again.")
    if not any(parameter.requires_grad for parameter in held):
        raise ValueError("Every parameter is frozen, so nothing can train. Call requires_grad_(True) on some.")


def held_by(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def reset_optimizer(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, torch.optim.Adagrad):
        optimizer.state.clear()
        return
    for state in optimizer.state.values():  # Adagrad makes its state when it is built, not at a step
        state["step"].zero_()
        state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])


def _is_required(function: Any, name: str) -> bool:
    parameter = inspect.signature(function).parameters.get(name)
    return parameter is not None and parameter.default is inspect.Parameter.empty
