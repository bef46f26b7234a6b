"""A torch scheduler for the length of one fit."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from fitkit._utils import private
from fitkit._utils.checks import one_of
from fitkit._utils.types import StateDict
from fitkit.optim.settings import Settings
from fitkit.optim.warmup import WarmupCosine, WarmupCosineLR

OneScheduler: TypeAlias = (
    Literal["one_cycle"]
    | WarmupCosine
    | Callable[[Optimizer], LRScheduler | tuple[LRScheduler, Literal["step", "epoch"]]]
)
SchedulerLike: TypeAlias = OneScheduler | Mapping[str, OneScheduler]
_MAY_DIFFER_ON_RESUME = ("total_steps", "verbose")
_PER_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR, WarmupCosineLR)
# These compute their rates without calling a function of the user's.
_SELF_CONTAINED = (
    *(lr_scheduler.OneCycleLR, lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ConstantLR),
    *(lr_scheduler.LinearLR, lr_scheduler.ExponentialLR, lr_scheduler.PolynomialLR, lr_scheduler.SequentialLR),
    *(lr_scheduler.CosineAnnealingLR, lr_scheduler.CosineAnnealingWarmRestarts, lr_scheduler.ChainedScheduler),
    WarmupCosineLR,
)
# These derive each rate from the current one, so they continue from a rate that `model.set` gives.
_RELATIVE = (
    *(lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ConstantLR, lr_scheduler.LinearLR),
    *(lr_scheduler.ExponentialLR, lr_scheduler.PolynomialLR, lr_scheduler.MultiplicativeLR),
    *(lr_scheduler.CosineAnnealingLR, lr_scheduler.ReduceLROnPlateau, lr_scheduler.ChainedScheduler),
)


def check_scheduler(spec: object) -> None:
    for each in spec.values() if isinstance(spec, Mapping) else [spec]:
        if not (each in (None, "one_cycle") or callable(each) or isinstance(each, WarmupCosine)):
            raise (ValueError if isinstance(each, str) else TypeError)(
                "scheduler must be 'one_cycle', fitkit.warmup_cosine(0.05) or a function of the optimizer, such as "
                f"lambda optimizer: StepLR(optimizer, 10); got {each!r}."
            )


class Scheduler:
    """Builds what `compile(scheduler=...)` describes, and says how it must be stepped.

    Args:
        spec: As given to `compile`.
        optimizer: The one whose rate it changes.
        settings: Those of the model. A scheduler needs its optimizer's parameter groups to stay as they are.
        updates: The number of updates in the fit, if it is known.
        at_end: Registers a function to call when the fit ends, which undoes the scheduler's edits to the optimizer.
    """

    def __init__(
        self,
        spec: OneScheduler,
        optimizer: Optimizer,
        settings: Settings,
        updates: int | None,
        at_end: Callable[[Callable[[], None]], None],
    ) -> None:
        self._settings, self._optimizer = settings, optimizer
        self._own_keys = {key for group in self._optimizer.param_groups for key in group}
        self._has_own_step = "step" in vars(self._optimizer)
        at_end(self._remove_traces)
        if "momentum" in settings.current():
            settings.override("momentum")  # building a cyclic scheduler already changes it

        self.spans_fit = not callable(spec)
        built = spec(optimizer) if callable(spec) else _spanning(spec, optimizer, updates)
        self.torch_scheduler: Any
        self.torch_scheduler, interval = built if isinstance(built, tuple) else (built, None)
        if getattr(self.torch_scheduler, "optimizer", None) is not self._optimizer:
            raise TypeError(f"scheduler must return a torch scheduler of the optimizer it is given, got {built!r}.")
        one_of("A scheduler's interval", interval, (None, "step", "epoch"))
        parts = [self.torch_scheduler, *private.inner_schedulers(self.torch_scheduler)]
        self.is_per_step = interval == "step" or (not interval and any(map(_counts_updates, parts)))
        self.needs_loss = isinstance(self.torch_scheduler, lr_scheduler.ReduceLROnPlateau)
        self.cycles_momentum = any(getattr(part, "cycle_momentum", False) for part in parts)
        self.runs_user_code = _runs_user_code(self.torch_scheduler)
        settings.has_scheduler = True
        if any(type(part) not in _RELATIVE for part in parts):
            settings.reserve("lr", "the scheduler", optimizer)
        if self.cycles_momentum:
            settings.reserve("momentum", "the scheduler", optimizer)
        private.mark_stepped(self._optimizer)

    def identity(self) -> dict[str, object]:
        """Return the options that must match on a resume. `total_steps` may differ, so that a fit can be extended."""
        return {"scheduler": type(self.torch_scheduler).__name__} | {
            f"the scheduler's {key}": value
            for key, value in self.torch_scheduler.state_dict().items()
            if isinstance(value, int | float | str | Counter) and key[0] != "_" and key not in _MAY_DIFFER_ON_RESUME
        }

    def details(self) -> dict[str, object]:
        """Return what else must match: the options of nested schedulers, their functions, and the milestones."""
        found: dict[str, object] = {}
        for place, part in enumerate([self.torch_scheduler, *private.inner_schedulers(self.torch_scheduler)]):
            name = f"the scheduler's part {place}" if place else "the scheduler's"
            if place:
                options = {key: value for key, value in vars(part).items() if isinstance(value, int | float | Counter)}
                found[name] = type(part).__name__ + str({key: options[key] for key in options if key[0] != "_"})
            for function in getattr(part, "lr_lambdas", ())[:1]:
                found[f"{name} function"] = function
        return found | {"the scheduler's milestones": private.milestones(self.torch_scheduler)}

    def step(self, place: float | None = None) -> None:
        """Take a step. A scheduler that spans the fit never passes its end, and moves to `place` if one is given."""
        scheduler = self.torch_scheduler
        if self.spans_fit and (place is not None or scheduler.last_epoch >= scheduler.total_steps):
            scheduler.last_epoch = (
                min(scheduler.total_steps if place is None else int(place), scheduler.total_steps - 1) - 1
            )
        scheduler.step()

    def state_dict(self) -> StateDict:
        return self.torch_scheduler.state_dict()  # type: ignore[no-any-return]

    def load_state_dict(self, state: StateDict) -> None:
        scheduler = self.torch_scheduler
        saved = _with_counters(state, scheduler.state_dict())
        if isinstance(scheduler, lr_scheduler.OneCycleLR) and saved["total_steps"] != scheduler.total_steps:
            # An extended fit carries on from the same step of a longer cycle.
            earlier = {"last_epoch": saved["last_epoch"] - 1}
            scheduler.load_state_dict({**saved, **private.cycle_length(scheduler), **earlier})
            scheduler.step()
        elif isinstance(scheduler, WarmupCosineLR):
            scheduler.load_state_dict(
                {**saved, "total_steps": scheduler.total_steps, "last_epoch": saved["last_epoch"] - 1}
            )
            scheduler.step()
        else:
            scheduler.load_state_dict(saved)

    def _remove_traces(self) -> None:
        for group in self._optimizer.param_groups:
            for key in group.keys() - self._own_keys:
                del group[key]
        if not self._has_own_step:
            vars(self._optimizer).pop("step", None)
        self._settings.has_scheduler = False


def _spanning(spec: str | WarmupCosine, optimizer: Optimizer, updates: int | None) -> LRScheduler:
    if updates is None:
        raise ValueError(f"scheduler={spec!r} must know the length of an epoch. Pass steps_per_epoch.")
    if isinstance(spec, WarmupCosine):
        return WarmupCosineLR(optimizer, spec.share, updates)
    peaks = [group["lr"] for group in optimizer.param_groups]
    return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=updates, cycle_momentum=False)


def _with_counters(saved: Any, fresh: Any) -> Any:
    """Restore each Counter, which a file stores as a plain dict."""
    if isinstance(fresh, Counter):
        return Counter(saved)
    if isinstance(fresh, dict) and isinstance(saved, dict):
        return {key: _with_counters(value, fresh.get(key)) for key, value in saved.items()}
    if isinstance(fresh, list) and isinstance(saved, list) and len(fresh) == len(saved):
        return list(map(_with_counters, saved, fresh))
    return saved


def _counts_updates(scheduler: object) -> bool:
    """Hugging Face's schedules are a LambdaLR of one of its functions, and count updates."""
    functions = (getattr(each, "func", each) for each in getattr(scheduler, "lr_lambdas", ()))
    return isinstance(scheduler, _PER_STEP) or any(
        str(each.__module__).startswith("transformers") for each in functions
    )


def _runs_user_code(scheduler: object) -> bool:
    return type(scheduler) not in _SELF_CONTAINED or any(map(_runs_user_code, private.inner_schedulers(scheduler)))
