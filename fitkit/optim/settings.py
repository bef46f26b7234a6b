"""The table of settings: named numbers that can change while training.

A setting has one value for each of its places, such as a parameter or a dropout layer. A row of `TABLE`
says where those values live. `compile`, `set`, `Schedule`, History, checkpoints and `compare` read the
table, and know no setting by name.
"""

import copy
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from torch import nn
from torch.optim import Optimizer

from fitkit._utils import private
from fitkit._utils.checks import number
from fitkit._utils.names import select
from fitkit._utils.types import StateDict
from fitkit.objectives.objective import Objective
from fitkit.optim.optimizers import Optimizers
from fitkit.optim.weight_rules import weights_of

Values = dict[str, float]
SettingValue: TypeAlias = float | Mapping[str, float]  # one number, or numbers by name glob
HAS_DROPOUT = (private.Dropout, nn.MultiheadAttention, nn.RNNBase)


class Setting:
    """Where one setting's values live. `read` gives nothing where the model has no place for it."""

    below = math.inf
    keeps_ratios = True
    refusal = ""

    def read(self, settings: "Settings") -> Values:
        raise NotImplementedError

    def write(self, settings: "Settings", values: Values) -> None:
        raise NotImplementedError

    def largest(self, settings: "Settings") -> float | None:
        return max(self.read(settings).values(), default=None)


class GroupOption(Setting):
    """An entry of the optimizer's parameter groups."""

    def __init__(self, key: str, below: float = math.inf) -> None:
        self.key, self.below = key, below
        self.refusal = "{optimizer} has no such option"

    def read(self, settings: "Settings") -> Values:
        groups = [(group, self._get(group)) for group in settings.optimizers.groups]
        return {
            settings.optimizers.names[p]: value for group, value in groups if value is not None for p in group["params"]
        }

    def largest(self, settings: "Settings") -> float | None:
        values = [value for group in settings.optimizers.groups if (value := self._get(group)) is not None]
        return max(values) if values else None

    def write(self, settings: "Settings", values: Values) -> None:
        for optimizer in settings.optimizers:
            self._write_groups(optimizer, settings, values)

    def _write_groups(self, optimizer: Optimizer, settings: "Settings", values: Values) -> None:
        groups = []
        for group in optimizer.param_groups:
            places: dict[float | None, list[int]] = {}
            for index, parameter in enumerate(group["params"]):
                places.setdefault(values.get(settings.optimizers.names[parameter]), []).append(index)
            for value, indexes in places.items() if places else [(None, [])]:
                groups.append((group if len(places) <= 1 else _part_of(group, indexes), value))
        if len(groups) > len(optimizer.param_groups) and settings.fixed_groups_reason:
            raise ValueError(f"{self.key} cannot differ within a parameter group {settings.fixed_groups_reason}.")
        optimizer.param_groups[:] = [group for group, _ in groups]
        for group, value in groups:
            if value is None or value == self._get(group):
                continue
            if self._is_beta(group):
                group["betas"] = (value, *group["betas"][1:])
            else:
                group[self.key] = value

    def _is_beta(self, group: dict[str, Any]) -> bool:
        return self.key == "momentum" and "momentum" not in group and "betas" in group

    def _get(self, group: dict[str, Any]) -> float | None:
        value = group["betas"][0] if self._is_beta(group) else group.get(self.key)
        return None if value is None else float(value)


class DropoutRate(Setting):
    """The rate of each dropout layer, attention layer and stacked recurrent layer."""

    below = 1.0
    keeps_ratios = False
    refusal = "the module has no dropout layer, attention layer or stacked recurrent layer. Add nn.Dropout(0.0)"

    def read(self, settings: "Settings") -> Values:
        return {name: float(getattr(layer, key)) for name, (layer, key) in settings.dropouts.items()}

    def write(self, settings: "Settings", values: Values) -> None:
        for name, value in values.items():
            setattr(*settings.dropouts[name], value)


class WeightRule(Setting):
    """A number that the training step applies to each weight with two or more dimensions."""

    refusal = "the module has no weights with two or more dimensions"

    def __init__(self, key: str) -> None:
        self.key = key

    def read(self, settings: "Settings") -> Values:
        in_force = settings.rules.get(self.key, {})
        return {name: in_force.get(name, 0.0) for name in weights_of(settings.module)}

    def largest(self, settings: "Settings") -> float | None:
        return max(settings.rules.get(self.key, {}).values(), default=0.0)

    def write(self, settings: "Settings", values: Values) -> None:
        in_force = {name: value for name, value in values.items() if value}
        if in_force != settings.rules.get(self.key, {}):
            settings.rules[self.key] = in_force


