"""Validating on further data sets."""

from collections.abc import Callable

from fitkit.data.forms import Data, check_repeatable
from fitkit.engine.callback import Callback, Logs, Priority, read_only


class Evaluate(Callback):
    """Score further data sets in each epoch that validates. `Evaluate(shifted=data)` logs `shifted_loss` and so on.

    Args:
        **named_data: The data sets by name, each in any form that `val` takes.

    Example:
        ```python
        model.fit((X, y), 0.2, epochs=5, callbacks=[fitkit.Evaluate(shifted=(X + 0.5, y))])["shifted_accuracy"]
        ```
    """

    priority: float = Priority.SETTINGS

    def __init__(self, **named_data: Data) -> None:
        if not named_data:
            raise TypeError("Evaluate takes data sets as keywords, such as Evaluate(test=(X_test, y_test)).")
        for name, data in named_data.items():
            if name == "train_eval" or f"{name}_".startswith("val_"):
                raise ValueError(
                    f"The name {name!r} is reserved for the fit's own logs. Use another name, such as test."
                )
            check_repeatable(name, data)
        self.named_data = named_data
        self._passes: dict[str, Callable[[], dict[str, float]]] = {}

    def on_setup(self) -> None:
        fit = self.model.fit_state
        for other in fit.callbacks.values():
            others = other.named_data if isinstance(other, Evaluate) and other is not self else {}
            if shared := [name for name in self.named_data if name in others]:
                raise ValueError(f"Two Evaluate callbacks both have a data set named {shared[0]!r}. Rename one.")
        names = (f"{prefix}_{name}" for prefix in self.named_data for name in ("loss", *fit.metrics))
        if taken := [name for name in names if name in fit.metrics]:
            raise ValueError(f"Evaluate would log {taken[0]!r}, which is a metric's name. Give the data another name.")
        self._passes = {name: fit.evaluator(data, f"{name}_") for name, data in self.named_data.items()}
        fit.add_finalizer(self._passes.clear)

    @read_only
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self.model.fit_state.validates(epoch):
            for prefix, evaluate in self._passes.items():
                logs.update({f"{prefix}_{name}": value for name, value in evaluate().items()})
