"""Watching which of torch's functions some code calls."""

from typing import Any

from torch.overrides import TorchFunctionMode


class CallLog(TorchFunctionMode):
    """Notes the arguments of each call of some functions, while it is entered."""

    def __init__(self, *functions: object) -> None:
        super().__init__()
        self.functions = functions
        self.calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.functions:
            self.calls.append((args, kwargs or {}))
        return func(*args, **(kwargs or {}))
