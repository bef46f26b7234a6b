"""Progress over the fits of an experiment."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fitkit._utils.checks import one_of
from fitkit.data.dist import is_first_rank
from fitkit.display import notebook
from fitkit.display.progress import Verbose
from fitkit.display.text import format_duration, say, showing

PLAIN_SECONDS = 10.0  # between the lines that go to a pipe
NOTEBOOK_SECONDS = 0.2
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {total} fits, {remaining} left"


@contextmanager
def counting_fits(label: str, total: int, verbose: Verbose) -> Iterator[Callable[[float], object]]:
    """Gives the function to call with the number of fits done, in which those under way count in part.

    With a `verbose` of 1 or 2, each fit shows its own rows too.
    """
    one_of("verbose", verbose, ("auto", 0, 1, 2))
    if not (verbose and is_first_rank()):
        yield lambda done: None
    elif verbose == "auto" and not notebook.is_active() and sys.stdout.isatty():
        from tqdm import tqdm

        options = {"leave": False, "dynamic_ncols": True, "bar_format": _BAR, "miniters": 0, "smoothing": 0}
        with tqdm(desc=label, total=total, file=sys.stdout, **options) as bar:  # type: ignore[call-overload]
            yield lambda done: bar.update(max(0, done - bar.n))
    else:
        yield _Lines(label, total, 0.0 if verbose != "auto" else PLAIN_SECONDS).show


class _Lines:
    """A bar in a notebook, and elsewhere a line now and then."""

    def __init__(self, label: str, total: int, quiet_seconds: float) -> None:
        self.label, self.total = label, total
        self._start = self._last = time.monotonic()
        self._output = notebook.Output() if notebook.is_active() else None
        self._quiet_seconds = NOTEBOOK_SECONDS if self._output else quiet_seconds

    def show(self, done: float) -> None:
        now = time.monotonic()
        if now - self._last < self._quiet_seconds and not (self._output and done == self.total):
            return
        self._last, left = now, (now - self._start) / done * (self.total - done)
        line = f"{self.label}: fit {int(done)}/{self.total}" + f", {format_duration(left)} left" * (left > 0)
        if self._output:
            bar = f'<p><progress value="{done:g}" max="{self.total}"></progress> {line}</p>'
            with showing():
                self._output.show({"text/html": bar, "text/plain": line})
        else:
            say(line)
