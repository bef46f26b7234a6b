"""Choosing the rows to hold out, stratified by class or in whole groups."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
FEW_CLASSES = 20


def classes_of(labels: NDArray[Any] | None, rows: int, are_classes: bool | None) -> Rows:
    """Each row's class, or one class for all where the targets are not class labels.

    A class of one row is never held out, which would bias the sample if the targets were amounts such as prices. So
    if some whole number occurs only once, `are_classes` decides. If that is `None`, they must look like labels.
    """
    one_class = np.zeros(rows, dtype=np.int64)
    if labels is None:
        return one_class
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf":
        is_one_hot = np.isin(labels[0], (0, 1)).all() and (labels.sum(axis=1) == 1).all()
        return labels.argmax(axis=1) if is_one_hot else one_class
    if labels.size != rows or (labels.dtype.kind == "f" and (labels != labels.round()).any()):
        return one_class
    classes = codes_of(labels)
    if classes.max() >= max(2, rows // 2):
        return one_class
    sizes = np.bincount(classes)
    if labels.dtype.kind not in "iuf" or sizes.min() > 1:
        return classes
    if are_classes is None:
        are_numbered = labels.min() >= -1 and labels.max() < 2 * len(sizes)
        are_classes = are_numbered or (len(sizes) <= FEW_CLASSES and (sizes == 1).sum() == 1)
    return classes if are_classes else one_class


def stratified(classes: Rows, wanted: int, random: np.random.Generator) -> Rows:
    """Evenly spaced picks from the rows sorted by class give each class its share, to within one row."""
    order = random.permutation(len(classes))
    has_company = np.bincount(classes)[classes[order]] > 1
    if has_company.sum() > wanted:  # the only row of a class is needed for training
        order = order[has_company]
    order = order[np.argsort(classes[order], kind="stable")]
    return order[(2 * np.arange(wanted) + 1) * len(order) // (2 * wanted)]


def stratified_folds(classes: Rows, share: float, count: int, random: np.random.Generator) -> list[Rows]:
    """Disjoint folds that each hold `share` of the rows. The rows are sorted by class, and dealt out in turn."""
    order = random.permutation(len(classes))
    order = order[np.argsort(classes[order], kind="stable")]
    rounds = np.floor(np.arange(math.ceil(len(order) * share - 1e-9)) / share + 1e-9).astype(np.int64)
    return [order[(rounds + place)[rounds + place < len(order)]] for place in range(count)]


def group_folds(groups: NDArray[Any], share: float, count: int, random: np.random.Generator | None) -> list[Rows]:
    """Disjoint folds of whole groups, each with about `share` of the rows. Without `random`, the latest come first."""
    codes = codes_of(groups)
    sizes, order = np.bincount(codes), _order_of(codes, random)
    spare = random is None or count * share < 1 - 1e-9  # whether some group must stay out of all folds
    if len(sizes) < count + spare or len(codes) != len(groups):
        raise ValueError(
            f"For {count} folds, groups must give one label per row and {count + spare} different ones, got "
            f"{len(sizes)}. Use fewer folds."
        )
    ends, cuts = np.cumsum(sizes[order]), [0]
    for place in range(1, count + 1):
        nearest = int(np.abs(ends - place * share * len(codes)).argmin()) + 1
        cuts.append(min(max(nearest, cuts[-1] + 1), len(sizes) - spare - (count - place)))
    return [np.flatnonzero(np.isin(codes, order[start:end])) for start, end in pairwise(cuts)]


def whole_groups(groups: NDArray[Any], wanted: int, random: np.random.Generator | None) -> NDArray[np.bool_]:
    codes = codes_of(groups)
    sizes = np.bincount(codes)
    if len(sizes) < 2 or len(codes) != len(groups):
        raise ValueError(
            f"groups must give one label per row, and at least two different ones; got {len(codes)} labels for "
            f"{len(groups)} rows, with {len(sizes)} different."
        )
    order = _order_of(codes, random)
    taken = np.abs(np.cumsum(sizes[order])[:-1] - wanted).argmin() + 1
    return np.isin(codes, order[:taken])


def _order_of(codes: Rows, random: np.random.Generator | None) -> Rows:
    """The groups in random order, or without `random`, from the one that begins last to the one that begins first."""
    if random is not None:
        return random.permutation(codes.max() + 1)
    return np.argsort(-np.unique(codes, return_index=True)[1])


def codes_of(labels: NDArray[Any]) -> Rows:
    comparable = labels.astype(str) if labels.dtype.kind == "O" else labels
    return np.unique(comparable.ravel(), return_inverse=True)[1]
