"""Common mistakes in a module, which would otherwise train without complaint and learn the wrong thing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fitkit._utils.names import abridged
from fitkit.data.batch import leaves
from fitkit.objectives.outputs import Outputs

# Operators, under the names that `operators.plain_name` gives them.
_PROBABILITIES = ("sigmoid", "softmax", "safesoftmax")
_RAW = ("addmm", "mm", "bmm", "convolution", "embedding", "relu", "tanh", "nativebatchnorm", "nativelayernorm")
_OWN_ATTRIBUTES = frozenset(vars(nn.Module()))


def check_activation(operator: str, takes: Outputs | None, loss: str) -> None:
    if takes == "logits" and operator in _PROBABILITIES:
        name = operator.removeprefix("safe")
        other = " or use loss='bce'" if name == "sigmoid" else ""
        raise ValueError(
            f"The module ends in a {name}, but {loss} takes logits and applies its own. Remove the {name} from "
            f"forward{other}; predict_proba gives the probabilities. To keep it, pass outputs='logits' to compile."
        )
    operator = operator.rpartition(" ")[2]
    if takes == "log_probs" and operator in (*_PROBABILITIES, *_RAW):
        gives = "probabilities" if operator in _PROBABILITIES else "logits"
        raise ValueError(
            f"{loss} takes log-probabilities, but the module gives {gives}. End forward with log_softmax, or use "
            "loss='cross_entropy' on logits. If this is intended, pass outputs='log_probs' to compile."
        )


@contextmanager
def refusing_unregistered_layers(module: nn.Module) -> Iterator[None]:
    """Wrap a backward pass, and raise if it reaches parameters that the module keeps in a plain list or dict."""
    own = set(module.parameters())
    hidden = {
        parameter: f"{path}.{name}".lstrip(".")
        for path, layer in module.named_modules()
        for name in vars(layer).keys() - _OWN_ATTRIBUTES
        for parameter in _parameters_in(vars(layer)[name], depth=3)
        if parameter not in own and parameter.requires_grad
    }
    reached: set[str] = set()
    hooks = [parameter.register_hook(lambda _, name=name: reached.add(name)) for parameter, name in hidden.items()]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
    if reached:
        raise ValueError(
            f"The module keeps {abridged(sorted(reached))} in a plain list, tuple or dict, so torch does not know "
            "those parameters, and they would be neither trained nor saved. Use nn.ModuleList, nn.ModuleDict or "
            "nn.ParameterList. If they are not meant to train, call requires_grad_(False) on them."
        )


class ReadWatch(TorchFunctionMode):
    """Records whether any torch function uses the values of a given tensor."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor, self.was_read = tensor, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_question = isinstance(result, int | torch.Size | torch.dtype | torch.device)
        self.was_read |= not is_question and any(leaf is self.tensor for leaf in leaves((args, kwargs)))
        return result


def _parameters_in(value: object, depth: int) -> Iterator[nn.Parameter]:
    if isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif depth and isinstance(value, list | tuple | set | dict):
        for item in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(item, int | float | str):
                yield from _parameters_in(item, depth - 1)
