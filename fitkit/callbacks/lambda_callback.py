"""Plain functions as a callback."""

from collections.abc import Callable

from fitkit._utils.keras_names import check_name
from fitkit.engine.callback import Callback


class LambdaCallback(Callback):
    """Each keyword names a hook of `Callback`, and gives the function to call with its arguments.

    Example:
        ```python
        report = fitkit.LambdaCallback(on_epoch_end=lambda epoch, logs: print(epoch, logs["loss"]))
        ```
    """

    def __init__(self, **hooks: Callable[..., object] | None) -> None:
        names = [name for name in vars(Callback) if name.startswith("on_")]
        for name, function in hooks.items():
            if name not in names:
                check_name("hook", name)
                raise TypeError(f"{name!r} is not a hook. The hooks are {', '.join(names)}.")
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, got {function!r}.")
            if function is not None:
                setattr(self, name, function)
