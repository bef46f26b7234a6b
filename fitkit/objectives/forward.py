"""Calling the module on a batch, and scoring what it returns."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fitkit.data.batch import Batch, map_tensors, target_of
from fitkit.data.schema import NO_TARGETS
from fitkit.objectives.losses import Loss, reduce_rows

Result = dict[str, Any]  # "loss", perhaps "output", and further scalars
LossResult: TypeAlias = Tensor | Mapping[str, object]  # what `compute_loss` may return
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
        x = {name: part for name, part in x.items() if name != "labels"}
    return module(**x)


def without_wrapping(output: Any) -> Any:
    """The logits of a Hugging Face result; any other output as it is."""
    if isinstance(output, Tensor) or not (hasattr(output, "logits") and hasattr(output, "loss")):
        return output
    return output.logits


def score(module: nn.Module, loss: Loss, batch: Batch) -> Result:
    if loss.function is None:
        return _own_loss(module, loss, batch)
    output, target = without_wrapping(call(module, batch.x)), target_of(batch)
    try:
        return {"loss": loss(output, target, batch.weight, module.training), "output": output}
    except (TypeError, AttributeError) as error:
        if target is None:
            raise ValueError(NO_TARGETS) from error
        raise


def as_result(returned: object, batch: Batch) -> Result:
    """What a subclass's `compute_loss` returned, checked and in the standard form."""
    result = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    loss = result.get("loss")
    if not isinstance(loss, Tensor):
        raise TypeError(f"compute_loss must return a tensor or a dict with one as 'loss'; got {returned!r:.80}.")
    result["loss"] = reduce_rows(loss, batch.weight if loss.ndim else None)
    for name in result.keys() - {"loss", "output"}:
        value = torch.as_tensor(result[name], device=loss.device).detach()
        # A copy, since the value may be a parameter that the update is about to change.
        result[name] = value.to(torch.promote_types(value.dtype, torch.float32)).mean()
    return result


@contextmanager
def explaining_misfit(batch: Batch) -> Iterator[None]:
    """Turn torch's complaint about the first batch into one that describes the data."""
    try:
        yield
    except (RuntimeError, IndexError) as error:
        if "should be between 0 and 1" in str(error):
            raise ValueError("'bce' needs probabilities. For raw outputs, use loss='bce_with_logits'.") from error
        if not _MISFIT.search(str(error)):
            raise
        described = map_tensors(lambda leaf: f"{leaf.dtype} of shape {tuple(leaf.shape)}", batch.x)
        hint = "Check its sizes against the data: rows come first, and an image's channels second."
        if "type" in str(error):
            hint = "Integer tensors stay integers, so pass x.float() for features and x.long() for indexes."
        raise ValueError(f"The module could not take a batch with x = {described}: {error}. {hint}") from error


@cache
def _takes_labels(forward: Any) -> bool:
    parameters = inspect.signature(forward).parameters
    return "labels" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _own_loss(module: nn.Module, loss: Loss, batch: Batch) -> Result:
    x = batch.x
    if batch.y is not None and "labels" in inspect.signature(module.forward).parameters:
        inputs = x if isinstance(x, tuple) else (x,)
        returned = module(**{**x, "labels": batch.y}) if isinstance(x, Mapping) else module(*inputs, labels=batch.y)
    else:
        returned = call(module, x)
    fields = returned if isinstance(returned, Mapping) else {}
    value = returned if isinstance(returned, Tensor) else fields.get("loss", getattr(returned, "loss", None))
    if not isinstance(value, Tensor) or (value is returned and value.ndim):
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(returned).__name__}"
        raise ValueError(
            "With loss=None the module must return a scalar or a result with a `loss` field, but it "
            f"returned {got}. Name a loss, as in compile('adam', 'cross_entropy'), or put 'labels' "
            "among the inputs."
        )
    result = {"loss": reduce_rows(value, batch.weight)}
    if (logits := fields.get("logits", getattr(returned, "logits", None))) is not None:
        result["output"] = logits
        loss.output_spec.outputs = loss.output_spec.outputs or "logits"
        loss.output_spec.learn(logits, target_of(batch))
    return result
