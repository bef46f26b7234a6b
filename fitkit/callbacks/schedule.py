"""Changing settings as the epochs go by."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from fitkit._utils.checks import number, whole_number
from fitkit.engine.callback import Callback, Logs, Priority
from fitkit.optim.resetting import reset_optimizer
from fitkit.optim.settings import Override, check_name, check_value


@dataclass(frozen=True)
class Ramp:
    """A value that moves from `start`, in the first epoch of a fit, to `end` in its last."""

    start: float
    end: float
    is_cosine: bool

    def at(self, epoch: int, epochs: int) -> float:
        progress = (epoch - 1) / max(epochs - 1, 1)
        if self.is_cosine:
            progress = (1 - math.cos(math.pi * progress)) / 2
        return self.start if self.start == self.end else self.start * (1 - progress) + self.end * progress


Course: TypeAlias = Mapping[int, float] | Callable[[int], float] | Ramp


def linear(start: float, end: float) -> Ramp:
    """For `Schedule`: a straight line from `start` in the first epoch to `end` in the last."""
    return Ramp(number("start", start), number("end", end), is_cosine=False)


def cosine(start: float, end: float) -> Ramp:
    """For `Schedule`: half a cosine wave from `start` in the first epoch to `end` in the last."""
    return Ramp(number("start", start), number("end", end), is_cosine=True)


class Schedule(Callback):
    """Change settings at the start of epochs, for the length of one fit.

    Args:
        reset_optimizer: Clear the optimizer's state at each change.
        **settings: For each, `{epoch: value}`, a function of the epoch, `linear(...)` or `cosine(...)`.

    Example:
        ```python
        schedule = fitkit.Schedule(weight_decay={5: 0.01}, lr=fitkit.cosine(1e-2, 1e-4))
        model.fit((X, y), epochs=10, callbacks=[schedule])
        ```
    """

    priority: float = Priority.SETTINGS

    def __init__(self, reset_optimizer: bool = False, **settings: Course) -> None:
        if not settings or not isinstance(reset_optimizer, bool):
            raise TypeError("Schedule takes settings as keywords, such as Schedule(weight_decay={5: 0.01}).")
        self.reset_optimizer = reset_optimizer
        self.settings = {name: _checked(name, course) for name, course in settings.items()}
        self._overrides: dict[str, Override] = {}

    def on_setup(self) -> None:
        fit = self.model.fit_state
        self._overrides = {
            name: fit.override(name, by="a Schedule", exclusive=not isinstance(course, Mapping))
            for name, course in self.settings.items()
        }
        for name, course in self.settings.items():
            described = (
                course if callable(course) else repr(sorted(course.items()) if isinstance(course, Mapping) else course)
            )
            fit.require_on_resume(f"the Schedule of {name}", described, if_saved=True)
        fit.add_finalizer(self._conclude)

    def on_train_begin(self, logs: Logs) -> None:
        """If a resumed script has changed a setting, apply the latest value that its schedule has reached."""
        fit = self.model.fit_state
        for name in self.settings.keys() & fit.changed_settings:
            if isinstance(course := self.settings[name], Mapping) and (
                past := [at for at in course if at <= fit.epoch]
            ):
                self._overrides[name].set(course[max(past)])

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        changed = False
        for name, course in self.settings.items():
            if isinstance(course, Ramp):
                value = course.at(epoch, self.model.fit_state.epochs)
            elif callable(course):
                value = course(epoch)
            elif epoch in course:
                value = course[epoch]
            else:
                continue
            changed |= self._overrides[name].set(value)
        for optimizer in self.model.optimizers.values() if changed and self.reset_optimizer else ():
            reset_optimizer(optimizer)

    def _conclude(self) -> None:
        fit = self.model.fit_state
        for name, course in self.settings.items():
            if isinstance(course, Mapping) and (later := [epoch for epoch in course if epoch > fit.epoch]):
                fit.outcome.unreached[name] = min(later), course[min(later)]


def _checked(name: str, course: Course) -> Course:
    check_name(name)
    if isinstance(course, Mapping):
        return {whole_number(f"An epoch of {name}", at): check_value(name, value) for at, value in course.items()}
    if isinstance(course, Ramp):
        check_value(name, max(course.start, course.end))
    elif not callable(course):
        raise TypeError(
            f"Schedule takes {name} as {{epoch: value}}, a function of the epoch, linear(start, end) or "
            f"cosine(start, end); got {course!r}. For one fixed value, use model.set({name}=...)."
        )
    elif _needs_two_arguments(course):
        raise TypeError(f"A Schedule's function takes only the epoch, as in {name}=lambda epoch: 0.01 * 0.9**epoch.")
    return course


def _needs_two_arguments(function: Callable[..., object]) -> bool:
    """Keras's schedules also take the present rate."""
    parameters = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    return sum(each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty for each in parameters) > 1
