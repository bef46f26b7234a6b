"""Where the values of each kind of setting live: in parameter groups, layers, the loss or the step."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from fitkit.optim.weight_rules import weights_of

if TYPE_CHECKING:
    from fitkit.optim.settings import Settings

Values = dict[str, float]


class Setting(ABC):
    """Reads and writes the values of one setting. `refusal` explains why a model may have no place for it."""

    below = math.inf
    keeps_ratios = True
    refusal = ""

    @abstractmethod
    def read(self, settings: "Settings") -> Values:
        """Return the value at each place, or nothing if the setting does not apply to this model."""

    @abstractmethod
    def write(self, settings: "Settings", values: Values) -> None:
        """Set the value at each place."""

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
        is_lbfgs = isinstance(optimizer, torch.optim.LBFGS)
        if len(groups) > len(optimizer.param_groups) and (is_lbfgs or settings.has_scheduler):
            reason = "with LBFGS" if is_lbfgs else "while a scheduler runs"
            advice = "Give a single number" if is_lbfgs else "Set it with the same globs before the fit"
            raise ValueError(f"{self.key} cannot differ within a parameter group {reason}. {advice}.")
        optimizer.param_groups[:] = [group for group, _ in groups]
        for group, value in groups:
            if value is None or value == self._get(group):
                continue
            if self._is_beta(group):
                group["betas"] = (value, *group["betas"][1:])
            else:
                group[self.key] = value
        if self.key == "momentum":
            add_momentum_buffers(optimizer)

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


def add_momentum_buffers(optimizer: Optimizer) -> None:
    """Add any missing momentum buffers. RMSprop creates them only at its first step, and only if it has momentum."""
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.RMSprop) else ():
        for parameter in filter(optimizer.state.get, group["params"] if group["momentum"] else ()):
            optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


def _part_of(group: dict[str, Any], indexes: list[int]) -> dict[str, Any]:
    listed = {key: [group[key][index] for index in indexes] for key in ("params", "param_names") if key in group}
    return group | listed
