"""Saving the best weights."""

from pathlib import Path
from typing import Any

from torch import Tensor

from fitkit._utils import files
from fitkit.callbacks.monitor import Monitor
from fitkit.callbacks.writer import claim, claim_state
from fitkit.engine.callback import Logs, Stage


class SaveBest(Monitor):
    """Write the module's plain `state_dict` whenever `monitor` is at its best. It loads without fitkit.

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

    stage = Stage.OUTPUT

    def __init__(
        self, path: files.PathLike, monitor: str = "val_loss", mode: str = "auto", overwrite: bool = False
    ) -> None:
        super().__init__(monitor, mode)
        self.path, self.overwrite = Path(path), overwrite

    def attach(self) -> None:
        super().attach()
        claim(self, self.path, self.overwrite)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self.judge(epoch, logs) and self.standing.best_epoch == epoch and self.run.dist.rank == 0:
            weights = self.model.module.state_dict()
            # On the CPU, so that the file also loads where there is no GPU.
            weights.update({name: value.cpu() for name, value in weights.items() if isinstance(value, Tensor)})
            files.write_tensors(self.path, weights)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | claim_state(self, self.path)
