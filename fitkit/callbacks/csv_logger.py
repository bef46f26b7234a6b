"""Writing the History as it grows."""

import os
from pathlib import Path

from fitkit._utils.checks import flag
from fitkit._utils.keras_names import refusing_keywords
from fitkit._utils.types import PathLike
from fitkit.engine.callback import Callback, Logs, Priority, read_only
from fitkit.history import csv_bytes


class CSVLogger(Callback):
    """Keep a file equal to `history.to_csv(path)` after every epoch, also across a resume.

    Args:
        path: The file.
        overwrite: Allow replacing an earlier run's file.

    Example:
        ```python
        model.fit((X, y), 0.2, epochs=10, callbacks=[fitkit.CSVLogger("log.csv")])
        ```
    """

    priority: float = Priority.OUTPUT

    @refusing_keywords
    def __init__(self, path: PathLike, overwrite: bool = False) -> None:
        self.path = self._file = Path(path)
        self.overwrite = flag("overwrite", overwrite)
        self._header: list[str] = []

    def on_setup(self) -> None:
        self._file = self.model.fit_state.claim_file(self.path, type(self).__name__, self.overwrite)
        self._header = []

    @read_only
    def on_train_begin(self, logs: Logs) -> None:
        if completed := self.model.fit_state.completed_epochs:  # the file may have run ahead of the checkpoint
            self._write(completed)

    @read_only
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._write(epoch)

    def _write(self, epoch: int) -> None:
        history = self.model.fit_state.history
        if self.model.fit_state.dist.rank:
            return
        if list(history) != self._header or not self._file.exists():
            history.to_csv(self._file)
            self._header = list(history)
            return
        size = self._file.stat().st_size
        try:
            with self._file.open("ab") as file:
                file.write(csv_bytes([[epoch, *history.row(epoch).values()]]))
        except OSError:
            os.truncate(self._file, size)  # no half of a row
            raise
