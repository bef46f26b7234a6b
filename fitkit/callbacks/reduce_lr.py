"""Lowering the learning rate when validation stalls."""

from fitkit._utils.checks import number, whole_number
from fitkit._utils.keras_names import refusing_keywords
from fitkit._utils.types import StateDict
from fitkit.callbacks.monitor import Mode, Monitor
from fitkit.engine.callback import Logs


class ReduceLROnPlateau(Monitor):
    """Multiply `lr` by `factor` on the `patience`-th bad epoch in a row, for the rest of the fit.

    Args:
        monitor: The logged name to watch.
        factor: Between 0 and 1.
        patience: How many bad validations lower the rate.
        min_delta: An epoch is good if it beats the last good value by more than this.
        cooldown: Validations after a change before bad ones count again, the last of them included.
        min_lr: The rate never goes below this.
        mode: `"min"`, `"max"`, or `"auto"` to take the direction from the metric.

    Example:
        ```python
        model.fit((X, y), 0.2, epochs=20, callbacks=[fitkit.ReduceLROnPlateau(factor=0.5, patience=3)])
        ```
    """

    @refusing_keywords
    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
        mode: Mode = "auto",
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.factor = number("factor", factor, below=1, positive=True)
        self.patience = whole_number("patience", patience, least=0)
        self.cooldown = whole_number("cooldown", cooldown, least=0)
        self.min_lr = number("min_lr", min_lr)
        self._cooldown_left = 0

    def on_setup(self) -> None:
        super().on_setup()
        self._cooldown_left = 0
        self._lr = self.model.fit_state.override("lr", by="ReduceLROnPlateau")

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if not self.judge(epoch, logs):
            return
        self._cooldown_left = max(self._cooldown_left - 1, 0)
        if self._cooldown_left:
            self.standing.bad_epochs = 0
        lr = self.model.settings["lr"]
        if self.standing.bad_epochs >= max(self.patience, 1) and lr > self.min_lr:
            self._lr.set(max(lr * self.factor, self.min_lr))
            self.standing.bad_epochs, self._cooldown_left = 0, self.cooldown

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"cooldown_left": self._cooldown_left}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self._cooldown_left = state["cooldown_left"]
