"""Numbers and the user's names as text."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_IN_ASCII = str.maketrans({"±": "+/-", "─": "-", "…": "..."})


@contextmanager
def showing() -> Iterator[None]:
    """Around anything that is only shown. Whatever goes wrong with that must not end a fit."""
    try:
        yield
    except (BrokenPipeError, SystemExit) as error:  # rich exits on a broken pipe
        if not isinstance(error, BrokenPipeError) and not isinstance(error.__context__, BrokenPipeError):
            raise
        with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())  # or Python would fail again as it flushes at exit
    except Exception:
        pass


def say(line: str) -> None:
    with showing():
        print(encodable(printable(line)), flush=True)


def encodable(text: str) -> str:
    """With stand-ins for the characters that stdout cannot write."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_IN_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return text


def printable(text: object) -> str:
    """With control characters spelled out, so that a name cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def format_value(value: object) -> str:
    if value is None:
        return "-"
    if not isinstance(value, float):
        return printable(value)
    if value == 0 or 1e-3 <= abs(value) < 1e3:
        return f"{value:.4f}"
    return f"{value:.1f}" if 1e3 <= abs(value) < 1e6 else f"{value:.2e}"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
