"""Scores over folds, and their differences, with intervals that cover both the rows and the fits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fitkit.data.strata import Rows, codes_of
from fitkit.experiments.folds import Fold
from fitkit.row_scores import Floats, Pool, RowScores

LEVEL = 0.95
RESAMPLES = 200
MOST_RESAMPLED = 5000  # rows or groups in one draw; for more, the variance is scaled from these


class Score(NamedTuple):
    """A value with its 95% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Estimate:
    """A value over all folds, and what its uncertainty follows from. Two from the same folds can be subtracted.

    Attributes:
        of_fits: The value in each fold.
        deviations: Numbers whose squares add up to the variance that the choice of rows causes.
        units: The number of independent rows or groups.
        turnover: The share of that variance which also shows between the fits. It is 1 if each scores other rows,
            and 0 if all score the same.
    """

    value: float
    of_fits: Floats
    deviations: Floats
    units: int
    turnover: float

    def __sub__(self, other: "Estimate") -> "Estimate":
        differences = self.value - other.value, self.of_fits - other.of_fits, self.deviations - other.deviations
        return Estimate(*differences, self.units, self.turnover)

    def margin(self, level: float = LEVEL) -> float:
        """Half the width of the interval."""
        fits = self.of_fits[np.isfinite(self.of_fits)]
        if not math.isfinite(self.value):
            return math.nan
        if len(self.of_fits) < 2 or self.units < 2:
            return math.inf
        of_rows = float(np.nansum(self.deviations**2))
        between = float(np.var(fits, ddof=1)) / len(fits) if len(fits) > 1 else 0.0
        of_fits = max(0.0, between - self.turnover * of_rows)
        if of_rows + of_fits == 0:
            return 0.0
        # Satterthwaite's degrees of freedom for a sum of two variances.
        freedom = (of_rows + of_fits) ** 2 / (of_rows**2 / (self.units - 1) + of_fits**2 / max(len(fits) - 1, 1))
        return t_quantile(level, freedom) * math.sqrt(of_rows + of_fits)

    def score(self, is_share: bool) -> Score:
        """A share gets Wilson's interval, which stays between 0 and 1 and does not shrink to nothing at 100%."""
        value, margin = self.value, self.margin()
        if not (is_share and math.isfinite(margin)):
            return Score(value, value - margin, value + margin)
        variance = value * (1 - value)
        ratio = margin**2 / variance if variance > 0 and margin > 0 else t_quantile(LEVEL, self.units) ** 2 / self.units
        centre, half = (value + ratio / 2) / (1 + ratio), math.sqrt(ratio * variance + ratio**2 / 4) / (1 + ratio)
        return Score(value, max(min(centre - half, value), 0.0), min(max(centre + half, value), 1.0))


