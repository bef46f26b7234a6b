"""What a fit reports as it runs, and when."""

import sys
import time
from typing import Literal, TypeAlias

from fitkit._utils.checks import one_of
from fitkit.data.dist import is_first_rank
from fitkit.display import notebook
from fitkit.display.screens import NotebookScreen, PlainScreen, Rows, Screen, TerminalScreen
from fitkit.display.sentences import closing_line, opening_line
from fitkit.display.text import showing
from fitkit.engine.callback import Callback, Logs, Priority, read_only

Verbose: TypeAlias = int | Literal["auto"]
REDRAW_SECONDS = 0.1
QUIET_SECONDS = 2.0  # an epoch that ends a silence this long always gets its row
EVERY_ROW_UP_TO = 50


def progress_for(verbose: Verbose) -> "Progress | None":
    one_of("verbose", verbose, ("auto", 0, 1, 2))
    return Progress(with_bar=verbose != 2) if verbose and is_first_rank() else None


class Progress(Callback):
    """Shows an opening line, a row for each epoch, a bar where one can be drawn, and a closing line."""

    priority: float = Priority.OUTPUT

    def __init__(self, with_bar: bool) -> None:
        self.with_bar = with_bar
        self._screen: Screen | None = None
        self._start = self._last_row_time = self._next_redraw = 0.0
        self._waiting: Rows = []
        self._last_row = 0
        self._best: int | None = None

    @read_only
    def on_train_begin(self, logs: Logs) -> None:
        fit = self.model.fit_state
        self._start = self._last_row_time = time.monotonic()
        self._next_redraw = self._start + REDRAW_SECONDS
        self._last_row, self._best = fit.completed_epochs, fit.history.best_epoch
        line = opening_line(fit, self.model.module, self.model.device)
        with showing():
            kind = NotebookScreen if notebook.is_active() else TerminalScreen if sys.stdout.isatty() else PlainScreen
            self._screen = kind(fit.history, fit.epochs)
            self._screen.say(line)

    @read_only
    def on_optimizer_step(self, step: int) -> None:
        if time.monotonic() >= self._next_redraw:
            self._redraw()

    @read_only
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        now, is_best = time.monotonic(), self._is_best(epoch)
        # 1 to 20, then 30, 40 and on to 100, then 200, 300: a long fit may stop early at any scale.
        is_round = epoch <= 20 or epoch % 10 ** (len(str(epoch)) - 1) == 0
        if is_round or self.model.fit_state.epochs <= EVERY_ROW_UP_TO or now - self._last_row_time >= QUIET_SECONDS:
            self._waiting.append((epoch, is_best))
            self._last_row, self._last_row_time = epoch, now
        if now >= self._next_redraw or (self._waiting and isinstance(self._screen, PlainScreen)):
            self._redraw()

    def on_train_end(self, logs: Logs) -> None:
        fit = self.model.fit_state
        if self._screen:
            if self._last_row != fit.completed_epochs:
                self._waiting.append((fit.completed_epochs, self._best == fit.completed_epochs))
            line = closing_line(fit, time.monotonic() - self._start)
            with showing():
                self._screen.draw(self._waiting, None)
                self._screen.close(line)

    def _redraw(self) -> None:
        fit = self.model.fit_state
        shows_bar = self.with_bar and not isinstance(self._screen, PlainScreen) and fit.completed_epochs < fit.epochs
        place = fit.completed_epochs + 1, fit.batch, fit.batches_per_epoch
        with showing():
            if self._screen:
                self._screen.draw(self._waiting, place if shows_bar else None)
        self._waiting, self._next_redraw = [], time.monotonic() + REDRAW_SECONDS

    def _is_best(self, epoch: int) -> bool:
        history = self.model.fit_state.history
        if self.model.fit_state.outcome.monitor:
            self._best = history.best_epoch if history.has_chosen_best else None
        elif isinstance(value := history.history.get("val_loss", [None])[-1], float):
            lowest = history["val_loss"][self._best - 1] if self._best else float("inf")
            self._best = epoch if value < lowest else self._best
        return self._best == epoch
