"""Reading `vary`: the variants of a comparison, each under its label."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from fitkit.data.forms import Batching, BatchSize
from fitkit.experiments.fits import Build, Recipe
from fitkit.optim.settings import TABLE, SettingValue, check_name

BASELINE = "baseline"
STOPPED_EARLY = "early stopping"
_Value: TypeAlias = SettingValue | BatchSize
Vary: TypeAlias = Mapping[str, _Value | Iterable[_Value] | Mapping[str, _Value] | Build]


def variants_of(baseline: Recipe, vary: Vary, grid: bool) -> dict[str, Recipe]:
    if not isinstance(vary, Mapping) or not vary:
        raise ValueError(f"vary must map settings to values, as in {{'dropout': [0.2, 0.5]}}; got {vary!r}.")
    variants: list[tuple[str, Recipe]] = []
    axes = {name: _values(name, given) for name, given in vary.items() if name in (*TABLE, "batch_size")}
    for name, given in vary.items():
        if name in axes and not grid:
            variants += [_changed(baseline, {name: value}) for value in axes[name]]
        elif name in axes and name == next(iter(axes)):
            crossed = itertools.product(*axes.values())
            variants += [_changed(baseline, dict(zip(axes, values, strict=True))) for values in crossed]
        elif name not in axes:
            variants.append((str(name), _labelled(baseline, name, given)))
    labels = [BASELINE, STOPPED_EARLY, *(label for label, _ in variants)]
    if taken := next((label for label in labels if labels.count(label) > 1), None):
        raise ValueError(f"The label {taken!r} is taken by another row of the report. Choose a different one.")
    return dict(variants)


def _values(name: str, given: Any) -> list[Any]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, Mapping | str) else [given]
    if not listed or len(set(map(str, listed))) < len(listed):
        raise ValueError(f"vary must give {name} one or more different values, got {given!r}.")
    return listed


def _labelled(baseline: Recipe, name: str, given: Any) -> Recipe:
    if isinstance(given, Mapping) and given:
        return _changed(baseline, given)[1]
    if not callable(given):
        try:
            check_name(name)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{error} Any other name labels a dict of settings, or another build function.") from None
    return replace(baseline, build=given)


def _changed(baseline: Recipe, changes: Mapping[str, Any]) -> tuple[str, Recipe]:
    settings = {name: value for name, value in changes.items() if name != "batch_size"}
    options = {"batch_size": Batching(changes["batch_size"]).size} if "batch_size" in changes else {}
    label = ", ".join(f"{name}={value}" for name, value in changes.items())
    return label, replace(baseline, changes=settings, options={**baseline.options, **options})
