"""The three places that progress can go: a pipe, a terminal and a notebook."""

import sys
import time
from typing import Any

from fitkit.display import notebook
from fitkit.display.tables import escape, history_table
from fitkit.display.text import encodable, format_duration, format_value, printable, say
from fitkit.history import History
from fitkit.optim.settings import TABLE

Rows = list[tuple[int, bool]]  # epochs, and whether each was the best so far
Place = tuple[int, int, int | None]  # the epoch under way, its batches done, and its length
NOTEBOOK_ROWS = 10


class Screen:
    """A place where lines, rows of epochs and a bar can be shown."""

    def __init__(self, history: History, epochs: int) -> None:
        self.history, self.epochs = history, epochs

    def say(self, line: str) -> None:
        raise NotImplementedError

    def draw(self, rows: Rows, place: Place | None) -> None:
        raise NotImplementedError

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
        self._header: list[str] = []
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
        widths = {"epoch": max(5, len(f"{self.epochs:,}"))}
        # What does not fit is left out, the least telling first.
        for name in sorted(self.names(), key=lambda name: name not in ("loss", "val_loss")):
            width = max(len(printable(name)), 8)
            if sum(widths.values()) + 2 * len(widths) + width + 2 <= self.console.width or len(widths) == 1:
                widths[name] = width
        names = [name for name in self.names() if name in widths]

        def line(first: object, cells: list[str]) -> str:
            aligned = (cell.rjust(widths[name]) for name, cell in zip(names, cells, strict=True))
            return encodable("  ".join([str(first).rjust(widths["epoch"]), *aligned]))

        if names != self._header:
            self._header = names
            self.console.print(line("epoch", [printable(name) for name in names]), style="bold", soft_wrap=True)
        for epoch, is_best in rows:
            text = line(epoch, [format_value(self.history[name][epoch - 1]) for name in names])
            self.console.print(text + " *" * is_best, style="cyan" if is_best else None, soft_wrap=True)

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
