"""Calls the module on a batch, and reads a loss that the module or `compute_loss` has computed."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fitkit.data.batch import Batch, map_tensors, outline, target_of
from fitkit.objectives import hugging_face

# A step's result holds "loss", any of the keys in `NOT_LOGGED`, and other scalars to log.
Result = dict[str, Any]
LossResult: TypeAlias = Tensor | Mapping[str, object]  # what `compute_loss` may return
NOT_LOGGED = ("output", "target", "count")
_TARGETS = ("labels", "targets")
_MISFIT = re.compile(
    "cannot be multiplied|same dtype|Input type|[Ee]xpected .*(input|scalar type)|out of range in self"
    "|must be equal to input_size|running_mean should contain"
)


def call(module: nn.Module, x: Any) -> Any:
    if isinstance(x, Tensor | PackedSequence):
        return module(x)
    if isinstance(x, tuple):
        return module(*x)
    if not isinstance(x, Mapping):
        return module(x)
    if "labels" in x and not _takes_labels(type(module).forward):
        x = _without_labels(x)
    return module(**x)


class Caller:
    """Calls a module on a batch, with the targets where it needs them.

    Attributes:
        pretrained: The transformers model that the module is or holds, if there is one.
        is_theirs: Whether the module's `forward` is defined by transformers or peft.
    """

    def __init__(self, module: nn.Module, ignore_index: int | None) -> None:
        self.module, self.ignore_index = module, ignore_index
        self.pretrained = hugging_face.pretrained_model_in(module)
        self.is_causal = hugging_face.is_causal(self.pretrained)
        self.is_theirs = self.pretrained is not None and hugging_face.has_their_forward(module)

    @cached_property
    def _arguments(self) -> list[str]:
        return list(inspect.signature(self.module.forward).parameters)

    def inputs(self, batch: Batch) -> Any:
        """Return the inputs that the module needs when fitkit computes the loss.

        A Hugging Face decoder builds its inputs from the labels, so it gets them. Other models do not, because they
        would only use them to compute a loss that is thrown away.
        """
        x, target = batch.x, target_of(batch)
        if not self.is_theirs or target is None:
            return x
        generates = hasattr(self.pretrained, "generate") and not self.is_causal
        has_decoder = getattr(self.pretrained.config, "is_encoder_decoder", False) and generates
        if has_decoder and isinstance(x, Tensor):
            x = {self.pretrained.main_input_name: x}
        if not isinstance(x, Mapping) or not (has_decoder or "labels" in x):
            return x
        return {**x, "labels": self._padded(target)} if generates else _without_labels(x)

    def with_targets(self, batch: Batch) -> Any:
        """Call the module with the inputs and, if it has a `labels` or `targets` argument, with the targets."""
        x, target = batch.x, self._padded(target_of(batch))
        given = x if isinstance(x, tuple) and not isinstance(x, PackedSequence) else (x,)
        names = self._arguments
        free = names if isinstance(x, Mapping) else names[len(given) :]
        name = "labels" if self.is_theirs and "labels" not in names else next((n for n in _TARGETS if n in free), None)
        if target is None or name is None:
            return call(self.module, x)
        if isinstance(x, Mapping):
            return self.module(**{name: target, **_without_labels(x)})
        return self.module(*given, **{name: target})

    def _padded(self, target: Any) -> Any:
        return hugging_face.with_own_padding(self.pretrained, target, self.ignore_index) if self.is_theirs else target


def own_loss(returned: Any) -> tuple[Tensor, Any]:
    """Find the loss in what a module returned, and the logits if there are any."""
    value, logits = None, None
    if isinstance(returned, Tensor):
        value = None if returned.ndim else returned
    elif isinstance(returned, Mapping):
        value, logits = returned.get("loss"), returned.get("logits")
    elif hasattr(returned, "loss"):
        value, logits = returned.loss, getattr(returned, "logits", None)
    elif isinstance(returned, tuple):
        tensors = [part for part in returned if isinstance(part, Tensor)]
        scalars = [part for part in tensors if not part.ndim]
        value, logits = scalars[0] if len(scalars) == 1 else None, next((t for t in tensors if t.ndim), None)
    if not isinstance(value, Tensor):
        raise ValueError(
            "With loss=None the module must return a scalar, a tuple with one scalar, or a result with a `loss` field, "
            f"but it returned {outline(returned)}. Name a loss, as in compile('adam', 'cross_entropy'), or put "
            "'labels' among the inputs."
        )
    return value, logits


def as_result(returned: object, method: str) -> Result:
    """Check what the user's `method` returned, and convert it to a `Result`."""
    result = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    loss = result.get("loss")
    if not isinstance(loss, Tensor):
        raise TypeError(f"The loss of {method} must be a tensor, or a dict with one as 'loss'; got {returned!r:.80}.")
    if "count" in result:
        count: Any = result["count"]
        is_number = count.numel() == 1 if isinstance(count, Tensor) else hasattr(count, "__float__") and count >= 0
        if not is_number:
            raise ValueError(
                f"'count' in the dict of {method} is the number of items that the loss is a mean over, so it must "
                f"be one number of 0 or more; got {count!r:.80}."
            )
        result["count"] = count.detach().reshape(()).clone() if isinstance(count, Tensor) else float(count)
    for name in result.keys() - {"loss", *NOT_LOGGED}:
        value = torch.as_tensor(result[name], device=loss.device).detach()
        # A copy, since the value may be a parameter that the update is about to change.
        result[name] = value.to(torch.promote_types(value.dtype, torch.float32)).mean()
    return result


