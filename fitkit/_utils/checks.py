"""Argument checks whose errors give the rule and the value received."""

import importlib
import math
from collections.abc import Collection
from numbers import Integral, Real
from types import ModuleType

import numpy as np


def whole_number(name: str, value: object, least: int | None = 1) -> int:
    rule = f"{name} must be a whole number{f' of at least {least}' * (least is not None)}, got {value!r}."
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(rule)
    if least is not None and int(value) < least:
        raise ValueError(rule)
    return int(value)


def number(name: str, value: object, *, below: float = math.inf, positive: bool = False) -> float:
    """A finite number from 0 (or above it, if `positive`) up to but not including `below`."""
    limits = ("above 0" if positive else "of at least 0") + (f" and below {below:g}" * (below < math.inf))
    rule = f"{name} must be a finite number {limits}, got {value!r}."
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(rule)
    if not 0 <= float(value) < below or (positive and float(value) == 0):
        raise ValueError(rule)
    return float(value)


def flag(name: str, value: object) -> bool:
    """True or False. Anything else, such as "no", would count as one of them by accident."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def require(package: str, feature: str) -> ModuleType:
    """Import an optional package, or say how to get it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        name = {"sklearn": "scikit-learn"}.get(package, package)
        raise ModuleNotFoundError(f"{feature} needs {name}: pip install {name}", name=package) from error