class LabelSmoothing(Setting):
    """The share of each target that the training loss spreads over all classes."""

    below = 1.0
    refusal = "it needs the loss 'cross_entropy', 'nll', 'bce' or 'bce_with_logits', not {loss}"

    def read(self, settings: "Settings") -> Values:
        losses = settings.objective.heads.losses.items()
        return {name or "loss": loss.smoothing for name, loss in losses if loss.can_smooth}

    def write(self, settings: "Settings", values: Values) -> None:
        for name, loss in settings.objective.heads.losses.items():
            if loss.can_smooth:
                loss.smoothing = values[name or "loss"]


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
        raise TypeError(f"{name!r} is not a setting. The settings are {', '.join(TABLE)}.")
    return TABLE[name]


def check_value(name: str, value: Any) -> float:
    return number(name, value, below=check_name(name).below)


class Override:
    """One setting, taken over for the length of a fit. Afterwards it has its earlier value again."""

    def __init__(self, name: str, write: Callable[[str, float], bool]) -> None:
        self._name, self._write = name, write

    def set(self, value: float) -> bool:
        """Change the setting, and say whether that made a difference."""
        return self._write(self._name, check_value(self._name, value))


class Settings:
    """The settings of one compiled model."""

    def __init__(self, objective: Objective, optimizers: Optimizers, no_decay: Iterable[str]) -> None:
        module = objective.module
        self.module, self.optimizers, self.objective = module, optimizers, objective
        self.dropouts = _dropouts(module)
        self.rules: dict[str, Values] = {}
        self.exempt = _exempt(module, no_decay)
        self.fixed_groups_reason = "of LBFGS" if "LBFGS" in optimizers.name else ""
        self._ratios: dict[str, Values] = {}
        self._before_fit: dict[str, Values] = {}

    def current(self) -> Values:
        """Each setting that applies, by its largest value."""
        return {name: value for name, setting in TABLE.items() if (value := setting.largest(self)) is not None}

    def set(self, changes: Mapping[str, Any]) -> None:
        """Change settings for good: all of them, or none if one is refused."""
        planned = {name: self._plan(name, value) for name, value in changes.items()}
        for name, values in planned.items():
            TABLE[name].write(self, values)
            if name in self._before_fit:
                self._before_fit[name] = values

    def apply_exemption(self) -> None:
        """Give exempt parameters groups of their own now, which a running scheduler would not allow."""
        if self.exempt and (values := TABLE["weight_decay"].read(self)):
            for shift in (1, 0):
                apart = {place: 0.0 if place in self.exempt else value + shift for place, value in values.items()}
                TABLE["weight_decay"].write(self, apart)

    def override(self, name: str) -> "Override":
        """Note the present values of a setting, to which `end_overrides` returns it."""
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

    def load_state_dict(self, state: StateDict) -> None:
        """A state from inside a fit brings its overrides along, until `end_overrides`."""
        self._ratios, self.exempt = dict(state["ratios"]), self.exempt | set(state["exempt"])
        self._before_fit = {name: self._placed(name, values) for name, values in state["before_fit"].items()}
        for name, values in state["values"].items():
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
            raise ValueError(f"This override's fit is over. To change {name} for good, use model.set({name}=...).")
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

    def _plan(self, name: str, value: Any) -> Values:
        values = self._read(name)
        if isinstance(value, Mapping):
            self._ratios.pop(name, None)
            for pattern in reversed(list(value)):  # so that the first match wins
                values |= dict.fromkeys(select(name, pattern, values), check_value(name, value[pattern]))
        else:
            value = check_value(name, value)
            # Ratios are remembered, so that they survive a stretch at zero.
            if TABLE[name].keeps_ratios and 0 < (largest := max(values.values())) < math.inf:
                self._ratios[name] = {place: each / largest for place, each in values.items()}
            values = {place: value * self._ratios.get(name, {}).get(place, 1.0) for place in values}
        if name == "weight_decay":
            values |= dict.fromkeys(self.exempt & values.keys(), 0.0)
        return values


def _part_of(group: dict[str, Any], indexes: list[int]) -> dict[str, Any]:
    listed = {key: [group[key][index] for index in indexes] for key in ("params", "param_names") if key in group}
    return group | listed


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
