"""The named metrics, as sums that add up exactly over batches and processes."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fitkit._utils.types import StateDict
from fitkit.data.batch import map_tensors, outline
from fitkit.data.dist import DistContext
from fitkit.objectives.head import Head
from fitkit.objectives.outputs import Items

Sums = tuple[Any, ...]
FEW_CLASSES = 100


def quotient(total: Any, count: Any) -> float:
    return float(total) / float(count) if count else math.nan


def _hits(head: Head, output: Tensor, target: Tensor) -> Sums:
    scores, labels, is_binary, kept = head.items(output, target)
    hits = (head.spec.says_yes(scores) if is_binary else scores.argmax(dim=1)).eq(labels)
    return (hits.count_nonzero(), labels.numel()) if kept is None else ((hits & kept).sum(), int(kept.sum()))


def _counts(head: Head, items: Items, with_negatives: bool) -> Sums:
    """Count each class's true positives, predictions and labels. Of two classes, class 0 needs `with_negatives`."""
    scores, labels, is_binary, kept = items
    if is_binary:
        guesses = head.spec.says_yes(scores)
        sides = [(guesses, labels), (~guesses, ~labels)][: 1 + with_negatives]
        masked = [(guess, label) if kept is None else (guess & kept, label & kept) for guess, label in sides]
        guesses, labels = (torch.cat(parts, dim=1) for parts in zip(*masked, strict=True))
        return (guesses & labels).sum(dim=0), guesses.sum(dim=0), labels.sum(dim=0)
    guesses, ones, zeros = scores.argmax(dim=1), torch.ones_like(labels), labels.new_zeros(scores.shape[1])
    pairs = ((labels, (guesses == labels).long()), (guesses, ones), (labels, ones))
    return tuple(zeros.index_add(0, *pair)[1 if len(zeros) == 2 and not with_negatives else 0 :] for pair in pairs)


def _class_counts(head: Head, output: Tensor, target: Tensor, with_negatives: bool = False) -> Sums:
    return _counts(head, head.items(output, target), with_negatives)


def _macro(of_true: float, of_guessed: float, of_right: float, right: Tensor, guessed: Tensor, true: Tensor) -> float:
    """Divide the true positives by a weighted sum of the three counts, and average over the classes that occur."""
    right, guessed, true = (counts.cpu().double() for counts in (right, guessed, true))
    scores = (right / (of_true * true + of_guessed * guessed + of_right * right)).nan_to_num()[guessed + true > 0]
    return float(scores.mean()) if len(scores) else 0.0


def _mean_recall(right: Tensor, guessed: Tensor, true: Tensor) -> float:
    return float((right.cpu().double() / true.cpu()).nanmean())


