"""What a module's layers reveal about its inputs and outputs, without calling it."""

import torch
from torch import nn

from fitkit._utils import private


def end_layer(module: nn.Module, end: int) -> nn.Module:
    """The layer that surely runs first (0) or last (-1), as far as plain Sequentials show."""
    while type(module) is nn.Sequential and len(module):
        module = module[end]
    return module


def first_width(module: nn.Module) -> int | None:
    layer = end_layer(module, 0)
    return layer.in_features if type(layer) is nn.Linear else None


def last_width(module: nn.Module) -> int | None:
    """The outputs of the last dense or convolutional layer to be defined."""
    widths = [vars(layer).get("out_features") or vars(layer).get("out_channels") for layer in module.modules()]
    return next((width for width in reversed(widths) if isinstance(width, int)), None)


def has_embedding(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())


def feature_axis(module: nn.Module, shape: tuple[int, ...]) -> int | None:
    """Where inputs of this shape have their features or channels: second (1) or last (-1). `None` if nowhere."""
    if len(shape) <= 2:
        return -1
    options = next((vars(layer) for layer in module.modules() if private.members(layer)[0]), {})
    if (channels := options.get("in_channels")) is not None:
        return 1 if shape[1] == channels or not channels else -1 if shape[-1] == channels else None
    if len(shape) == 3:
        return -1 if (options.get("in_features") or options.get("input_size")) == shape[-1] else None
    return 1 if shape[1] <= shape[-1] else -1


def half_precision_dtypes(module: nn.Module) -> list[str]:
    """The 16-bit dtypes among the trainable parameters, in which a small update rounds away."""
    dtypes = {parameter.dtype for parameter in module.parameters() if parameter.requires_grad}
    return [str(dtype).removeprefix("torch.") for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes]


def describe_layer(layer: nn.Module) -> str:
    """What tells a layer from others, apart from its tensors."""
    # Dropout rates are settings, a lazy layer changes its name, and a user's repr may hold anything.
    kind = getattr(layer, "cls_to_become", None) or type(layer)
    has_own_tensors = any(private.members(layer)[:2])
    is_described = kind.__module__.startswith("torch.nn") and not isinstance(layer, private.Dropout)
    return f"{kind.__name__}({layer.extra_repr()})" if is_described and not has_own_tensors else kind.__name__
