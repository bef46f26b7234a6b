"""Everything that `compile` decides."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from fitkit._utils.checks import flag, number, one_of, whole_number
from fitkit._utils.code import describe_code
from fitkit._utils.layers import half_precision_dtypes
from fitkit._utils.types import StateDict, Stateful
from fitkit.data.batch import Batch
from fitkit.data.dist import SINGLE_PROCESS, DistContext
from fitkit.objectives.forward import Result, call
from fitkit.objectives.hugging_face import predictions_in
from fitkit.objectives.losses import TorchLoss
from fitkit.objectives.objective import Objective
from fitkit.optim.closures import NEEDS_CLOSURE
from fitkit.optim.optimizers import Optimizers
from fitkit.optim.places import add_momentum_buffers
from fitkit.optim.schedulers import SchedulerLike, check_scheduler
from fitkit.optim.settings import Settings, SettingValue, check_name

_PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class TrainOptions:
    """The options of `compile` that are not settings."""

    augment: Callable[[Batch], Batch] | None = None
    scheduler: SchedulerLike | None = None
    clip_grad_norm: float | None = None
    accumulate: int = 1
    precision: str | None = None
    torch_compile: bool = False
    fast: bool = True
    prepare: Callable[[Any], object] | None = None
    own_step: Callable[..., object] | None = None  # the function `train_step`, where a subclass has its own

    def __post_init__(self) -> None:
        if self.prepare is not None and not callable(self.prepare):
            raise TypeError(f"prepare must be a function from a loader's batch to (x, y), got {self.prepare!r}.")
        if self.augment is not None and not callable(self.augment):
            raise TypeError(f"augment must be a function from a Batch to a Batch, got {self.augment!r}.")
        check_scheduler(self.scheduler)
        if self.clip_grad_norm is not None:
            self.clip_grad_norm = number("clip_grad_norm", self.clip_grad_norm, positive=True)
        self.accumulate = whole_number("accumulate", self.accumulate)
        self.torch_compile, self.fast = flag("torch_compile", self.torch_compile), flag("fast", self.fast)
        one_of("precision", self.precision, _PRECISIONS)
        if self.has_own_step and (self.accumulate > 1 or self.torch_compile):
            raise ValueError(
                "train_step makes whole updates in its own code, so it cannot be combined with accumulate or "
                "torch_compile. Override compute_loss instead, or compile the module yourself."
            )

    @property
    def has_own_step(self) -> bool:
        return self.own_step is not None

    def autocast(self, device: torch.device, cache: bool | None = None) -> AbstractContextManager[object]:
        dtype = _PRECISIONS[self.precision]
        return torch.autocast(device.type, dtype, cache_enabled=cache) if dtype else nullcontext()

    def forward(self, module: nn.Module, device: torch.device, x: Any) -> Any:
        with self.autocast(device):
            return predictions_in(call(module, x))


@dataclass
class TrainSetup:
    """A compiled model: the module with its objective, optimizers and settings. It outlives each fit."""

    module: nn.Module
    device: torch.device
    objective: Objective
    optimizers: Optimizers
    settings: Settings
    options: TrainOptions
    held: set[str]  # the layers that `freeze` keeps in eval mode

    def __post_init__(self) -> None:
        self._check_closures(SINGLE_PROCESS)
        self.first_settings: dict[str, object] = {}
        self.epochs_trained = 0

    def begin_with(self, settings: Mapping[str, SettingValue | None]) -> None:
        """Apply the settings given to `compile`."""
        for name in settings:
            check_name(name)
        self.settings.set({name: value for name, value in settings.items() if value is not None}, is_first=True)
        self.settings.apply_exemption()
        self.note_settings()

    def note_settings(self) -> None:
        """Record the settings that the script chose, before a callback or a checkpoint changes them."""
        self.optimizers.note_rates()
        self.settings.of_groups()  # names the groups while their values still differ
        self.first_settings = {**self.optimizers.defaults, **self.objective.loss_options()}
        for name, values in self.settings.state_dict()["values"].items():
            distinct = set(values.values())
            self.first_settings[name] = values if len(distinct) > 1 else max(distinct, default=None)

    @cached_property
    def described_code(self) -> dict[str, str]:
        """A description of the user's functions. It is cached, since training may change the numbers that they read."""
        losses = self.objective.heads.losses.items()
        functions = {
            f"the loss {name}".strip(): loss.function for name, loss in losses if not isinstance(loss, TorchLoss)
        }
        functions |= {"compute_loss": self.objective.custom_loss, "train_step": self.options.own_step}
        functions |= {"the function augment": self.options.augment, "the function prepare": self.options.prepare}
        return {name: "none" if function is None else describe_code(function) for name, function in functions.items()}

    def compute(self, batch: Batch, with_output: bool = False) -> Result:
        """The loss of one batch, and its output if that is asked for or a metric needs it."""
        with self.options.autocast(self.device):
            return self.objective.compute(batch, with_output)

    def check_trainable(self, dist: DistContext) -> None:
        self.optimizers.check_unchanged(self.objective.parameters())
        if self.options.precision and (halves := half_precision_dtypes(self.module)):
            raise ValueError(
                f"precision={self.options.precision!r} computes in 16 bits but needs float32 weights. The trainable "
                f"ones are {halves[0]}, in which small updates are lost to rounding. Call net.float() before compile."
            )
        self._check_closures(dist)

    def allows_closure(self, dist: DistContext) -> bool:
        """Whether one more forward and backward pass gives the whole gradient of an update."""
        options = self.options
        is_plain = not (options.has_own_step or options.clip_grad_norm or self.optimizers.scaler)
        return is_plain and options.accumulate == dist.size == len(self.optimizers.by_glob) == 1

    def state_dict(self) -> StateDict:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return parts | {"epochs_trained": self.epochs_trained}

    def load_state_dict(self, state: StateDict) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.epochs_trained = state["epochs_trained"]

    def load_changed(self, state: StateDict, differences: Collection[str], settings: Collection[str]) -> None:
        """Load a state into a changed script. The options in `differences` and the `settings` keep their values."""
        options = {name.partition(" of ")[0] for name in differences}
        self.optimizers.load_changed(state["optimizers"], options, keeps_rates="lr" in settings)
        self.settings.load_state_dict(state["settings"], keep=settings)
        for optimizer in self.optimizers:
            add_momentum_buffers(optimizer)
        self.objective.load_state_dict(state["objective"])
        self.epochs_trained = state["epochs_trained"]

    def _check_closures(self, dist: DistContext) -> None:
        for closures in self.optimizers.closures:
            if closures.is_required and not self.allows_closure(dist):
                raise ValueError(NEEDS_CLOSURE.format(name=type(closures.optimizer).__name__))

    def _parts(self) -> dict[str, Stateful]:
        return {"optimizers": self.optimizers, "settings": self.settings, "objective": self.objective}
