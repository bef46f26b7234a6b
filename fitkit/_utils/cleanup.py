"""Tidying up after a failure."""

from collections.abc import Callable
from contextlib import ExitStack


def call_each(functions: list[Callable[[], object]]) -> None:
    """Call all of them in order, even if one fails."""
    with ExitStack() as stack:
        for function in reversed(functions):
            stack.callback(function)
