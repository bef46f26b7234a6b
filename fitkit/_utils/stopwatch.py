"""Sharing out the time of a fit among its parts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")


class Stopwatch:
    """Each moment counts for one part: the one that was switched to last."""

    def __init__(self, part: str) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.items = 0
        self.part, self._since = part, perf_counter()

    def switch(self, part: str) -> str:
        """Returns the part that was running."""
        now, earlier = perf_counter(), self.part
        self.seconds[earlier] += now - self._since
        self.part, self._since = part, now
        return earlier

    def alternating(self, items: Iterable[T], making: str, using: str) -> Iterator[T]:
        """The items, whose making counts for one part and whose use for another."""
        self.switch(making)
        for item in items:
            self.switch(using)
            self.items += 1
            yield item
            self.switch(making)
