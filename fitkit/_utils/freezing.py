"""Freezing part of a module: its parameters, its BatchNorm statistics and its dropout."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from fitkit._utils.names import abridged, matches


def select_part(module: nn.Module, globs: Sequence[str]) -> tuple[list[nn.Parameter], dict[str, nn.Module]]:
    """The parameters and the layers that some globs match. `"body.*"` also matches the layer `body` itself."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    layers = dict(module.named_modules(remove_duplicate=False))
    chosen: set[str] = set()
    for glob in globs:
        if not isinstance(glob, str):
            raise TypeError(f"Name the part by a glob, such as 'backbone.*'; got {glob!r:.80}.")
        found = {name for name in parameters if matches(name, glob)}
        found |= {name for name in layers if matches(name, glob) or fnmatchcase(f"{name}.", glob)}
        if not found:
            raise ValueError(f"{glob!r} matches nothing. The names are {abridged(parameters)}.")
        chosen |= found
    floats = [p for name, p in parameters.items() if name in chosen and (p.is_floating_point() or p.is_complex())]
    own = {layers[name] for name in chosen & layers.keys()}
    return floats, {name: layer for name, layer in module.named_modules() if layer in own}


def freeze(module: nn.Module, globs: Sequence[str], held: set[str], is_fitting: bool) -> None:
    """Freeze the matching parts, and add their layers to `held`, the names of those kept in eval mode in a fit."""
    parameters, layers = select_part(module, globs)
    for parameter in parameters:
        parameter.requires_grad, parameter.grad = False, None
    for name, layer in layers.items():
        # cuDNN cannot backpropagate through a recurrent layer in eval mode, so use that mode only to stop dropout.
        if not (isinstance(layer, nn.RNNBase) and not layer.dropout):
            held.add(name)
            layer.training &= not is_fitting or layer is module


def unfreeze(module: nn.Module, globs: Sequence[str], held: set[str]) -> None:
    parameters, layers = select_part(module, globs)
    for parameter in parameters:
        parameter.requires_grad = True
    for name, layer in module.named_modules():
        if name in layers or any(inner.startswith(f"{name}.") for inner in layers):  # and the parents of those
            held.discard(name)
            layer.training = module.training
