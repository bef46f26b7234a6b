"""What a module's layers reveal about its inputs and outputs, without calling it."""

from torch import nn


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


def doubled_activation(module: nn.Module, loss: object) -> str | None:
    """A remark on a last layer whose work the loss does again, as a Keras habit would have it."""
    last = end_layer(module, -1)
    pairs = ((nn.Softmax, nn.CrossEntropyLoss), (nn.Sigmoid, nn.BCEWithLogitsLoss))
    if any(type(last) is layer and type(loss) is kind for layer, kind in pairs):
        return f"The loss takes logits, so the final {type(last).__name__} is applied twice: remove it"
    return None
