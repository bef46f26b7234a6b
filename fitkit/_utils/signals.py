"""Deferring Ctrl-C and SIGTERM until a fit can stop safely."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


class Terminated(SystemExit):
    """Raised to let a fit clean up before a signal ends the process."""


class Signals:
    """A context in which a signal waits for `deliver`. A second Ctrl-C does not wait, unless the fit is ending.

    Python runs handlers only in the main thread, so this does nothing in other threads.

    Args:
        numbers: The signals to hold back.
        may_interrupt: Whether the code that is running can be interrupted immediately.

    Attributes:
        pending: The number of the signal that is waiting, or 0.
        is_due: Whether the processes have agreed to act on it now.
        is_ending: Set this while the final weights are put in place, which nothing may interrupt.
    """

    def __init__(self, numbers: list[signal.Signals], may_interrupt: Callable[[], bool]) -> None:
        self.numbers, self.may_interrupt = numbers, may_interrupt
        self.pending = 0
        self.is_due = self.is_ending = self.has_delivered = False
        self._earlier: dict[int, Any] = {}
        self._fatal, self._process = 0, os.getpid()

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for number in self.numbers:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
        self.may_interrupt = bool  # breaks a reference cycle that would keep the fit in memory
        is_under_way = kind is not None and self.has_delivered and self.pending == signal.SIGINT
        if number := self._fatal or (0 if is_under_way else self.pending):
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            signal.raise_signal(number)

    def outliving_workers(self, read: Callable[[], T], is_alone: bool) -> T:
        """Call `read`. If a signal has killed a loader's workers, a process that `is_alone` retries with new ones."""
        try:
            return read()
        except Exception:
            if not (self.pending and is_alone) or self.has_delivered:
                raise
        return read()

    def agree(self, total: Callable[[int], float], gather: Callable[[int], list[int]]) -> None:
        """Set `is_due` on all processes, whichever of them has had the signal."""
        self.is_due = bool(total(self.pending))
        if self.is_due:
            self.pending = max(gather(self.pending))

    def deliver(self) -> None:
        """Do what the waiting signal would have done. The script's own handler may let the fit continue."""
        number, self.pending, self.is_due, self.has_delivered = self.pending, 0, False, True
        handler = self._earlier.get(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        if not callable(handler):
            self._fatal = number
            raise Terminated(128 + number)
        handler(number, None)
        self.has_delivered = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked worker, which must live until the fit has been saved
            if number == signal.SIGTERM or self.pending:
                signal.signal(number, self._earlier[number])
                signal.raise_signal(number)
            self.pending = number
            return
        # A launcher forwards signals that the process has already received, so a repeated SIGTERM is not urgent.
        insists, self.pending = self.pending == number == signal.SIGINT, max(self.pending, number)
        if (self.may_interrupt() or (insists and not self.is_ending)) and not _is_switching_context(frame):
            try:
                self.deliver()
            except BaseException:
                self.pending = number  # Python drops an error that is raised inside a finalizer
                raise
        elif hasattr(signal, "SIGCHLD") and number == signal.SIGTERM and signal.SIGCHLD not in self._earlier:
            # If a loader's workers have had the signal too, torch would raise in the middle of the step.
            self._earlier[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL) or signal.SIG_DFL


def _is_switching_context(frame: FrameType | None) -> bool:
    """Whether `frame` is in a context switch or a finalizer, where an exception would corrupt state or be lost."""
    for _ in range(4):
        if frame is None or frame.f_code.co_name in ("__enter__", "__exit__", "__del__", "remove"):
            return frame is not None
        frame = frame.f_back
    return False
