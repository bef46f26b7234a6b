"""Noticing that code reads a tensor's values without calling an operator."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fitkit.data.batch import leaves

_READERS = (Tensor.__array__, Tensor.__dlpack__, Tensor.numpy, Tensor.tolist, Tensor.__repr__)
_MAKERS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)


class Listener(Protocol):
    """A dispatch mode, which sees only operators and so must be told of other reads."""

    def refuse(self, reason: str) -> None: ...

    def trusting(self) -> AbstractContextManager[None]: ...


class UnseenReads(TorchFunctionMode):
    """Tells a listener of each such read, and of each new tensor that is known to be made of plain numbers."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READERS:
            self.listener.refuse("it hands a tensor to NumPy, or turns one into text")
        # `one_hot` looks at the range of its labels, but the operator that follows refuses the same ones.
        is_sized_one_hot = func is functional.one_hot and kwargs.get("num_classes", args[1] if args[1:] else 0) > 0
        if func not in _MAKERS and not is_sized_one_hot:
            return func(*args, **kwargs)
        listed = leaves([each for each in (*args, *kwargs.values()) if not isinstance(each, Tensor)])
        if any(isinstance(leaf, Tensor) for leaf in listed):
            self.listener.refuse("it makes a tensor from a list of tensors")
        with self.listener.trusting():
            return func(*args, **kwargs)