@contextmanager
def explaining_misfit(batch: Batch) -> Iterator[None]:
    """Turn torch's error on the first batch into one that describes the data."""
    try:
        yield
    except NotImplementedError as error:
        if '"forward" function' not in str(error):
            raise
        raise ValueError(f"{error}. Override compute_loss to train it, and wrap a part of it to predict.") from error
    except (TypeError, AttributeError) as error:
        if re.search("must be Tensor, not tuple|'tuple' object has no attribute", str(error)):
            raise TypeError(
                f"A tuple was used where a tensor is needed: {error}. A recurrent layer returns a tuple, so it cannot "
                "stand in nn.Sequential. Call it in your own forward, as in `steps, _ = self.lstm(x)`, and take "
                "steps[:, -1] for the last time step."
            ) from error
        if isinstance(batch.x, tuple) and re.search(r"forward\(\) takes .* positional argument", str(error)):
            raise TypeError(
                f"A tuple of inputs goes to the module as its arguments: {error}. Leave the targets out."
            ) from error
        if not (isinstance(batch.x, Mapping) and "forward() got an unexpected keyword" in str(error)):
            raise
        raise TypeError(
            f"A dict of inputs goes to the module as keywords, and this one has {list(batch.x)}: {error}. Remove the "
            "other columns, or pick the inputs and targets: compile(prepare=lambda batch: (batch['x'], batch['y']))."
        ) from error
    except (RuntimeError, IndexError) as error:
        if "should be between 0 and 1" in str(error):
            raise ValueError(
                "'bce' needs probabilities, but got values outside 0 to 1. For raw outputs, use loss='bce_with_logits'."
            ) from error
        if re.match(r"Target \S+ is out of bounds", str(error)):
            raise ValueError(
                f"The loss was given a label that is not a class: {error} Your own function gets the targets "
                "unchanged, so if that label marks padding or void, pass it as ignore_index inside the function too."
            ) from error
        if not _MISFIT.search(str(error)):
            raise
        described = map_tensors(lambda leaf: f"{leaf.dtype} of shape {tuple(leaf.shape)}", batch.x)
        hint = "Check its sizes against the data: rows come first, and an image's channels second."
        if "type" in str(error):
            hint = "Integer tensors stay integers, so pass x.float() for features and x.long() for indexes."
        if "index out of range in self" in str(error):
            hint = "Each id must be at least 0, and less than the num_embeddings of its nn.Embedding."
        raise ValueError(f"The module could not take a batch with x = {described}: {error}. {hint}") from error


def _without_labels(x: Mapping[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in x.items() if name != "labels"}


@cache
def _takes_labels(forward: Any) -> bool:
    parameters = inspect.signature(forward).parameters
    return "labels" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
