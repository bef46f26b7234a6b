"""A model's optimizers: stepping them, switching their modes, and saving them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from fitkit._utils.checks import one_of
from fitkit._utils.files import differences
from fitkit._utils.names import abridged, described_options
from fitkit._utils.types import StateDict
from fitkit.optim.closures import Closures, step_without_closure
from fitkit.optim.resetting import is_foreign, reset_optimizer

ALL = "*"  # the glob of a model's only optimizer
_DENSE_ONLY = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.NAdam, torch.optim.RAdam)
_SETTINGS = ("params", "param_names", "lr", "momentum", "betas", "weight_decay")
LEAST_SCALE = 2.0**-24  # forty steps in a row have overflowed by then


class ParameterNames(dict[Tensor, str]):
    """Also names a parameter that the user hands to an optimizer later, as `add_param_group` does."""

    def __init__(self, parameters: Callable[[], Mapping[str, Tensor]]) -> None:
        super().__init__({parameter: name for name, parameter in parameters().items()})
        self._parameters = parameters

    def __missing__(self, parameter: Tensor) -> str:
        name = next((name for name, each in self._parameters().items() if each is parameter), "added")
        return self.setdefault(parameter, f"{name} #{len(self)}" if name in self.values() else name)


class Optimizers:
    """A model's optimizers, each under the glob of the parameters that it trains, and their loss scaler.

    Attributes:
        names: The name of each parameter, under which a saved state finds it again.
        closures: The `Closures` of each optimizer.
        with_modes: Those that have `train` and `eval`, as schedule-free ones do. In eval mode they put other weights
            in the module: the ones to validate and to keep.
    """

    def __init__(self, by_glob: dict[str, Optimizer], names: dict[Tensor, str], scaler: GradScaler | None) -> None:
        self.by_glob, self.names, self.scaler = by_glob, names, scaler
        self.closures = [Closures(optimizer) for optimizer in self]
        self.with_modes: list[Any] = [each for each in self if hasattr(each, "train") and hasattr(each, "eval")]
        self.is_training = False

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

    @property
    def defaults(self) -> dict[str, str]:
        """The options that the optimizers were built with, as text."""
        return {
            name if glob == ALL else f"{name} of {glob}": value
            for glob, optimizer in self.by_glob.items()
            for name, value in described_options(getattr(optimizer, "defaults", {})).items()
            if " at 0x" not in value
        }

    def note_rates(self) -> None:
        """Copy `lr` into each optimizer's `defaults`, where some Hugging Face schedules read their peak rate."""
        for optimizer in self:
            rates = [group["lr"] for group in optimizer.param_groups if isinstance(group.get("lr"), float)]
            if rates and "lr" in getattr(optimizer, "defaults", ()):
                optimizer.defaults["lr"] = max(rates)

    def forget_weights(self) -> None:
        """Reset other packages' optimizers after loading new weights, since they may hold a copy of the old ones."""
        for optimizer in filter(is_foreign, self):
            reset_optimizer(optimizer)

    def chosen(self, glob: str | None) -> list[Optimizer]:
        if glob is not None:
            one_of("The glob of an optimizer", glob, self.by_glob)
        return list(self) if glob is None else [self.by_glob[glob]]

    def zero_grad(self) -> None:
        for optimizer in self:
            optimizer.zero_grad()

    def step(self, chosen: list[Optimizer]) -> None:
        for optimizer in chosen:
            step_without_closure(optimizer, partial(self.scaler.step, optimizer) if self.scaler else optimizer.step)
        if self.scaler:
            self.scaler.update()
            if self.scaler.get_scale() < LEAST_SCALE:
                self.scaler.update(1.0)
                raise FloatingPointError(
                    "The gradients are not finite at any scale of the loss, so precision='fp16' skips every update. "
                    "Look for a NaN in the backward pass, or try precision='bf16'."
                )

    def step_with_closure(self, loss: Tensor, recompute: Callable[[], Tensor]) -> None:
        self.closures[0].step(loss, recompute)

    def train(self, mode: bool) -> None:
        self.is_training = mode
        for optimizer in self.with_modes:
            optimizer.train() if mode else optimizer.eval()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Temporarily put a schedule-free optimizer's evaluation weights in the module."""
        was_training = self.is_training
        try:
            if was_training:
                self.train(False)
            yield
        finally:
            if was_training:
                self.train(True)

    def state_dict(self) -> StateDict:
        by_glob = {
            glob: {"kind": type(each).__name__, "groups": self._group_names(each), "state": each.state_dict()}
            for glob, each in self.by_glob.items()
        }
        return {"by_glob": by_glob, "scaler": self.scaler and self.scaler.state_dict(), "is_training": self.is_training}

    def load_state_dict(self, state: StateDict) -> None:
        """Load the weights afterwards, since a change of mode may move them."""
        self.train(state["is_training"])
        parameters = {name: parameter for parameter, name in self.names.items()}
        for glob, optimizer in self.by_glob.items():
            saved = state["by_glob"][glob]
            if saved["groups"] != self._group_names(optimizer):
                optimizer.param_groups[:] = [{"params": [parameters[n] for n in group]} for group in saved["groups"]]
            optimizer.load_state_dict(saved["state"])
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def load_changed(self, state: StateDict, changed: Collection[str], keeps_rates: bool) -> None:
        """Take the saved state of each parameter whose optimizer is of the same kind, but keep the present groups.

        A group takes the saved options too, apart from the settings and those that have `changed`.
        """
        self.train(state["is_training"])
        for optimizer in self:
            saved = {
                name: (each["state"]["state"].get(place), options)
                for each in state["by_glob"].values()
                if each["kind"] == type(optimizer).__name__
                for names, options in zip(each["groups"], each["state"]["param_groups"], strict=True)
                for name, place in zip(names, options["params"], strict=True)
            }
            own = optimizer.state_dict()
            for names, group in zip(self._group_names(optimizer), own["param_groups"], strict=True):
                pairs = zip(group["params"], names, strict=True)
                own["state"] |= {place: saved[name][0] for place, name in pairs if saved.get(name, (None,))[0]}
                options: dict[str, Any] = next((saved[name][1] for name in names if name in saved), {})
                known = getattr(optimizer, "defaults", {}) if keeps_rates else options
                group |= {key: options[key] for key in (options.keys() & known.keys()) - {*_SETTINGS, *changed}}
            optimizer.load_state_dict(own)
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def differences(self, training: StateDict) -> dict[str, str]:
        """Return the differences that prevent a saved model's optimizer state from loading into these optimizers."""
        saved = training["optimizers"]["by_glob"]
        there = {_placed(name, glob) for glob, each in saved.items() for group in each["groups"] for name in group}
        here = {_placed(self.names[p], glob) for glob, optimizer in self.by_glob.items() for p in held_by(optimizer)}
        return differences(
            {
                "optimizer": " and ".join(each["kind"] for each in saved.values()),
                "unmatched parameters": sorted(there - here),
            },
            {"optimizer": self.name, "unmatched parameters": sorted(here - there)},
        )

    def check_unchanged(self, parameters: Mapping[str, nn.Parameter]) -> None:
        held = set(held_by(*self))
        new = [name for name, p in parameters.items() if p.requires_grad and p not in self.names and p not in held]
        if new:
            raise ValueError(f"The module has gained the parameters {abridged(new)} since compile. Compile again.")
        self.check_matched(parameters)
        if not any(parameter.requires_grad for parameter in held):
            raise ValueError("Every parameter is frozen, so nothing can train. Call model.unfreeze() first.")

    def check_matched(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """A parameter that no glob matches was frozen at `compile`, and must stay so."""
        if ALL in self.by_glob:
            return
        held = set(held_by(*self))
        if loose := [name for name, p in parameters.items() if p.requires_grad and p not in held]:
            raise ValueError(f"No optimizer's glob matches {abridged(loose)}, so they cannot train. Compile again.")

    def check_gradients(self) -> None:
        """Refuse gradients that an optimizer cannot take, before any other optimizer has made its update."""
        for optimizer in self:
            kind = type(optimizer)
            for parameter in held_by(optimizer) if kind in (*_DENSE_ONLY, torch.optim.SparseAdam) else ():
                if parameter.grad is not None and parameter.grad.is_sparse == (kind in _DENSE_ONLY):
                    raise ValueError(
                        f"{kind.__name__} cannot take the {'sparse' if parameter.grad.is_sparse else 'dense'} gradient "
                        f"of {self.names[parameter]!r}. Give sparse embeddings an optimizer of their own, and no l1: "
                        "{'embedding.*': 'sparseadam', '*': 'adam'}."
                    )

    def _group_names(self, optimizer: Optimizer) -> list[list[str]]:
        return [[self.names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


def held_by(*optimizers: Optimizer) -> list[nn.Parameter]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def _placed(name: str, glob: str) -> str:
    return name if glob == ALL else f"{name} under {glob}"
