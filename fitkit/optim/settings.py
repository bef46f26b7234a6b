"""The table of settings: named numbers that can change while training.

A setting has one value for each of its places, such as a parameter or a dropout layer. A row of `TABLE`
says where those values live. `compile`, `set`, `Schedule`, History, checkpoints and `compare` read the
table, and know no setting by name.
"""

import copy
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

from torch import nn
from torch.optim import Optimizer, Rprop

from fitkit._utils import keras_names, private
from fitkit._utils.checks import number
from fitkit._utils.names import matches, select
from fitkit._utils.types import StateDict
from fitkit.objectives.objective import Objective
from fitkit.optim.optimizers import Optimizers, held_by
from fitkit.optim.places import DropoutRate, GroupOption, LabelSmoothing, Setting, Values, WeightRule

SettingValue: TypeAlias = float | Mapping[str, float]  # one number, or numbers by name glob
HAS_DROPOUT = (private.Dropout, nn.MultiheadAttention, nn.RNNBase)


TABLE: dict[str, Setting] = {
    "lr": GroupOption("lr"),
    "momentum": GroupOption("momentum", below=1.0),
    "weight_decay": GroupOption("weight_decay"),
    "dropout": DropoutRate(),
    "l1": WeightRule("l1"),
    "max_weight_norm": WeightRule("max_weight_norm"),
    "label_smoothing": LabelSmoothing(),
}


def check_name(name: str) -> Setting:
    if name not in TABLE:
        keras_names.check_name("setting", name)
        raise TypeError(f"{name!r} is not a setting. The settings are {', '.join(TABLE)}.")
    return TABLE[name]


def check_value(name: str, value: Any) -> float:
    return number(name, value, below=check_name(name).below)


class Override:
    """Controls one setting during a fit. The setting returns to its earlier value afterwards."""

    def __init__(self, name: str, write: Callable[[str, float], bool]) -> None:
        self._name, self._write = name, write

    def set(self, value: float) -> bool:
        """Change the setting, and return whether its value changed."""
        return self._write(self._name, check_value(self._name, value))


