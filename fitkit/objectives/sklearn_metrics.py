"""Calls a metric as scikit-learn does: with the targets first, and with classes, values or probabilities."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fitkit.data.batch import outline
from fitkit.objectives.head import Head
from fitkit.objectives.joining import Pair
from fitkit.objectives.outputs import sizes_of
from fitkit.objectives.scores import values_of


def reading_of(function: Any) -> str | None:
    """Name what a scikit-learn metric takes as its second argument. Return `None` for any other function."""
    while hasattr(function, "func"):  # partial and per_batch
        function = function.func
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    try:
        first, second, *_ = inspect.signature(getattr(function, "forward", function)).parameters
    except ValueError:
        return None
    if first != "y_true" and not module.startswith("sklearn."):
        return None
    if module == "sklearn.metrics._regression":
        return "values"
    if second == "pred_decision":
        return "scores"
    # Before version 1.9, log_loss called its probabilities y_pred.
    return "predictions" if second in ("y_pred", "y2", "labels_pred") and "log_loss" not in name else "probabilities"


def for_sklearn(name: str, reading: str, head: Head, output: Any, target: Any) -> Pair:
    """Return predictions and targets with one row for each item. A single column is flattened."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        raise TypeError(
            f"The metric {name!r} needs one tensor of outputs and one of targets, got {outline(output)} and "
            f"{outline(target)}. Name the output that it scores, as in metrics={{0: [{name}]}}."
        )
    spec = head.spec
    is_regression = spec.kind in ("values", None) and (spec.outputs is None or spec.is_inferred)
    has_values = sizes_of(output) == sizes_of(target) and (spec.kind != "classes" or spec.is_inferred)
    if (reading == "values" and has_values) or (reading == "predictions" and is_regression):
        guesses, truth, kept = values_of(head, output, target)
        if guesses.ndim != 2:
            guesses, truth, kept = guesses.flatten(), truth.flatten(), None if kept is None else kept.flatten()
        guesses, truth = guesses.double(), truth.double()
    else:
        scores, truth, is_binary, kept = head.items(output, target)
        if reading == "scores":
            guesses = (scores.diff()[:, 0] if scores.shape[1] == 2 and not is_binary else scores).double()
        elif reading == "probabilities":
            guesses = spec.probabilities(scores.double())
            guesses = guesses[:, 1] if guesses.shape[1] == 2 and not is_binary else guesses
        else:
            guesses = spec.says_yes(scores).long() if is_binary else scores.argmax(dim=1)
        truth = truth.long()
    if kept is not None:
        if kept.shape[1:].numel() > 1 and not torch.equal(kept.all(dim=1), kept.any(dim=1)):
            raise ValueError(f"The metric {name!r} cannot ignore single columns of a row. Use a named metric.")
        rows = kept.reshape(len(kept), -1)[:, 0]
        guesses, truth = guesses[rows], truth[rows]
    return (guesses[:, 0], truth[:, 0]) if truth.shape[1:] == (1,) else (guesses, truth)
