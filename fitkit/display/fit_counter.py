"""Progress over the fits of an experiment."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fitkit._utils.checks import one_of
from fitkit._utils.types import do_nothing
from fitkit.data.dist import is_first_rank
from fitkit.display import notebook
from fitkit.display.progress import Verbose
from fitkit.display.text import format_duration, say, showing

PLAIN_SECONDS = 10.0  # between the lines that go to a pipe


@contextmanager
def counting_fits(label: str, total: int, verbose: Verbose) -> Iterator[Callable[[], object]]:
    """Gives the function to call after each fit. With a `verbose` of 1 or 2, each fit shows its own rows too."""
    one_of("verbose", verbose, ("auto", 0, 1, 2))
    if not (verbose and is_first_rank()):
        yield do_nothing
    elif verbose == "auto" and not notebook.is_active() and sys.stdout.isatty():
        from tqdm import tqdm

        with tqdm(desc=label, total=total, unit="fit", leave=False, dynamic_ncols=True, file=sys.stdout) as bar:
            yield bar.update
    else:
        yield _Lines(label, total, 0.0 if verbose != "auto" else PLAIN_SECONDS).count_one


class _Lines:
    """A bar in a notebook, and elsewhere a line now and then."""

    def __init__(self, label: str, total: int, quiet_seconds: float) -> None:
        self.label, self.total, self.quiet_seconds, self.done = label, total, quiet_seconds, 0
        self._start = self._last = time.monotonic()
        self._output = notebook.Output() if notebook.is_active() else None

    def count_one(self) -> None:
        self.done, now = self.done + 1, time.monotonic()
        left = (now - self._start) / self.done * (self.total - self.done)
        line = f"{self.label}: fit {self.done}/{self.total}" + f", {format_duration(left)} left" * (left > 0)
        if self._output:
            bar = f'<p><progress value="{self.done}" max="{self.total}"></progress> {line}</p>'
            with showing():
                self._output.show({"text/html": bar, "text/plain": line})
        elif now - self._last >= self.quiet_seconds:
            self._last = now
            say(line)