class Settings:
    """The settings of one compiled model.

    Attributes:
        recomputed: For each setting, the places that a schedule keeps overwriting in this fit, with its name.
    """

    def __init__(self, objective: Objective, optimizers: Optimizers, no_decay: Iterable[str]) -> None:
        module = objective.module
        self.module, self.optimizers, self.objective = module, optimizers, objective
        self.dropouts = _dropouts(module)
        self.rules: dict[str, Values] = {}
        self.exempt = _exempt(module, no_decay)
        self.has_scheduler = False
        self.recomputed: dict[str, dict[str, str]] = {}
        self._ratios: dict[str, Values] = {}
        self._before_fit: dict[str, Values] = {}
        self._globs: dict[str, list[str]] = {}  # the globs that each setting was last set with
        self._labels: dict[str, dict[str, str]] = {}

    def current(self) -> Values:
        """Return the largest value of each setting that applies to this model."""
        return {name: value for name, setting in TABLE.items() if (value := setting.largest(self)) is not None}

    def logged(self) -> Values:
        """Return the current settings, plus each parameter group's value where the groups differ."""
        return self.current() | self.of_groups()

    def of_groups(self) -> Values:
        """The options that differ between parameter groups, apart from `no_decay`, under names like `lr/head.*`."""
        if len(self.optimizers.groups) == 1:
            return {}
        found: Values = {}
        for name in (name for name, setting in TABLE.items() if isinstance(setting, GroupOption)):
            values = TABLE[name].read(self)
            values = {p: v for p, v in values.items() if p not in self.exempt} if name == "weight_decay" else values
            labels = self._labels.get(name) or dict.fromkeys(values, "")
            if len({(labels.get(p), value) for p, value in values.items()}) > len(set(labels.values())):
                labels = self._labels[name] = self._label_groups(name, values)
            found |= {f"{name}/{labels[place]}": value for place, value in values.items() if labels.get(place)}
        return found

    def is_overridden(self, name: str) -> bool:
        return name in self._before_fit

    def set(self, changes: Mapping[str, Any], is_first: bool = False) -> None:
        """Change settings permanently. If one is refused, none changes. `is_first` is for the call by `compile`."""
        for name in changes.keys() & self.recomputed.keys():
            self._check_lasts(name, changes[name])
        planned = {name: self._plan(name, value, is_first) for name, value in changes.items()}
        if "lr" in planned and planned["lr"] != self._read("lr"):
            self._check_rate_counts(has_stepped_only=True)
        for name, values in planned.items():
            TABLE[name].write(self, values)
            if name in self._before_fit:
                self._before_fit[name] |= {place: values[place] for place in self._places(name, changes[name])}

    def reserve(self, name: str, by: str, optimizer: Optimizer | None = None) -> None:
        """Make `set` refuse a setting that `by` keeps overwriting, in one optimizer or everywhere."""
        places = [self.optimizers.names[p] for p in held_by(optimizer)] if optimizer else self._read(name)
        self.recomputed.setdefault(name, {}).update(dict.fromkeys(places, by))

    def apply_exemption(self) -> None:
        """Move the `no_decay` parameters to groups of their own now, since groups cannot split under a scheduler."""
        if self.exempt and (values := TABLE["weight_decay"].read(self)):
            for shift in (1, 0):
                apart = {place: 0.0 if place in self.exempt else value + shift for place, value in values.items()}
                TABLE["weight_decay"].write(self, apart)

    def override(self, name: str) -> "Override":
        """Record a setting's current values, so that `end_overrides` can restore them."""
        if name == "lr":
            self._check_rate_counts(has_stepped_only=False)
        self._before_fit.setdefault(name, self._read(name))
        return Override(name, self._set_for_now)

    def end_overrides(self) -> None:
        while self._before_fit:
            name, values = self._before_fit.popitem()
            if values:
                TABLE[name].write(self, values)

    def state_dict(self) -> StateDict:
        values = {name: setting.read(self) for name, setting in TABLE.items()}
        extras = {"ratios": self._ratios, "before_fit": self._before_fit, "exempt": sorted(self.exempt)}
        return copy.deepcopy({"values": values, **extras})

    def load_state_dict(self, state: StateDict, keep: Collection[str] = ()) -> None:
        """Load all settings except those in `keep`. Overrides saved during a fit apply until `end_overrides`."""

        def merged(present: dict[str, Values], saved: dict[str, Values]) -> dict[str, Values]:
            return {n: v for n, v in saved.items() if n not in keep} | {n: v for n, v in present.items() if n in keep}

        self.exempt = self.exempt if "weight_decay" in keep else self.exempt | set(state["exempt"])
        self._ratios = merged(self._ratios, state["ratios"])
        before_fit = {name: self._placed(name, values) for name, values in state["before_fit"].items()}
        self._before_fit = merged(self._before_fit, before_fit)
        for name, values in merged({}, state["values"]).items():
            if placed := self._placed(name, values):
                TABLE[name].write(self, placed)
        self.apply_exemption()

    def _placed(self, name: str, saved: Values) -> Values:
        """Saved values, for the places that this model has."""
        places = TABLE[name].read(self)
        placed = {place: saved.get(place, now) for place, now in places.items()}
        return placed | dict.fromkeys(self.exempt & placed.keys(), 0.0) if name == "weight_decay" else placed

    def _set_for_now(self, name: str, value: float) -> bool:
        if name not in self._before_fit:
            raise ValueError(f"This override's fit is over. To change {name} permanently, use model.set({name}=...).")
        if TABLE[name].keeps_ratios and TABLE[name].largest(self) == value:
            return False
        before, values = self._read(name), self._plan(name, value)
        if values != before:
            TABLE[name].write(self, values)
        return values != before

    def _read(self, name: str) -> Values:
        values = check_name(name).read(self)
        if not values:
            reason = TABLE[name].refusal.format(optimizer=self.optimizers.name, loss=self.objective.name)
            raise ValueError(f"{name} cannot be set: {reason}.")
        return values

    def _places(self, name: str, value: Any) -> list[str]:
        """The places that `value` is meant for: those that its globs match, or all of them for a number."""
        places = self._read(name)
        if not isinstance(value, Mapping):
            return list(places)
        return [place for pattern in value for place in select(name, pattern, places)]

    def _check_lasts(self, name: str, value: Any) -> None:
        for place in self._places(name, value):
            if by := self.recomputed[name].get(place):
                raise ValueError(
                    f"set({name}={value!r}) would not last, because {by} keeps recomputing {name} during this fit. "
                    f"Call set between two fits, or put the change in one schedule: Schedule({name}=lambda epoch: ...)."
                )

    def _check_rate_counts(self, has_stepped_only: bool) -> None:
        for optimizer in self.optimizers:
            if isinstance(optimizer, Rprop) and (optimizer.state or not has_stepped_only):
                raise ValueError(
                    "Rprop reads lr only at its first step, so a later change would have no effect. "
                    "Use a fixed rate, as in compile('rprop', loss, lr=0.01), or another optimizer."
                )

    def _label_groups(self, name: str, values: Values) -> dict[str, str]:
        """Label each parameter by the glob of this setting or its optimizer, or else by its group's name or number."""
        labels: dict[str, str] = {}
        for glob, optimizer in self.optimizers.by_glob.items():
            own = glob if len(self.optimizers.by_glob) > 1 else ""
            groups = [[self.optimizers.names[p] for p in group["params"]] for group in optimizer.param_groups]
            places = [place for group in groups for place in group if place in values]
            globs = self._globs.get(name, ()) if len({values[place] for place in places}) > 1 or not own else ()
            chosen = {place: next((each for each in globs if matches(place, each)), "") for place in places}
            if len({(chosen[place], values[place]) for place in places}) > len(set(chosen.values())):
                titles = [str(group.get("name", number)) for number, group in enumerate(optimizer.param_groups)]
                chosen = {p: title for title, group in zip(titles, groups, strict=True) for p in group if p in values}
            labels |= {place: "/".join(filter(None, (own, title))) or "*" for place, title in chosen.items()}
        return labels

    def _plan(self, name: str, value: Any, is_first: bool = False) -> Values:
        values = self._read(name)
        if isinstance(value, Mapping):
            self._ratios.pop(name, None)
            for pattern in reversed(list(value)):  # so that the first match wins
                values |= dict.fromkeys(select(name, pattern, values), check_value(name, value[pattern]))
            self._globs[name] = list(value)
        else:
            value = check_value(name, value)
            # Ratios are remembered, so that they are not lost when the value is set to zero.
            if TABLE[name].keeps_ratios and 0 < (largest := max(values.values())) < math.inf:
                self._ratios[name] = {place: each / largest for place, each in values.items()}
                if isinstance(TABLE[name], GroupOption) and name not in self._globs:
                    self._part_optimizers(name, values, is_first)
            values = {place: value * self._ratios.get(name, {}).get(place, 1.0) for place in values}
        if name == "weight_decay":
            values |= dict.fromkeys(self.exempt & values.keys(), 0.0)
        return values

    def _part_optimizers(self, name: str, values: Values, is_first: bool) -> None:
        """Give each optimizer the full value from `compile`. The user did not choose the ratio of their defaults."""
        for optimizer in self.optimizers:
            own = {place: values[place] for p in held_by(optimizer) if (place := self.optimizers.names[p]) in values}
            largest = max(own.values(), default=0)
            if is_first or not largest:
                self._ratios[name] |= {place: each / largest if largest else 1.0 for place, each in own.items()}


def _dropouts(module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    found: dict[str, tuple[nn.Module, str]] = {}
    for name, layer in module.named_modules():
        is_stacked = isinstance(layer, nn.RNNBase) and layer.num_layers > 1
        if isinstance(layer, private.Dropout):
            found[name] = layer, "p"
        elif isinstance(layer, nn.MultiheadAttention) or is_stacked:
            found[name] = layer, "dropout"
    return found


def _exempt(module: nn.Module, no_decay: Iterable[str]) -> set[str]:
    names = [name for name, _ in module.named_parameters()]
    exempt: set[str] = set()
    for pattern in [no_decay] if isinstance(no_decay, str) else no_decay:
        if pattern == "bias":
            exempt |= {name for name in names if "bias" in name.rpartition(".")[2]}
        elif pattern == "norm":
            for prefix, layer in module.named_modules():
                if any(re.search(r"Norm(\dd|Base)?$", kind.__name__) for kind in type(layer).__mro__):
                    exempt |= {name for name, _ in layer.named_parameters(prefix, recurse=False)}
        else:
            exempt |= set(select("no_decay", pattern, names))
    return exempt
