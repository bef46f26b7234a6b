"""The named metrics, as sums that add up exactly over batches and processes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fitkit.objectives.outputs import OutputSpec, as_column, check_same_shape

Sums = tuple[Any, ...]


def wide(values: Tensor) -> Tensor:
    """Sums over millions of rows need float64, which Apple's GPUs lack."""
    return values.to(torch.float32 if values.is_mps else torch.float64)


def _hits(output_spec: OutputSpec, output: Tensor, target: Tensor) -> Sums:
    scores, labels, is_binary = output_spec.labelled_scores(output, target)
    guesses = output_spec.says_yes(scores) if is_binary else scores.argmax(dim=1)
    return guesses.eq(labels).count_nonzero(), labels.numel()


def _class_counts(output_spec: OutputSpec, output: Tensor, target: Tensor) -> Sums:
    """For each class that is scored: right guesses, all guesses and true rows."""
    scores, labels, is_binary = output_spec.labelled_scores(output, target)
    if is_binary:
        guesses = output_spec.says_yes(scores)
        return (guesses & labels).sum(dim=0), guesses.sum(dim=0), labels.sum(dim=0)
    guesses, ones, zeros = scores.argmax(dim=1), torch.ones_like(labels), labels.new_zeros(scores.shape[1])
    pairs = ((labels, (guesses == labels).long()), (guesses, ones), (labels, ones))
    return tuple(zeros.index_add(0, *pair)[1 if len(zeros) == 2 else 0 :] for pair in pairs)


def _macro(recall_share: float, right: Tensor, guessed: Tensor, true: Tensor) -> float:
    """Precision, F1 or recall, averaged over the classes that occur."""
    right, guessed, true = (counts.cpu().double() for counts in (right, guessed, true))
    scores = (right / (recall_share * true + (1 - recall_share) * guessed)).nan_to_num()[guessed + true > 0]
    return float(scores.mean()) if len(scores) else 0.0


def _errors(output_spec: OutputSpec, output: Tensor, target: Tensor) -> Tensor:
    if output_spec.family == "binary":
        output = output_spec.probabilities(output)
    output, target = as_column(output), as_column(target)
    check_same_shape("A regression metric", output, target)
    return wide(output - target.to(torch.promote_types(target.dtype, output.dtype)))


def _error_sum(power: int, output_spec: OutputSpec, output: Tensor, target: Tensor) -> Sums:
    errors = _errors(output_spec, output, target)
    return (errors.abs() if power == 1 else errors.square()).sum(), errors.numel()


def _moments(output_spec: OutputSpec, output: Tensor, target: Tensor) -> Sums:
    errors = _errors(output_spec, output, target)
    columns = errors.shape[1] if errors.ndim == 2 else 1
    errors, truth = errors.reshape(-1, columns), wide(target).reshape(-1, columns)
    return errors.square().sum(dim=0), truth.sum(dim=0), truth.square().sum(dim=0), len(truth)


def _r2(squared_errors: Tensor, total: Tensor, squares: Tensor, rows: int) -> float:
    spread = squares - total.square() / rows
    is_constant = spread <= 1e-14 * squares
    return float(torch.where(is_constant, wide(squared_errors == 0), 1 - squared_errors / spread).mean())


def quotient(total: Any, count: Any) -> float:
    return float(total) / count if count else math.nan


def _scores_and_labels(output_spec: OutputSpec, output: Tensor, target: Tensor) -> Sums:
    scores, labels, is_binary = output_spec.labelled_scores(output, target)
    scores = output_spec.probabilities(wide(scores), axis=1)
    if not is_binary:
        labels = labels.unsqueeze(1) == torch.arange(scores.shape[1], device=labels.device)
        scores, labels = (part[:, 1 if part.shape[1] == 2 else 0 :] for part in (scores, labels))
    return [scores], [labels]  # lists add up by joining: a ranking needs every row


def _auroc(scores: list[Tensor], labels: list[Tensor]) -> float:
    from torchmetrics.functional.classification import binary_auroc

    columns = zip(*(torch.cat([piece.cpu() for piece in part]).T for part in (scores, labels)), strict=True)
    areas = [float(binary_auroc(s, y.long(), validate_args=False)) for s, y in columns if 0 < y.sum() < len(y)]
    return sum(areas) / len(areas) if areas else math.nan


class Definition(NamedTuple):
    """A metric as sums that add up over batches and processes, and the value that follows from them."""

    sums: Callable[[OutputSpec, Tensor, Tensor], Sums]
    value: Callable[..., float]
    direction: str
    needs_classes: bool = False


NAMED = {
    "accuracy": Definition(_hits, quotient, "max", True),
    "f1": Definition(_class_counts, partial(_macro, 0.5), "max", True),
    "precision": Definition(_class_counts, partial(_macro, 0.0), "max", True),
    "recall": Definition(_class_counts, partial(_macro, 1.0), "max", True),
    "auroc": Definition(_scores_and_labels, _auroc, "max", True),
    "mae": Definition(partial(_error_sum, 1), quotient, "min"),
    "rmse": Definition(partial(_error_sum, 2), lambda total, count: math.sqrt(quotient(total, count)), "min"),
    "r2": Definition(_moments, _r2, "max"),
}
