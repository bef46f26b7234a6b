"""Saving the best weights."""

from pathlib import Path

from torch import Tensor

from fitkit._utils import files
from fitkit._utils.checks import flag
from fitkit._utils.keras_names import refusing_keywords
from fitkit._utils.types import PathLike
from fitkit.callbacks.monitor import Mode, Monitor
from fitkit.engine.callback import Logs, Priority, read_only


class SaveBest(Monitor):
    """Write the module's plain `state_dict` whenever `monitor` is at its best. It loads without fitkit.

    The weights of a model with `preprocess` mean nothing alone, so there it writes the whole model, as `save` does.

    Args:
        path: The file. Each save replaces it atomically.
        monitor: The logged name to watch.
        mode: `"min"`, `"max"`, or `"auto"` to take the direction from the metric.
        overwrite: Allow replacing an earlier run's file.

    Example:
        ```python
        model.fit((X, y), 0.2, epochs=10, callbacks=[fitkit.SaveBest("best.pt")])
        net.load_state_dict(torch.load("best.pt"))
        ```
    """

    priority: float = Priority.OUTPUT

    @refusing_keywords
    def __init__(self, path: PathLike, monitor: str = "val_loss", mode: Mode = "auto", overwrite: bool = False) -> None:
        super().__init__(monitor, mode)
        self.path = self._file = Path(path)
        self.overwrite = flag("overwrite", overwrite)

    def on_setup(self) -> None:
        super().on_setup()
        self._file = self.model.fit_state.claim_file(self.path, type(self).__name__, self.overwrite)

    @read_only
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        fit = self.model.fit_state
        # A resume trains the rest of an epoch that was cut short, and would not know of this file.
        if fit.is_cut_short and fit.is_saved and self.standing.best_epoch:
            return
        if self.judge(epoch, logs) and self.standing.best_epoch == epoch and fit.dist.rank == 0:
            if self.model.has_preprocessing:
                self.model.save(self._file)
                return
            weights = self.model.module.state_dict()
            # On the CPU, so that the file also loads where there is no GPU.
            weights.update({name: value.cpu() for name, value in weights.items() if isinstance(value, Tensor)})
            files.write_tensors(self._file, weights)
