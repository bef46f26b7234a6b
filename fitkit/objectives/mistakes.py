"""Common mistakes in a module, which would otherwise train without complaint and learn the wrong thing."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fitkit._utils.calls import CallLog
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
            f"forward{other}; predict_proba gives the probabilities. Only if you really want a second {name} on top, "
            "pass outputs='logits' to compile."
        )
    operator = operator.rpartition(" ")[2]
    if takes == "log_probs" and operator in (*_PROBABILITIES, *_RAW):
        gives = "probabilities" if operator in _PROBABILITIES else "logits"
        raise ValueError(
            f"{loss} takes log-probabilities, but the module gives {gives}. End forward with log_softmax, or use "
            "loss='cross_entropy' on logits. If this is intended, pass outputs='log_probs' to compile."
        )


@contextmanager
def refusing_mistakes(
    module: nn.Module, of_model: Mapping[str, object], trained: Iterable[Tensor], shuffled_rows: int | None
) -> Iterator[None]:
    """Wrap the first forward and backward pass of a fit in each of the checks below."""
    with (
        _refusing_rows_as_time(module, shuffled_rows),
        _refusing_unregistered_layers(module),
        _refusing_layers_of_model(of_model, trained),
    ):
        yield


@contextmanager
def _refusing_unregistered_layers(module: nn.Module) -> Iterator[None]:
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


@contextmanager
def _refusing_layers_of_model(attributes: Mapping[str, object], trained: Iterable[Tensor]) -> Iterator[None]:
    """Wrap a backward pass, and raise if it reaches parameters that a subclass of Model keeps outside its module."""
    optimizers = [value for value in attributes.values() if isinstance(value, torch.optim.Optimizer)]
    known = {*trained, *(p for each in optimizers for group in each.param_groups for p in group["params"])}
    outside = {p: name for name, value in attributes.items() for p in _parameters_in(value, 3) if p not in known}
    without_gradient = [parameter for parameter in outside if parameter.grad is None]
    yield
    if reached := [parameter for parameter in without_gradient if parameter.grad is not None]:
        for parameter in reached:
            parameter.grad = None  # so that the next fit is refused too
        raise ValueError(
            f"The loss depends on self.{outside[reached[0]]}, which is not part of the module, so it would be neither "
            "trained nor saved. Give Model all layers, as in Model(nn.ModuleDict({'encoder': ..., 'decoder': ...})). "
            "If it is not meant to train, call requires_grad_(False) on it."
        )


@contextmanager
def _refusing_rows_as_time(module: nn.Module, rows: int | None) -> Iterator[None]:
    """Wrap a call on a batch of so many shuffled `rows`, and raise if a recurrent layer takes them for time steps."""
    is_possible = rows and any(isinstance(each, nn.RNNBase) and not each.batch_first for each in module.modules())
    log = CallLog(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
    try:
        with log if is_possible else nullcontext():
            yield
    finally:  # it is also the cause of any error about shapes that follows
        for (sequence, *_, is_batch_first), _ in log.calls:
            if (
                rows
                and is_batch_first is False
                and sequence.ndim == 3
                and len(sequence) == rows
                and sequence.shape[1] % rows
            ):
                raise ValueError(
                    f"A recurrent layer got an input of shape {tuple(sequence.shape)}, and takes its {rows} shuffled "
                    "rows for the steps of one sequence. Build the layer with batch_first=True. If the rows really "
                    "are time steps, pass shuffle=False to fit."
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
