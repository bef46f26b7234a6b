"""Building, checking and resetting torch optimizers."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from fitkit._utils.checks import one_of
from fitkit._utils.names import abridged
from fitkit._utils.types import StateDict

OptimizerLike: TypeAlias = str | type[Optimizer] | Optimizer | Callable[[list[nn.Parameter]], Optimizer]


class Optimizers:
    """A model's optimizers, each under the glob of the parameters that it trains, and their loss scaler.

    `names` gives the name of each parameter, under which a saved state finds it again.
    """

    def __init__(self, by_glob: dict[str, Optimizer], names: dict[Tensor, str], scaler: GradScaler | None) -> None:
        self.by_glob, self.names, self.scaler = by_glob, names, scaler
        self.needs_closure = any(_is_required(type(optimizer).step, "closure") for optimizer in self)

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(self.by_glob.values())

    @property
    def first(self) -> Optimizer:
        return next(iter(self))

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

    def state_dict(self) -> StateDict:
        by_glob = {
            glob: {"kind": type(each).__name__, "groups": self._group_names(each), "state": each.state_dict()}
            for glob, each in self.by_glob.items()
        }
        return {"by_glob": by_glob, "scaler": self.scaler and self.scaler.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        parameters = {name: parameter for parameter, name in self.names.items()}
        for glob, optimizer in self.by_glob.items():
            saved = state["by_glob"][glob]
            optimizer.param_groups[:] = [{"params": [parameters[name] for name in group]} for group in saved["groups"]]
            optimizer.load_state_dict(saved["state"])
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def contrast(self, state: StateDict) -> tuple[dict[str, object], dict[str, object]]:
        """The facts of a saved state and of these optimizers, which must be equal for it to load."""
        saved = state["by_glob"].values()
        there = {name for each in saved for group in each["groups"] for name in group}
        here = {name for optimizer in self for group in self._group_names(optimizer) for name in group}
        return (
            {"optimizer": " and ".join(each["kind"] for each in saved), "optimized alone": sorted(there - here)},
            {"optimizer": self.name, "optimized alone": sorted(here - there)},
        )

    def check_unchanged(self, parameters: Mapping[str, nn.Parameter]) -> None:
        held = {parameter for optimizer in self for parameter in held_by(optimizer)}
        new = [name for name, p in parameters.items() if p.requires_grad and p not in self.names and p not in held]
        if new:
            raise ValueError(f"The optimizer does not know {abridged(new)}, added since compile. Compile again.")
        if not any(parameter.requires_grad for parameter in held):
            raise ValueError("Every parameter is frozen, so nothing can train. Call requires_grad_(True) on some.")

    def _group_names(self, optimizer: Optimizer) -> list[list[str]]:
        return [[self.names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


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
