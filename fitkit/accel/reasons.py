"""Why a shortcut is off."""

import sys
from types import CodeType, FrameType
from typing import NamedTuple


class Place(NamedTuple):
    """A line of Python. Line 0 stands for all of the function."""

    code: CodeType
    line: int

    def __str__(self) -> str:
        return f"{self.code.co_filename}, line {self.line or self.code.co_firstlineno}"


class Refusal(Exception):
    """A shortcut cannot be shown to be safe, or would not pay. `reason` is a clause such as "it uses print"."""

    def __init__(self, reason: str, place: Place | None = None) -> None:
        super().__init__(reason)
        self.reason, self.place = reason, place

    def __str__(self) -> str:
        return f"{self.reason} ({self.place})" if self.place else self.reason


def running_line() -> Place | None:
    """The innermost running line of the user's code, within the call that a shortcut is making."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != "fitkit.accel.trace_cache":
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "fitkit"):
            return Place(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return None
