"""The optimizers that `compile` describes, each with its own parameters."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.optim import Optimizer

from fitkit._utils.checks import one_of
from fitkit._utils.names import abridged, select
from fitkit.optim.optimizers import ALL, held_by
from fitkit.optim.resetting import note_first_state

OneOptimizer: TypeAlias = str | type[Optimizer] | Optimizer | Callable[[list[nn.Parameter]], Optimizer]
OptimizerLike: TypeAlias = OneOptimizer | Mapping[str, OneOptimizer]
_INTERFACE = ("param_groups", "state", "step", "zero_grad", "state_dict", "load_state_dict")


def build_optimizers(spec: OptimizerLike, parameters: Mapping[str, nn.Parameter], lr: object) -> dict[str, Optimizer]:
    """An optimizer for each glob. Frozen parameters are included, so that they train once they are unfrozen."""
    if not parameters:
        raise ValueError("The module has no parameters to train. Add a layer that has some, such as nn.Linear.")
    if not isinstance(spec, Mapping):
        return {ALL: _build(spec, parameters, lr)}
    remaining, by_glob = dict(parameters), {}
    for glob, each in spec.items():
        own = {name: remaining.pop(name) for name in select("optimizer", glob, parameters) if name in remaining}
        if not own:
            raise ValueError(
                f"optimizer: earlier globs take every parameter that {glob!r} matches. Put it first, or drop it."
            )
        by_glob[glob] = _build(each, own, lr, glob)
    if unmatched := [name for name, parameter in remaining.items() if parameter.requires_grad]:
        raise ValueError(
            f"No optimizer's glob matches {abridged(unmatched)}. End the dict with one for the rest, as in "
            "{..., '*': 'adam'}, or freeze them first."
        )
    if not by_glob:
        raise ValueError("optimizer must map globs to optimizers, as in {'head.*': 'adam', '*': 'sgd'}; got {}.")
    return by_glob


def _build(spec: Any, parameters: Mapping[str, nn.Parameter], lr: object, glob: str | None = None) -> Optimizer:
    if isinstance(spec, str):
        kinds = {
            name.lower(): kind
            for name, kind in vars(torch.optim).items()
            if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
        }
        one_of("An optimizer given by name", spec.lower(), sorted(kinds))
        spec = kinds[spec.lower()]
    if spec is getattr(torch.optim, "Muon", object()):
        _check_matrices(parameters)
    if _is_optimizer(spec):
        optimizer = spec
        if any(optimizer.state.values()):  # moves the state to where the parameters now are
            optimizer.load_state_dict(optimizer.state_dict())
    elif isinstance(spec, type) and (first_lr := _first_lr(spec, lr)) is not None:
        optimizer = spec(list(parameters.values()), lr=first_lr)
    else:
        optimizer = spec(list(parameters.values())) if callable(spec) else spec
    if not _is_optimizer(optimizer):
        raise TypeError(
            "optimizer must be a torch.optim name, class or instance, or a function from the parameters "
            f"to an optimizer; got {optimizer!r:.80}."
        )
    note_first_state(optimizer)
    held = set(held_by(optimizer))
    if not held <= set(parameters.values()):
        whose = "not this module's, so they would never train" if glob is None else f"not those of {glob!r}"
        raise ValueError(
            f"The optimizer holds parameters that are {whose}. Build it on the right ones, or give it by name, "
            "such as 'adam'."
        )
    if glob and (missing := [name for name, p in parameters.items() if p.requires_grad and p not in held]):
        raise ValueError(
            f"{glob!r} matches {abridged(missing)}, which its optimizer does not hold. "
            "Build the optimizer on all of the parameters that the glob matches."
        )
    return optimizer  # type: ignore[no-any-return]


def _is_optimizer(value: object) -> bool:
    """Some wrappers have an optimizer's interface without its base class."""
    return not isinstance(value, type) and all(hasattr(value, name) for name in _INTERFACE)


def _first_lr(kind: type, lr: object) -> object:
    """Return the `lr` to pass to the constructor. Some optimizers require one, or derive other options from it."""
    parameter = inspect.signature(kind).parameters.get("lr")
    if parameter is None or parameter.default is None:
        return None
    if parameter.default is inspect.Parameter.empty:
        return max(lr.values(), default=None) if isinstance(lr, Mapping) else lr
    return lr if isinstance(lr, float) and lr > 0 else None


def _check_matrices(parameters: Mapping[str, nn.Parameter]) -> None:
    if others := [name for name, parameter in parameters.items() if parameter.ndim != 2]:
        raise ValueError(
            f"Muon trains only matrices, but was given {abridged(others, 5)}. Give it the hidden layers' weights, "
            "and the rest to another optimizer, as in {'body.*.weight': 'muon', '*': 'adamw'}."
        )
