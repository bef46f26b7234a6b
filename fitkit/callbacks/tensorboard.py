"""Logging to TensorBoard."""

from pathlib import Path
from typing import Any

from fitkit._utils import files
from fitkit._utils.checks import require
from fitkit.engine.callback import Logs, RunCallback, Stage


class TensorBoard(RunCallback):
    """Write each logged number as a scalar under its History name, with the epoch as the step.

    It needs the `tensorboard` package. Use one folder for each run.

    Example:
        ```python
        model.fit((X, y), 0.2, epochs=10, callbacks=[fitkit.TensorBoard("runs/first")])
        ```
    """

    stage = Stage.OUTPUT

    def __init__(self, log_dir: files.PathLike) -> None:
        self.log_dir = Path(log_dir)
        self._writer: Any = None

    def attach(self) -> None:
        require("tensorboard", "TensorBoard")
        self.run.dist.on_first_rank(lambda: files.check_writable(self.log_dir / "events"))

    def started(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if self.run.dist.rank == 0:
            # On a resume, hide the epochs that were logged after the checkpoint.
            purge_step = self.run.epoch + 1 if self.run.storage.resume else None
            self._writer = SummaryWriter(self.log_dir, purge_step=purge_step)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self._writer:
            for name, value in self.run.history.row(epoch).items():
                if isinstance(value, int | float):
                    self._writer.add_scalar(name, value, epoch)
            self._writer.flush()

    def finish(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
