"""What a module's layers reveal about its inputs and outputs, without calling it."""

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


def doubled_activation(module: nn.Module, loss: object) -> nn.Module | None:
    """A last layer whose work the loss does again, as a Keras habit would have it."""
    last = end_layer(module, -1)
    pairs = ((nn.Softmax, nn.CrossEntropyLoss), (nn.Sigmoid, nn.BCEWithLogitsLoss))
    return last if (type(last), type(loss)) in pairs else None


def describe_layer(layer: nn.Module) -> str:
    """What tells a layer from others, apart from its tensors."""
    # Dropout rates are settings, a lazy layer changes its name, and a user's repr may hold anything.
    kind = getattr(layer, "cls_to_become", None) or type(layer)
    has_own_tensors = any(private.members(layer)[:2])
    is_described = kind.__module__.startswith("torch.nn") and not isinstance(layer, private.Dropout)
    return f"{kind.__name__}({layer.extra_repr()})" if is_described and not has_own_tensors else kind.__name__
