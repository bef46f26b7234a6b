"""Calling the hooks of a fit's callbacks, in order."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import TypeAlias

from fitkit._utils.keras_names import check_hook_names
from fitkit._utils.stopwatch import Stopwatch
from fitkit._utils.types import StateDict, do_nothing
from fitkit.engine.callback import Callback

Callbacks: TypeAlias = "Callback | Iterable[Callbacks] | None"


class Hook:
    """One hook of one callback. Unless it is read-only, the step is notified before and after it runs."""

    def __init__(self, name: str, callback: Callback, owner: "CallbackList") -> None:
        self.name, self.priority, self._method = name, callback.priority, getattr(callback, name)
        function = getattr(self._method, "__func__", self._method)
        self.is_overridden = function is not getattr(Callback, name)
        self.is_users = not str(getattr(function, "__module__", "")).startswith("fitkit.")
        self.only_reads = getattr(function, "read_only_hook", None) is function
        self._signal = do_nothing if self.only_reads else owner.before_user_code
        self._running, self._switch = owner.running, owner.stopwatch.switch

    def __call__(self, *arguments: object) -> None:
        self._signal()
        self._running.append(self)
        part = self._switch("callbacks")
        try:
            self._method(*arguments)
        finally:
            self._switch(part)
            self._running.pop()
            self._signal()  # it may have read the data through `fit_state`, and changed it afterwards


class CallbackList:
    """The callbacks of one fit.

    Attributes:
        by_name: The callbacks in order, under the names by which a checkpoint stores their state.
        monitored: The logged names that the callbacks monitor.
        running: The hook that is being called, if there is one.
    """

    def __init__(self, callbacks: Callbacks, before_user_code: Callable[[], None], stopwatch: Stopwatch) -> None:
        self.before_user_code, self.stopwatch = before_user_code, stopwatch
        self.by_name: dict[str, Callback] = {}
        self._hooks: dict[tuple[str, float, float], list[Hook]] = {}
        self.running: list[Hook] = []
        self.monitored: set[str] = set()
        seen: Counter[str] = Counter()
        for callback in sorted({id(each): each for each in flatten(callbacks)}.values(), key=_priority):
            check_hook_names(callback, Callback)
            kind = type(callback).__name__
            if isinstance(monitor := getattr(callback, "monitor", None), str):
                kind += f"({monitor})"
                self.monitored.add(monitor)
            seen[kind] += 1
            self.by_name[f"{kind} #{seen[kind]}"] = callback

    def hooks(self, name: str, first: float = -math.inf, below: float = math.inf) -> list[Hook]:
        """Return the hooks called `name` that are overridden by the callbacks in a range of priorities."""
        if (name, first, below) not in self._hooks:
            owners = [each for each in self.by_name.values() if first <= each.priority < below]
            hooks = [Hook(name, each, self) for each in owners]
            self._hooks[name, first, below] = [hook for hook in hooks if hook.is_overridden]
        return self._hooks[name, first, below]

    def call(self, name: str, *arguments: object, first: float = -math.inf, below: float = math.inf) -> None:
        for hook in self.hooks(name, first, below):
            hook(*arguments)

    def state_dict(self) -> StateDict:
        return {name: state for name, callback in self.by_name.items() if (state := callback.state_dict())}

    def load_state_dict(self, state: StateDict) -> None:
        self.before_user_code()
        for name, callback in self.by_name.items():
            if name in state:
                callback.load_state_dict(state[name])


def flatten(callbacks: object) -> Iterator[Callback]:
    if isinstance(callbacks, Callback):
        yield callbacks
    elif isinstance(callbacks, Iterable) and not isinstance(callbacks, str):
        for item in callbacks:
            yield from flatten(item)
    elif callbacks is not None:
        raise TypeError(
            f"callbacks takes instances of fitkit.Callback, such as EarlyStopping(); got {callbacks!r}. "
            "Wrap a function as LambdaCallback(on_epoch_end=function)."
        )


def _priority(callback: Callback) -> float:
    priority: object = callback.priority
    if not isinstance(priority, Real) or not math.isfinite(priority):
        raise TypeError(
            f"{type(callback).__name__}.priority orders the callbacks, so it must be a finite number such as "
            f"fitkit.Priority.DEFAULT; got {priority!r}. If you use that attribute for something else, rename it."
        )
    return float(priority)
