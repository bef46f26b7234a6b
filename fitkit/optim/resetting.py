"""Resetting an optimizer to its state before the first step."""

import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

_WEIGHTS = object()  # stands for a copy of the parameter, such as Lookahead's slow weights
# Most optimizers create their state at the first step. For those that do so when built, this holds the initial state.
_FIRST_STATES: WeakKeyDictionary[Optimizer, dict[Any, dict[str, Any]]] = WeakKeyDictionary()


def is_foreign(optimizer: Optimizer) -> bool:
    return not type(optimizer).__module__.startswith("torch.")


def note_first_state(optimizer: Optimizer) -> None:
    for each in filter(is_foreign, _with_inner(optimizer)):
        states = {parameter: state for parameter, state in each.state.items() if isinstance(parameter, Tensor)}
        copies = _keys_of_copies(states)
        _FIRST_STATES[each] = {
            parameter: {key: _WEIGHTS if key in copies else copy.deepcopy(value) for key, value in state.items()}
            for parameter, state in states.items()
        }


def reset_optimizer(optimizer: Optimizer) -> None:
    for each in reversed(_with_inner(optimizer)):
        if isinstance(each, torch.optim.Adagrad):
            for state in each.state.values():
                state["step"].zero_()
                state["sum"].fill_(each.defaults["initial_accumulator_value"])
            continue
        each.state.clear()
        for parameter, first in _FIRST_STATES.get(each, {}).items():
            fresh = {key: parameter.detach().clone() if v is _WEIGHTS else copy.deepcopy(v) for key, v in first.items()}
            each.state[parameter] = fresh


def _with_inner(optimizer: Optimizer) -> list[Optimizer]:
    return [optimizer, *(value for value in vars(optimizer).values() if isinstance(value, Optimizer))]


def _keys_of_copies(states: dict[Any, dict[str, Any]]) -> set[str]:
    """Return the state keys that hold a copy of the weights. All parameters must match, since zeros match by chance."""
    pairs = [(key, value, parameter) for parameter, state in states.items() for key, value in state.items()]
    differing = {key for key, value, parameter in pairs if not (isinstance(value, Tensor) and value.equal(parameter))}
    return {key for key, _, _ in pairs} - differing
