"""The three places that progress can go: a pipe, a terminal and a notebook."""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from fitkit._utils.names import abridged
from fitkit.display import notebook
from fitkit.display.tables import escape, history_table
from fitkit.display.text import encodable, format_duration, format_value, printable, say
from fitkit.history import History
from fitkit.optim.settings import TABLE

Rows = list[tuple[int, bool]]  # epochs, and whether each was the best so far
Place = tuple[int, int, int | None]  # the epoch under way, its batches done, and its length
NOTEBOOK_ROWS = 10
NUMBER_WIDTH, GAP, BEST = 8, "  ", " *"


class Screen(ABC):
    """A place where lines, rows of epochs and a bar can be shown."""

    def __init__(self, history: History, epochs: int) -> None:
        self.history, self.epochs = history, epochs

    @abstractmethod
    def say(self, line: str) -> None:
        """Add a line of text."""

    @abstractmethod
    def draw(self, rows: Rows, place: Place | None) -> None:
        """Add the rows of some epochs, and show the bar at `place`, or remove it."""

    def close(self, line: str) -> None:
        self.say(line)

    def names(self) -> list[str]:
        """The columns of each layer or group stay in the History, since fifty of them fit no screen."""
        hidden = tuple(f"{name}/" for name in ("weight_norm", "grad_norm", *TABLE))
        return [name for name in self.history if not name.startswith(hidden)]


class PlainScreen(Screen):
    """Lines that stand alone, for logs and grep."""

    def say(self, line: str) -> None:
        say(line)

    def draw(self, rows: Rows, place: Place | None) -> None:
        for epoch, is_best in rows:
            values = ((name, self.history[name][epoch - 1]) for name in self.names())
            cells = "  ".join(f"{name} {format_value(value)}" for name, value in values if value is not None)
            self.say(f"epoch {epoch:>{len(str(self.epochs))}}/{self.epochs}  {cells}{'  * best' * is_best}")


class TerminalScreen(Screen):
    """Aligned rows through rich, above a tqdm bar."""

    def __init__(self, history: History, epochs: int) -> None:
        from rich.console import Console

        super().__init__(history, epochs)
        self.console = Console(highlight=False, markup=False, emoji=False)
        self._widths: dict[str, int] = {}  # of every column, also those that are left out
        self._header: dict[str, int] = {}
        self._bar: Any = None
        self._bar_epoch = 0

    def say(self, line: str) -> None:
        self.console.print(encodable(printable(line)))

    def draw(self, rows: Rows, place: Place | None) -> None:
        if self._bar is not None and (rows or place is None or place[0] != self._bar_epoch):
            self._bar.close()
            self._bar = None
        if rows:
            with self.console:  # one write for all
                self._draw_rows(rows)
        if place:
            self._draw_bar(*place)

    def _draw_rows(self, rows: Rows) -> None:
        from rich.cells import cell_len

        cells = {name: [format_value(self.history[name][epoch - 1]) for epoch, _ in rows] for name in self.names()}
        for name, column in cells.items():  # a column never shrinks, so that the header is seldom repeated
            self._widths[name] = max(self._widths.get(name, NUMBER_WIDTH), *map(cell_len, [*column, *_title(name)]))
        first = max(len("epoch"), len(str(self.epochs)))
        widths = self._columns_that_fit(self.console.width - first - len(BEST))

        def line(start: object, texts: Iterable[str]) -> str:
            padded = (" " * (width - cell_len(text)) + text for width, text in zip(widths.values(), texts, strict=True))
            return GAP.join([str(start).rjust(first), *padded]).rstrip()

        if widths != self._header:
            self._header, titles = widths, [_title(name) for name in widths]
            if any(above for above, _ in titles):
                self.console.print(line("", (above for above, _ in titles)), style="bold", soft_wrap=True)
            self.console.print(line("epoch", (below for _, below in titles)), style="bold", soft_wrap=True)
        for place, (epoch, is_best) in enumerate(rows):
            text = encodable(line(epoch, (cells[name][place] for name in widths)))
            self.console.print(text + BEST * is_best, style="cyan" if is_best else None, soft_wrap=True)

    def _columns_that_fit(self, room: int) -> dict[str, int]:
        """The total losses matter most, then the validation metrics, and then the rest of validation."""
        chosen: set[str] = set()
        for name in sorted(
            self._widths,
            key=lambda name: (name not in ("loss", "val_loss"), not name.startswith("val_"), "loss/" in name),
        ):
            if len(GAP) + self._widths[name] <= room or not chosen:
                chosen.add(name)
                room -= len(GAP) + self._widths[name]
        return {name: self._widths[name] for name in self.names() if name in chosen}

    def close(self, line: str) -> None:
        if left_out := [name for name in self._widths if name not in self._header]:
            self.say(f"The History also has {abridged(left_out, 6)}, for which this terminal is too narrow.")
        self.say(line)

    def _draw_bar(self, epoch: int, done: int, total: int | None) -> None:
        from tqdm import tqdm

        if self._bar is None:
            self._bar_epoch = epoch
            options = {"leave": False, "dynamic_ncols": True, "mininterval": 0, "miniters": 1, "unit": "batch"}
            label = f"epoch {epoch}/{self.epochs}"
            self._bar = tqdm(desc=label, initial=done, total=total, file=sys.stdout, **options)  # type: ignore[call-overload]
        else:
            self._bar.update(done - self._bar.n)


class NotebookScreen(Screen):
    """One output that updates in place."""

    def __init__(self, history: History, epochs: int) -> None:
        super().__init__(history, epochs)
        self._output = notebook.Output()
        self._lines: list[str] = []
        self._first_seen = 0, 0, 0.0

    def say(self, line: str) -> None:
        self._lines.append(line)
        self.draw([], None)

    def draw(self, rows: Rows, place: Place | None) -> None:
        opening, *closing = (f"<p>{escape(line)}</p>" for line in self._lines)
        best = [self.history.best_epoch] if self.history.best_epoch else []
        shown = {*best, *self.history.epoch[-NOTEBOOK_ROWS:]}
        table = history_table(self.history, self.names(), shown).as_html() if shown else ""
        page = "".join([opening, table, self._bar(*place) if place else "", *closing])
        self._output.show({"text/html": page, "text/plain": "\n".join(map(printable, self._lines))})

    def _bar(self, epoch: int, done: int, total: int | None) -> str:
        if self._first_seen[0] != epoch:
            self._first_seen = epoch, done, time.monotonic()
        _, done_before, since = self._first_seen
        label = f"epoch {epoch}/{self.epochs}, batch {done}{f'/{total}' if total else ''}"
        if total and done > done_before:
            pace = (time.monotonic() - since) / (done - done_before)
            label += f", {format_duration(pace * (total - done))} left"
        amount = f' value="{done}" max="{total}"' if total else ""
        return f"<p><progress{amount}></progress> {label}</p>"


def _title(name: str) -> tuple[str, str]:
    """The two lines of a column's header. The name of an output, as in `loss/price`, goes on the upper one."""
    below, _, above = encodable(printable(name)).partition("/")
    return above, below
