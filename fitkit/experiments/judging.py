"""The verdict on each variant of a comparison."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit._utils.checks import one_of
from fitkit._utils.names import abridged
from fitkit.callbacks.monitor import Mode
from fitkit.experiments.cross_validation import CrossValidation
from fitkit.experiments.fits import Recipe, Trial
from fitkit.experiments.folds import Fold
from fitkit.experiments.intervals import LEVEL, Estimate, Estimates, t_quantile
from fitkit.experiments.variants import BASELINE, STOPPED_EARLY
from fitkit.history import History
from fitkit.model import Model
from fitkit.objectives.metrics import direction_of
from fitkit.outcome import Shortcut

ROUNDING = 1e-5  # a smaller relative change in a loss may be nothing but float32's rounding
LEAST_LEARNT = 0.005  # a variant underfits unless it beats a constant prediction's loss by this share


def sign_of(monitor: str, mode: Mode, model: Model) -> int:
    """1 if lower is better, and -1 if higher is."""
    one_of("mode", mode, ("auto", "min", "max"))
    metrics = model.train_setup.objective.metrics
    names = [f"val_{name}" for name in ("loss", *metrics)]
    if not isinstance(monitor, str) or not {monitor, monitor.rpartition("/")[0]} & {*names} or "loss/" in monitor:
        raise ValueError(f"monitor must be one of {abridged(names)}, got {monitor!r}. Give compile any other metric.")
    direction = direction_of(monitor, metrics) if mode == "auto" else mode
    if direction is None:
        raise ValueError(f"It is not known whether a higher {monitor!r} is better. Pass mode='min' or mode='max'.")
    return 1 if direction == "min" else -1


class Judge:
    """Judges the variants one by one, starting with the baseline. Only the best variant's models are kept.

    Each interval is widened for the number of `comparisons`, so that all hold together 95 times in 100.

    Attributes:
        best: The label and the result of the best variant that is "better", or else of the baseline.
        other_losses: The variants whose loss is not on the baseline's scale.
    """

    def __init__(self, monitor: str, sign: int, comparisons: int) -> None:
        self.monitor, self.sign, self.comparisons = monitor, sign, comparisons
        self.level = 1 - (1 - LEVEL) / comparisons
        self.rows: dict[str, dict[str, Any]] = {}
        self.histories: dict[str, list[History]] = {}
        self.diverged: dict[str, int] = {}
        self.stacking: dict[str, list[Shortcut]] = {}
        self.other_losses: list[str] = []
        self.best: tuple[str, CrossValidation] | None = None
        self._best_score = math.inf
        self._references: dict[str, Estimate | None] = {}
        self._train_losses: list[float] = []
        self._loss_identity: object = None

    def add(self, name: str, recipe: Recipe, folds: Sequence[Fold], trials: Sequence[Trial]) -> None:
        self.histories[name] = [trial.history for trial in trials]
        self.stacking[name] = [trial.stacking for trial in trials]
        self.diverged[name] = sum(trial.has_diverged for trial in trials)
        scores = [] if self.diverged[name] else [trial.scores for trial in trials if trial.scores]
        estimates = Estimates(folds, scores) if scores else None
        estimate = estimates[self.monitor.removeprefix("val_")] if estimates else None
        train_losses = [math.nan if trial.has_diverged else trial.train_loss for trial in trials]
        if name == BASELINE:
            self._train_losses, self._loss_identity = train_losses, scores and scores[0].loss_identity
        has_other_loss = bool(scores and self._loss_identity and scores[0].loss_identity != self._loss_identity)
        if has_other_loss and self.monitor == "val_loss":
            self.other_losses.append(name)
            estimate = None
        if name in (BASELINE, STOPPED_EARLY):
            self._references[name] = estimate
        change, margin, verdict = self._against(BASELINE, estimate)
        if self.diverged[name] and not self.diverged[BASELINE]:
            verdict = "worse"
        elif _underfits(trials, self.monitor):
            verdict = "underfits"
        best_values, best_epochs = zip(*(_lowest_point(trial.history) for trial in trials), strict=True)
        self.rows[name] = row = {
            "variant": name,
            "train_loss": float(np.mean(train_losses)),
            "val_loss": estimates["loss"].value if estimates else math.nan,
            **({} if self.monitor == "val_loss" else {self.monitor: estimate.value if estimate else math.nan}),
            "best_val_loss": float(np.mean(best_values)),
            "best_epoch": float(np.mean(best_epochs)),
            "change": change,
            "change_low": change - margin,
            "change_high": change + margin,
            "verdict": verdict,
            "regularizes": not has_other_loss and _has_risen(self._train_losses, train_losses),
        }
        if STOPPED_EARLY in self._references:
            row["beats_early_stopping"] = (
                verdict != "underfits" and self._against(STOPPED_EARLY, estimate)[2] == "better"
            )
            self.rows[BASELINE].setdefault("beats_early_stopping", verdict == "worse")
        is_candidate = name == BASELINE or verdict == "better" or (self.diverged[BASELINE] and verdict == "unclear")
        if estimate and is_candidate and self.sign * estimate.value < self._best_score:
            self.best, self._best_score = (name, CrossValidation(recipe, folds, trials)), self.sign * estimate.value

    def _against(self, name: str, estimate: Estimate | None) -> tuple[float, float, str]:
        if not (estimate and (reference := self._references[name])):
            return math.nan, math.nan, "unclear"
        difference = estimate - reference
        change, margin = difference.value, difference.margin(self.level)
        is_clear = abs(change) > max(margin, ROUNDING * max(abs(estimate.value), abs(reference.value)) + 1e-8)
        return change, margin, "unclear" if not is_clear else "better" if self.sign * change < 0 else "worse"


def _underfits(trials: Sequence[Trial], monitor: str) -> bool:
    """A metric of one output is judged by that output's loss, since another's may dominate the total."""
    name = f"loss/{monitor.partition('/')[2]}"
    pairs = [each.against_constant.get(name) or each.against_constant.get("loss", (0.0, None)) for each in trials]
    constants = [constant for _, constant in pairs if constant is not None]
    if len(constants) < len(trials):
        return False
    return sum(loss for loss, _ in pairs) > sum(constants) - LEAST_LEARNT * abs(sum(constants))


def _has_risen(before: Sequence[float], after: Sequence[float]) -> bool:
    rises = np.subtract(after, before)
    if len(rises) < 2 or not np.isfinite(rises).all():
        return False
    margin = t_quantile(LEVEL, len(rises) - 1) * rises.std(ddof=1) / math.sqrt(len(rises))
    return bool(rises.mean() > max(margin, ROUNDING * np.abs([*before, *after]).max() + 1e-8))


def _lowest_point(history: History) -> tuple[float, float]:
    measured = [(value, epoch) for epoch, value in history.points("val_loss") if math.isfinite(value)]
    return min(measured, default=(math.nan, math.nan))