class Estimates:
    """The estimates of one variant. Variants on the same folds get the same draws, so that they can be paired."""

    def __init__(self, folds: Sequence[Fold], scores: Sequence[RowScores]) -> None:
        self.folds, self.scores = folds, scores
        pairs = list(zip(folds, scores, strict=True))
        self._rows = [np.arange(len(each.totals)) if f.scored.rows is None else f.scored.rows for f, each in pairs]
        if any(len(rows) != len(each.totals) for rows, each in zip(self._rows, scores, strict=True)):
            self._rows = _numbered([len(each.totals) for each in scores])  # the batches hold other items than rows
        scored, each_fold = len(np.unique(np.concatenate(self._rows))), np.mean([len(rows) for rows in self._rows])
        self._turnover = min(1.0, float(scored / each_fold - 1) / max(len(folds) - 1, 1))

    def __getitem__(self, name: str) -> Estimate:
        return self._loss if name == "loss" else self._metrics[name]

    @property
    def names(self) -> list[str]:
        return ["loss", *self._metrics]

    @cached_property
    def _loss(self) -> Estimate:
        """The loss is a mean, so each row's share of the standard error is known without resampling."""
        counts = sum(each.counts.sum(axis=0) for each in self.scores)
        counts = np.where(counts > 0, counts, 1)
        means = [each.totals.sum(axis=0) / np.maximum(each.counts.sum(axis=0), 1e-300) for each in self.scores]
        shares = [((s.totals - m * s.counts) / counts).sum(axis=1) for s, m in zip(self.scores, means, strict=True)]
        units, count = self._units([each.units for each in self.scores])
        deviations = np.bincount(np.concatenate(units), np.concatenate(shares)) * math.sqrt(count / max(count - 1, 1))
        value = float((sum(each.totals.sum(axis=0) for each in self.scores) / counts).sum())
        return Estimate(value, np.sum(means, axis=1), np.asarray(deviations, float), count, self._turnover)

    @cached_property
    def _metrics(self) -> dict[str, Estimate]:
        """Compute each metric over the pooled rows of a repeat, and bootstrap those rows for its uncertainty."""
        if not (self.scores[0].objective.metrics and self.scores[0].batches):
            return {}
        repeats = {fold.repeat: [i for i, f in enumerate(self.folds) if f.repeat == fold.repeat] for fold in self.folds}
        pools = [Pool([self.scores[place] for place in places]) for places in repeats.values()]
        is_by_row = all(pool.is_by_row for pool in pools)
        firsts = [np.repeat(np.cumsum([0, *each.sizes[:-1]]), each.sizes) for each in self.scores]
        units, count = self._units([np.arange(len(each)) if is_by_row else each for each in firsts])
        of_pools = [np.concatenate([units[place] for place in places]) for places in repeats.values()]
        random, drawn = np.random.default_rng(0), min(count, MOST_RESAMPLED)
        values, draws = [pool.metrics() for pool in pools], []
        for _ in range(RESAMPLES):
            times = np.bincount(random.integers(count, size=drawn), minlength=count)
            draws.append([_tried(pool, times[each]) for pool, each in zip(pools, of_pools, strict=True)])
        estimates, weights = {}, list(map(len, of_pools))
        for name in values[0]:
            means = np.array(
                [np.average([each.get(name, np.nan) for each in d], weights=weights) for d in [values, *draws]]
            )
            finite = means[1:][np.isfinite(means[1:])]
            factor = math.sqrt(drawn / max(count - 1, 1) / max(len(finite) - 1, 1))
            deviations = (means[1:] - finite.mean()) * factor if len(finite) else means[1:]
            of_fits = np.array([each.means.get(name, np.nan) for each in self.scores])
            estimates[name] = Estimate(float(means[0]), of_fits, deviations, count, self._turnover)
        return estimates

    def _units(self, firsts: list[Rows]) -> tuple[list[Rows], int]:
        """Number the groups, or else what was scored together. `firsts` gives the first row of each row's batch."""
        groups = self.folds[0].groups
        units = [rows[first] for rows, first in zip(self._rows, firsts, strict=True)]
        joined = np.concatenate(units)
        codes = codes_of(joined if groups is None or joined.max() >= len(groups) else groups[joined])
        return np.split(codes, np.cumsum([len(each) for each in units[:-1]], dtype=int)), int(codes.max()) + 1


def t_quantile(level: float, freedom: float) -> float:
    """The multiple of a standard error that holds this share of Student's t."""
    freedom = min(max(freedom, 1), 5000)
    # With t = sqrt(df) tan(angle), the density of the angle is proportional to cos(angle) ** (df - 1).
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 4001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(level, np.append(0, mass / mass[-1]), edges))


def _numbered(sizes: list[int]) -> list[Rows]:
    return np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1], dtype=int))


def _tried(pool: Pool, times: Rows) -> dict[str, float]:
    """The metrics of one bootstrap draw. There are none if it lacks a class, or every row of a fold."""
    try:
        return pool.metrics(times) if times.any() else {}
    except ValueError:
        return {}
