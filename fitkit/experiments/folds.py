"""Which rows each fit of an experiment trains on, lets its callbacks watch, and is scored on."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from fitkit._utils.checks import whole_number
from fitkit._utils.rng import derive_seed
from fitkit.data.forms import Data
from fitkit.data.loaders import can_take_rows, with_rows
from fitkit.data.split import By, Groups, Splitter, can_split, take
from fitkit.data.strata import Rows, codes_of

WATCHED_SHARE = 0.2  # of a fold's training part


class Part(NamedTuple):
    """Some rows of the user's data, or all of it. They are copied out only for the length of a fit."""

    data: Any
    rows: Rows | None = None
    is_training: bool = False

    def taken(self) -> Any:
        if self.rows is not None and isinstance(self.data, DataLoader):
            return with_rows(self.data, self.rows.tolist(), is_training=self.is_training)
        return self.data if self.rows is None else take(self.data, self.rows)


@dataclass(frozen=True)
class Fold:
    """The data of one fit.

    Attributes:
        watched: What `fit` gets as `val`. It is `scored` itself, unless a callback might act on it.
        repeat: Folds of one repeat score different rows.
        groups: For each row that any fold scores, a number that it shares with the rows that it is not independent of.
    """

    train: Part
    watched: Part
    scored: Part
    seed: int
    repeat: int
    groups: Rows | None = None
    train_groups: Groups = None
    by: By | None = None
    length: int | None = None  # of the data that was split

    def with_own_watch(self) -> "Fold":
        """Set aside some training rows for the callbacks, if possible. A list of batches gives whole batches."""
        data = self.train.taken()
        data = data.dataset if can_take_rows(data) else data
        if not (can_split(data) or (isinstance(data, list) and len(data) > 1)):
            return self
        with suppress(ValueError):  # rows that turn out to be a time series are split by the tail
            (splitter := Splitter(data, WATCHED_SHARE, self.by, self.train_groups, self.seed)).check_no_leak()
            return self._cut(splitter)
        return self._cut(Splitter(data, WATCHED_SHARE, "tail", self.train_groups))

    def _cut(self, splitter: Splitter) -> "Fold":
        whole = self.train.rows
        train, watched = (rows if whole is None else whole[rows] for rows in splitter.rows())
        return replace(
            self, train=Part(self.train.data, train, is_training=True), watched=Part(self.train.data, watched)
        )


def seeds_of(seeds: int | Iterable[int]) -> list[int]:
    chosen = list(seeds) if isinstance(seeds, Iterable) else list(range(whole_number("seeds", seeds)))
    if not chosen or len({whole_number("A seed", seed, least=0) for seed in chosen}) < len(chosen):
        raise ValueError(f"seeds must be a count, or different numbers; got {chosen}.")
    return list(map(int, chosen))


def k_folds(data: Data, count: int, seeds: Sequence[int], by: By | None, groups: Groups) -> list[Fold]:
    """For each seed, `count` folds that score every row once. Under `by="tail"`, the first rows are never scored."""
    share = 1 / (count + (by == "tail"))
    return [
        replace(fold, seed=derive_seed(seed, place))
        for repeat, seed in enumerate(seeds)
        for place, fold in enumerate(_disjoint(data, share, count, seed, repeat, by, groups))
    ]


def folds_for_seeds(data: Data, fraction: float, seeds: Sequence[int], by: By | None, groups: Groups) -> list[Fold]:
    """One fold for each seed. They score different rows until none is left, and then the rows are reshuffled."""
    rows = Splitter(data, fraction, by, groups).length
    fraction = min(max(fraction, 1 / rows), 1 - 1 / rows)
    count = max(1, math.floor(1 / fraction + 1e-9) - (by == "tail"))
    if groups is not None:
        count = min(count, int(codes_of(np.asarray(groups)).max()) + (by != "tail"))
    folds: list[Fold] = []
    for repeat, first in enumerate(range(0, len(seeds), count)):
        own = seeds[first : first + count]
        disjoint = _disjoint(data, fraction, count, own[0], repeat, by, groups)
        folds += [replace(fold, seed=seed) for fold, seed in zip(disjoint[-len(own) :], own, strict=True)]
    return folds


def given_folds(train: Data, val: Data, seeds: Sequence[int], by: By | None, groups: Any) -> list[Fold]:
    if groups is not None and not (type(groups) is tuple and len(groups) == 2):
        raise ValueError("With validation data of its own, groups must be a pair: (train_groups, val_groups).")
    of_train, of_val = groups or (None, None)
    for data, labels in ((train, of_train), (val, of_val)):
        if labels is not None:
            Splitter(data, WATCHED_SHARE, by, labels)  # checks that they pair up
    codes = None if of_val is None else codes_of(np.asarray(of_val))
    if by == "tail" and codes is None:
        codes = _runs(Splitter(val, WATCHED_SHARE, by).length)
    scored = Part(val)
    return [Fold(Part(train), scored, scored, seed, repeat, codes, of_train, by) for repeat, seed in enumerate(seeds)]


def _disjoint(
    data: Data, share: float, count: int, seed: int, repeat: int, by: By | None, groups: Groups
) -> list[Fold]:
    splitter = Splitter(data, share, by, groups, seed)
    splitter.check_no_leak()
    codes = None if splitter.groups is None else codes_of(splitter.groups)
    together = _runs(splitter.length) if by == "tail" and codes is None else codes
    folds = []
    for train, held_out in splitter.folds(count):
        scored, of_train = Part(data, held_out), None if codes is None else codes[train]
        folds.append(
            Fold(Part(data, train), scored, scored, seed, repeat, together, of_train, by or "random", splitter.length)
        )
    return folds


def _runs(rows: int) -> Rows:
    """Group consecutive rows into blocks, since neighbours in time are not independent."""
    return np.arange(rows) // math.isqrt(rows)
