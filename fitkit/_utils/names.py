"""Choosing layers and parameters by name or glob."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase


def matches(name: str, pattern: str) -> bool:
    """Whether `pattern` selects `name` itself or a module that holds it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def select(option: str, pattern: str, names: Collection[str]) -> list[str]:
    """The names that `pattern` selects. Selecting none is a mistake, most often a typo."""
    if not isinstance(pattern, str):
        raise TypeError(f"{option} takes names or globs as text, such as 'head.*'; got {pattern!r}.")
    chosen = [name for name in names if matches(name, pattern)]
    if not chosen:
        raise ValueError(f"{option}: {pattern!r} matches nothing. The names are {abridged(names)}.")
    return chosen


def abridged(names: Collection[object], most: int = 20) -> str:
    shown = ", ".join(map(repr, list(names)[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def described_options(options: Mapping[str, object]) -> dict[str, str]:
    """The options of a torch object as text. Flags that are off are left out, since each torch release adds some."""
    return {
        name: repr(value)
        for name, value in options.items()
        if not (name.startswith("_") or name == "training" or value is None or value is False)
    }
