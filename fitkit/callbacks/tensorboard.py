"""Logging to TensorBoard."""

from pathlib import Path
from typing import TYPE_CHECKING

from fitkit._utils import files
from fitkit._utils.checks import require
from fitkit._utils.keras_names import refusing_keywords
from fitkit._utils.types import PathLike
from fitkit.engine.callback import Callback, Logs, Priority, read_only

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class TensorBoard(Callback):
    """Write each logged number as a scalar under its History name, with the epoch as the step.

    It needs the `tensorboard` package. Use one folder for each run.

    Example:
        ```python
        model.fit((X, y), 0.2, epochs=10, callbacks=[fitkit.TensorBoard("runs/first")])
        ```
    """

    priority: float = Priority.OUTPUT

    @refusing_keywords
    def __init__(self, log_dir: PathLike) -> None:
        self.log_dir = self._folder = Path(log_dir)
        self._writer: SummaryWriter | None = None

    def on_setup(self) -> None:
        require("tensorboard", "TensorBoard")
        fit, self._folder = self.model.fit_state, files.resolved(self.log_dir)
        fit.dist.on_first_rank(lambda: files.check_writable(self._folder / "events"))
        fit.add_finalizer(self._close)

    @read_only
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        from torch.utils.tensorboard import SummaryWriter

        fit = self.model.fit_state
        if fit.dist.rank:
            return
        # On a resume, hide the epochs that were logged after the checkpoint.
        self._writer = self._writer or SummaryWriter(self._folder, purge_step=epoch if fit.is_resumed else None)
        for name, value in fit.history.row(epoch).items():
            if isinstance(value, int | float):
                self._writer.add_scalar(name, value, epoch)
        self._writer.flush()

    def _close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
