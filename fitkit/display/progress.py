"""What a fit reports as it runs, and when."""

import sys
import time

from fitkit._utils.checks import one_of
from fitkit._utils.layers import doubled_activation
from fitkit._utils.names import abridged
from fitkit.display import notebook
from fitkit.display.screens import NotebookScreen, PlainScreen, Screen, TerminalScreen
from fitkit.display.text import count_of, format_duration, format_value
from fitkit.engine.callback import Logs, RunCallback, Stage
from fitkit.engine.distributed import is_first_rank

REDRAW_SECONDS = 0.1
QUIET_SECONDS = 2.0  # an epoch that ends a silence this long always gets its row
EVERY_ROW_UP_TO = 50


def progress_for(verbose: int | str) -> "Progress | None":
    one_of("verbose", verbose, ("auto", 0, 1, 2))
    return Progress(with_bar=verbose != 2) if verbose and is_first_rank() else None


class Progress(RunCallback):
    stage = Stage.OUTPUT

    def __init__(self, with_bar: bool) -> None:
        self.with_bar = with_bar
        self._screen: Screen | None = None

    def started(self) -> None:
        run = self.run
        kind = NotebookScreen if notebook.is_active() else TerminalScreen if sys.stdout.isatty() else PlainScreen
        self._screen = kind(run.history, run.config.epochs)
        self._shows_bar = self.with_bar and kind is not PlainScreen
        self._start = self._last_row_time = time.monotonic()
        self._next_redraw = self._start + REDRAW_SECONDS
        self._waiting: list[tuple[int, bool]] = []
        self._last_row, self._best = run.epoch, run.history.best_epoch
        self._screen.say(self._opening_line())

    def after_update(self) -> None:
        if time.monotonic() >= self._next_redraw:
            self._redraw()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        now, is_best = time.monotonic(), self._is_best(epoch, logs)
        # 1 to 20, then 30, 40 and on to 100, then 200, 300: a long fit may stop early at any scale.
        is_round = epoch <= 20 or epoch % 10 ** (len(str(epoch)) - 1) == 0
        if is_round or self.run.config.epochs <= EVERY_ROW_UP_TO or now - self._last_row_time >= QUIET_SECONDS:
            self._waiting.append((epoch, is_best))
            self._last_row, self._last_row_time = epoch, now
        if now >= self._next_redraw or (self._waiting and isinstance(self._screen, PlainScreen)):
            self._redraw()

    def on_train_end(self, logs: Logs) -> None:
        if self._screen:
            if self._last_row != self.run.epoch:
                self._waiting.append((self.run.epoch, self._best == self.run.epoch))
            self._screen.draw(self._waiting, None)
            self._screen.close(self._closing_line())

    def _redraw(self) -> None:
        assert self._screen is not None
        place = self.run.epoch + 1, self.run.batch, self.run.feed.length
        is_running = self._shows_bar and self.run.epoch < self.run.config.epochs
        self._screen.draw(self._waiting, place if is_running else None)
        self._waiting, self._next_redraw = [], time.monotonic() + REDRAW_SECONDS

    def _is_best(self, epoch: int, logs: Logs) -> bool:
        history = self.run.history
        if self.run.notes.monitor:
            self._best = history.best_epoch if history.has_chosen_best else None
        elif isinstance(value := history.history.get("val_loss", [None])[-1], float):
            lowest = history["val_loss"][self._best - 1] if self._best else float("inf")
            self._best = epoch if value < lowest else self._best
        return self._best == epoch

    def _opening_line(self) -> str:
        run, config = self.run, self.run.config
        line = f"Training for {count_of(config.epochs, 'epoch')} on {run.setup.device}"
        if run.dist.size > 1:
            line += f" with {run.dist.size} processes"
        sizes = [(run.data.train.rows, "training"), (run.data.val and run.data.val.rows, "validation")]
        if counts := [count_of(rows, f"{part} row") for rows, part in sizes if rows]:
            line += f": {', '.join(counts)}"
        if run.storage.resume:
            place = f"batch {run.batch} of epoch {run.epoch + 1}" if run.batch else f"epoch {run.epoch}"
            line += f". Resuming after {place}"
        elif run.setup.epochs_trained:
            line += f". Continuing from {count_of(run.setup.epochs_trained, 'earlier epoch')}"
        if run.modes.frozen:
            line += f". BatchNorm in eval mode stays frozen: {abridged(run.modes.frozen, 3)}"
        if remark := doubled_activation(run.setup.module, run.setup.objective.loss.function):
            line += f". {remark}"
        return line + "."

    def _closing_line(self) -> str:
        run, history = self.run, self.run.history
        under_way = f"in epoch {self.model.epoch}" if self.model.epoch > run.epoch else f"after epoch {run.epoch}"
        ending = {
            "completed": f"Completed {count_of(run.epoch, 'epoch')}",
            "early_stopping": f"Stopped early after epoch {run.epoch}",
            "callback": f"Stopped by a callback after epoch {run.epoch}",
            "interrupted": f"Interrupted {under_way}",
            "diverged": f"Diverged {under_way}",
        }.get(history.stop_reason or "", f"Stopped by an error {under_way}")
        why = f": {run.notes.why_stopped}" if run.notes.why_stopped else ""
        line = f"{ending} ({format_duration(time.monotonic() - self._start)}){why}."
        line += f" Kept {run.notes.weights_kept or 'the last weights'}"
        if best := history.best_epoch:
            monitor = run.notes.monitor if run.notes.monitor and history.has_chosen_best else "val_loss"
            score = f"{monitor} {format_value(history[monitor][best - 1])}"
            is_kept = f"of epoch {best}," in (run.notes.weights_kept or "")
            line += f" ({score})" if is_kept else f"; the best was epoch {best} ({score})"
        return " ".join([line + ".", *run.notes.remarks])
