"""Drawing the curves while training."""

import time
from contextlib import suppress

from fitkit._utils import files
from fitkit._utils.types import PathLike
from fitkit.display import notebook
from fitkit.engine.callback import Callback, Logs, Priority, read_only

FEWEST_SECONDS = 1.0
WAIT_PER_DRAWING = 10  # so that drawing takes at most a tenth of the time


class LivePlot(Callback):
    """Redraw `history.plot(*names)` in place in a notebook, or to the picture at `path`.

    Example:
        ```python
        model.fit((X, y), 0.2, epochs=10, callbacks=[fitkit.LivePlot(path="curves.png")])
        ```
    """

    priority: float = Priority.OUTPUT

    def __init__(self, *names: str, path: PathLike | None = None) -> None:
        self.names, self.path = names, path

    def on_setup(self) -> None:
        if self.path is None and not notebook.is_active():
            raise ValueError("Outside a notebook, LivePlot needs a file to draw to: LivePlot(path='curves.png').")
        self._file = None if self.path is None else files.resolved(self.path)
        if self._file is not None:
            files.check_writable(self._file)
        self._output = notebook.Output()
        self._next_time = 0.0

    @read_only
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if (start := time.monotonic()) >= self._next_time and self.model.fit_state.validates(epoch):
            self._draw()
            self._next_time = start + max(FEWEST_SECONDS, WAIT_PER_DRAWING * (time.monotonic() - start))

    def on_train_end(self, logs: Logs) -> None:
        if self.model.fit_state.completed_epochs:
            self._draw()

    def _draw(self) -> None:
        from fitkit.display import figures, plots

        fit = self.model.fit_state
        with suppress(OSError):  # a picture that cannot be written is no reason to stop training
            if fit.dist.rank == 0:
                figure = plots.draw({"": fit.history}, self.names, self._file, None, in_pyplot=False)
                if self._file is None:
                    self._output.show({"image/png": figures.as_png(figure), "text/plain": repr(figure)})
