"""Quicker ways to the same values on the CPU, applied while a pure forward pass runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fitkit._utils import private
from fitkit.accel.masks import Masks, suits_rate
from fitkit.data.batch import leaves, map_tensors

SMALL_KERNEL = 1 << 15
_RELUS = (functional.relu, torch.relu, Tensor.relu)
# These neither expose nor alias the memory layout of their arguments.
_ANY_LAYOUT = frozenset(
    "conv2d batch_norm max_pool2d avg_pool2d adaptive_avg_pool2d interpolate dropout dropout2d relu relu_ "  # noqa: SIM905
    "relu6 leaky_relu elu gelu silu hardswish hardtanh tanh sigmoid add add_ __iadd__ __add__ __radd__ mul "
    "__mul__ __rmul__ cat size dim".split()
)
_GETTERS = (Tensor.shape.__get__, Tensor.ndim.__get__, Tensor.dtype.__get__, Tensor.device.__get__)  # type: ignore[attr-defined]


class Rewrites(TorchFunctionMode):
    """Dropout takes masks drawn in bulk, convolutions run channels-last, and pooling goes before ReLU.

    `obtain` calls a supplier of masks, and lets a recorder know of it.
    """

    def __init__(self, masks: Masks | None, obtain: Callable[[Callable[[], Tensor]], Tensor]) -> None:
        super().__init__()
        self.masks, self.obtain = masks, obtain
        self._relaid = WeakIdKeyDictionary()  # tensors that are channels-last only because of us
        self._stand_ins = WeakIdKeyDictionary()
        self._before_relu = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        takes_any_layout = getattr(func, "__name__", "") in _ANY_LAYOUT or func in _GETTERS
        given: list[Any] = []
        if len(self._relaid):
            # Beside a tensor that the user laid out in another way, only the plain operator knows the result's layout.
            is_known = takes_any_layout and all(map(self._is_usual, leaves((args, kwargs))))
            args, kwargs = map_tensors(self._latest if is_known else self.in_usual_layout, (args, kwargs))
            given = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_relaid = any(tensor in self._relaid for tensor in given)

        if func is functional.dropout and self._can_mask(*args, **kwargs):
            result = args[0] * self.obtain(self._mask_supplier(args[0], kwargs["p"]))
        elif func is torch.conv2d and len(args) > 1 and self._can_relay(*args[:2]):
            result = func(args[0], args[1].to(memory_format=torch.channels_last), *args[2:], **kwargs)
            is_relaid = True
        elif func is torch.conv2d and is_relaid:
            result, is_relaid = (
                func(*map_tensors(self.in_usual_layout, args), **map_tensors(self.in_usual_layout, kwargs)),
                False,
            )
        elif func is functional.max_pool2d and args and (source := self._relu_source(args[0])) is not None:
            result = func(source, *args[1:], **kwargs).relu()  # the first ReLU is dropped from the recording
        else:
            result = func(*args, **kwargs)

        is_new = isinstance(result, Tensor) and not any(result is tensor for tensor in given)
        if is_relaid and is_new and result.ndim == 4:
            self._relaid[result] = True
            if func in _RELUS and args and result.requires_grad == args[0].requires_grad:
                self._before_relu[result] = args[0], private.version(args[0]), private.version(result)
        return result

    def in_usual_layout(self, tensor: Tensor) -> Tensor:
        """The tensor as the plain operators would have laid it out. The copy replaces it for the rest of the call.

        That way no view of a channels-last tensor ever exists, and a write in place reaches every later reader.
        """
        if tensor in self._stand_ins or tensor not in self._relaid:
            return self._latest(tensor)
        with torch.enable_grad():
            self._stand_ins[tensor] = stand_in = tensor.clone(memory_format=torch.contiguous_format)
        return stand_in

    def _latest(self, tensor: Tensor) -> Tensor:
        latest: Tensor = self._stand_ins.get(tensor, tensor)
        return latest

    def _is_usual(self, value: object) -> bool:
        """Whether the plain operators would have this argument with the strides of a new tensor.

        `is_contiguous` does not say so: it ignores axes of length 1, but a convolution chooses its layout by them.
        """
        if not isinstance(value, Tensor) or value.ndim < 2 or value in self._relaid:
            return True
        return value.ndim <= 4 and value.stride() == tuple(
            value.shape[axis + 1 :].numel() for axis in range(value.ndim)
        )

    def _can_mask(self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> bool:
        is_plain = x.is_cpu and x.dtype in (torch.float32, torch.float64) and x.numel() > 0
        return self.masks is not None and training and not inplace and suits_rate(p) and is_plain

    def _mask_supplier(self, x: Tensor, rate: float) -> Callable[[], Tensor]:
        assert self.masks is not None
        return self.masks.supplier(tuple(x.shape), rate, x.dtype)

    def _can_relay(self, x: Tensor, weight: Tensor) -> bool:
        is_usual = self._is_usual(x) and self._is_usual(weight)
        pays = weight.numel() <= max(x.numel(), SMALL_KERNEL)  # the weights are copied in each call, and their gradient
        return x.is_cpu and x.ndim == 4 and x.dtype == torch.float32 and is_usual and pays

    def _relu_source(self, x: Tensor) -> Tensor | None:
        source, *versions = self._before_relu.get(x, (None,))
        is_unchanged = source is not None and versions == [private.version(source), private.version(x)]
        return source if is_unchanged else None
