"""Writing the History as it grows."""

import os
from pathlib import Path
from typing import Any

from fitkit._utils import files
from fitkit.callbacks.writer import claim, claim_state
from fitkit.engine.callback import Logs, RunCallback, Stage
from fitkit.history import csv_bytes


class CSVLogger(RunCallback):
    """Keep a file equal to `history.to_csv(path)` after every epoch, also across a resume.

    Args:
        path: The file.
        overwrite: Allow replacing an earlier run's file.

    Example:
        ```python
        model.fit((X, y), 0.2, epochs=10, callbacks=[fitkit.CSVLogger("log.csv")])
        ```
    """

    stage = Stage.OUTPUT

    def __init__(self, path: files.PathLike, overwrite: bool = False) -> None:
        self.path, self.overwrite = Path(path), overwrite

    def attach(self) -> None:
        claim(self, self.path, self.overwrite)
        self._header: list[str] = []

    def started(self) -> None:
        if self.run.epoch:  # the file may have run ahead of the checkpoint
            self.on_epoch_end(self.run.epoch, {})

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        history = self.run.history
        if self.run.dist.rank:
            return
        if list(history) != self._header or not self.path.exists():
            history.to_csv(self.path)
            self._header = list(history)
            return
        size = self.path.stat().st_size
        try:
            with self.path.open("ab") as file:
                file.write(csv_bytes([[epoch, *history.row(epoch).values()]]))
        except OSError:
            os.truncate(self.path, size)  # no half of a row
            raise

    def state_dict(self) -> dict[str, Any]:
        return claim_state(self, self.path)