def values_of(head: Head, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return predicted and true values in the same shape, and a mask of those that are not ignored."""
    spec = head.spec.as_regressor()
    if head.spec.kind == "binary" and not head.spec.is_inferred:
        output = head.spec.probabilities(output)
    output, target = spec.align(output, target)
    kept = spec.kept(target)
    return output, target, None if kept is None or kept.all() else kept


def _errors(head: Head, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    output, target, kept = values_of(head, output, target)
    errors = (output - target.to(torch.promote_types(target.dtype, output.dtype))).double()
    return (errors, target, None) if kept is None else (errors * kept, target * kept, kept)


def _error_sum(power: int, head: Head, output: Tensor, target: Tensor) -> Sums:
    errors, _, kept = _errors(head, output, target)
    return (errors.abs() if power == 1 else errors.square()).sum(), errors.numel() if kept is None else int(kept.sum())


def _moments(head: Head, output: Tensor, target: Tensor) -> Sums:
    """The sums for R², per column: squared errors, an origin, the targets and their squares, and the rows.

    The targets are measured from the origin, which is one of them. Measured from zero, their variance would be lost
    to rounding wherever their mean is large.
    """
    errors, truth, kept = _errors(head, output, target)
    columns = errors.shape[1] if errors.ndim == 2 else 1
    errors, truth = errors.reshape(-1, columns), truth.double().reshape(-1, columns)
    rows: int | Tensor
    if kept is None:
        origin, rows = truth[:1].sum(dim=0), len(truth)
        centered = truth - origin
    else:
        kept = kept.reshape(-1, columns)
        origin, rows = truth.gather(0, kept.byte().argmax(dim=0, keepdim=True))[0], kept.sum(dim=0)
        centered = (truth - origin) * kept
    return errors.square().sum(dim=0), origin, centered.sum(dim=0), centered.square().sum(dim=0), rows


def _merged_moments(first: Sums, second: Sums) -> Sums:
    """Move the second sums to the origin of the first, and add them. A column without rows has no origin yet."""
    errors, origin, total, squares, rows = first
    new_errors, new_origin, new_total, new_squares, new_rows = second
    origin = torch.where(torch.as_tensor(rows, device=origin.device) > 0, origin, new_origin)
    offset = new_origin - origin
    new_squares = new_squares + offset * (2 * new_total + new_rows * offset)
    new_total = new_total + new_rows * offset
    return errors + new_errors, origin, total + new_total, squares + new_squares, rows + new_rows


def _r2(squared_errors: Tensor, origin: Tensor, total: Tensor, squares: Tensor, rows: int | Tensor) -> float:
    spread = squares - total.square() / rows
    is_constant = spread <= 1e-14 * squares
    return float(torch.where(is_constant, (squared_errors == 0).double(), 1 - squared_errors / spread).nanmean())


def _negative_log_likelihood(head: Head, output: Tensor, target: Tensor) -> Sums:
    """The sum of the true labels' negative log-probabilities."""
    if head.spec.as_classifier(output).kind == "binary":
        scores, labels, _, kept = head.items(output, target)
        yes = head.spec.probabilities(scores.double())
        logs = torch.where(labels, yes, 1 - yes).log()
        logs = logs if kept is None else logs[kept]
    else:
        scores, labels, _, _ = head.items(output, target)
        logs = head.spec.log_probabilities(scores).gather(1, labels.unsqueeze(1))
    return -logs.double().sum(), logs.numel()


def _perplexity(total: Tensor, count: int) -> float:
    return float(torch.tensor(quotient(total, count), dtype=torch.float64).exp())


def _scores_and_labels(head: Head, output: Tensor, target: Tensor) -> Sums:
    scores, labels, is_binary, kept = head.items(output, target)
    # With few classes, float32 would make ties of confident rows. With many, float64 would double the memory.
    scores = head.spec.probabilities(scores.double() if scores.shape[1] <= FEW_CLASSES else scores)
    if not is_binary and scores.shape[1] == 2:
        scores, labels = scores[:, 1:], labels.unsqueeze(1) == 1
    # A ranking needs every row, so these sums are lists, which add by concatenation. -1 marks an ignored entry.
    return [scores if kept is None else scores.masked_fill(~kept, -1)], [labels]


def _ranking(name: str, needs_both: bool, scores: list[Tensor], labels: list[Tensor]) -> float:
    """One of torchmetrics' measures of a ranking, averaged over the columns for which it is defined."""
    from torchmetrics.functional import classification

    measure, areas = partial(getattr(classification, name), validate_args=False), []
    occurring = torch.cat([piece if piece.ndim == 1 else piece.nonzero()[:, 1] for piece in labels]).unique()
    for columns in occurring.split(FEW_CLASSES):
        truth = torch.cat([piece[:, None] == columns if piece.ndim == 1 else piece[:, columns] for piece in labels])
        for score, label in zip(torch.cat([piece[:, columns] for piece in scores]).T.cpu(), truth.T.cpu(), strict=True):
            score, label = score[score != -1], label[score != -1].long()
            if label.any() and not (needs_both and label.all()):
                areas.append(float(measure(score, label)))
    return sum(areas) / len(areas) if areas else math.nan


def _added(first: Sums, second: Sums) -> Sums:
    return tuple(map(operator.iadd, first, second))


class Definition(NamedTuple):
    """A metric as sums that add up over batches and processes, and the value that follows from them."""

    sums: Callable[[Head, Tensor, Tensor], Sums]
    value: Callable[..., float]
    direction: str
    needs_classes: bool = False
    merge: Callable[[Sums, Sums], Sums] = _added


NAMED = {
    "accuracy": Definition(_hits, quotient, "max", True),
    "balanced_accuracy": Definition(partial(_class_counts, with_negatives=True), _mean_recall, "max", True),
    "f1": Definition(_class_counts, partial(_macro, 0.5, 0.5, 0), "max", True),
    "precision": Definition(_class_counts, partial(_macro, 0, 1, 0), "max", True),
    "recall": Definition(_class_counts, partial(_macro, 1, 0, 0), "max", True),
    "dice": Definition(_class_counts, partial(_macro, 0.5, 0.5, 0), "max", True),
    "iou": Definition(_class_counts, partial(_macro, 1, 1, -1), "max", True),
    "auroc": Definition(_scores_and_labels, partial(_ranking, "binary_auroc", True), "max", True),
    "average_precision": Definition(
        _scores_and_labels, partial(_ranking, "binary_average_precision", False), "max", True
    ),
    "perplexity": Definition(_negative_log_likelihood, _perplexity, "min", True),
    "mae": Definition(partial(_error_sum, 1), quotient, "min"),
    "mse": Definition(partial(_error_sum, 2), quotient, "min"),
    "rmse": Definition(partial(_error_sum, 2), lambda total, count: math.sqrt(quotient(total, count)), "min"),
    "r2": Definition(_moments, _r2, "max", merge=_merged_moments),
}


class NamedTracker:
    """The sums of one named metric."""

    def __init__(self, name: str, head: Head, device: torch.device) -> None:
        self.name, self.definition, self.head, self.device = name, NAMED[name], head, device
        self.sums: Sums = ()

    def reset(self) -> None:
        self.sums = ()

    def update(self, output: Any, target: Any) -> None:
        if target is None:
            raise ValueError("Metrics need targets, but the data has inputs only. Pass (X, y).")
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            raise TypeError(
                f"{self.name!r} needs one tensor of outputs and one of targets, got {outline(output)} and "
                f"{outline(target)}. Name the output that it scores, as in metrics={{0: [{self.name!r}]}}."
            )
        sums = self.definition.sums(self.head, output, target)
        if not self.sums:
            self.sums = sums
            return
        if _columns_of(sums) != _columns_of(self.sums):
            raise ValueError(
                f"{self.name!r} scores each column separately, but the number of columns differs between batches. If "
                "they are time steps, give the output a last axis of length 1, so that all are scored together."
            )
        self.sums = self.definition.merge(self.sums, sums)

    def compute(self, dist: DistContext) -> float:
        of_processes = [self.sums] if dist.size == 1 else dist.gather(self.state_dict()["sums"])
        found = [sums for sums in of_processes if sums]
        return self.definition.value(*reduce(self.definition.merge, found)) if found else math.nan

    def state_dict(self) -> StateDict:
        return {"sums": map_tensors(Tensor.cpu, self.sums)}

    def load_state_dict(self, state: StateDict) -> None:
        self.sums = map_tensors(lambda part: part.to(self.device), state["sums"])
        if self.name == "r2" and len(self.sums) == 4:  # a version 1 checkpoint measures the targets from zero
            errors, *rest = self.sums
            self.sums = errors, torch.zeros_like(errors), *rest


def _columns_of(sums: Sums) -> object:
    return sums[0][0].shape[1:] if isinstance(sums[0], list) else sums[0].shape
