"""The outcome of a comparison, as a table and as plots."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from fitkit._utils.checks import require
from fitkit._utils.names import abridged
from fitkit._utils.types import AxesLike, PathLike
from fitkit.display.explanation import SweepExplanation
from fitkit.display.tables import Table, Tabular
from fitkit.display.text import count_of, format_value
from fitkit.experiments.cross_validation import CrossValidation
from fitkit.experiments.judging import Judge
from fitkit.experiments.variants import BASELINE, STOPPED_EARLY

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Report(Tabular):
    """What `compare` found. Print it, show it in a notebook, or call `plot`, `plot_changes` or `to_pandas`.

    Attributes:
        histories: For each variant, the History of each seed.
        rows: The rows of `to_pandas`, as dicts.
        diverged: For each variant, how many of its fits diverged.
        best_variant: The label of `best`.
    """

    def __init__(self, judge: Judge, stopper_saw_scored_rows: bool) -> None:
        order = sorted(judge.rows, key=lambda name: name == STOPPED_EARLY)
        self.histories = {name: judge.histories[name] for name in order}
        self.diverged = {name: judge.diverged[name] for name in order}
        self.rows = [judge.rows[name] for name in order]
        self.best_variant = judge.best[0] if judge.best else None
        self._best = judge.best[1] if judge.best else None
        self._monitor, self._sign, self._other_losses = judge.monitor, judge.sign, judge.other_losses
        self._stopper_saw_scored_rows = stopper_saw_scored_rows
        self._stacking = {name: judge.stacking[name] for name in order}

    @property
    def best(self) -> CrossValidation:
        """The models of the best variant among those that are "better", or else the baseline's. They predict as one."""
        if self._best is None:
            raise ValueError("No variant has models to predict with, since the baseline diverged. Try a smaller lr.")
        return self._best

    def explain(self) -> SweepExplanation:
        """Which fits trained together, and why the others did not."""
        return SweepExplanation.of(self._stacking)

    def to_pandas(self) -> "DataFrame":
        """One row per variant, the baseline first."""
        return require("pandas", "to_pandas").DataFrame(self.rows)

    def plot(self, *names: str, path: PathLike | None = None, ax: AxesLike = None) -> "Figure":
        """Draw each variant's mean `val_loss` and `loss`, or `names`, with their spread over seeds.

        Of more than eleven variants, the best six are named and the rest are grey.
        """
        from fitkit.display.plots import plot_spread

        sound = {name: [h for h in each if h.stop_reason != "diverged"] for name, each in self.histories.items()}
        sound.pop(STOPPED_EARLY, None)  # it would only retrace the baseline
        usual = (self._monitor,) if ax is not None and np.asarray(ax).size == 1 else (self._monitor, "loss")
        scored = [row for row in self.rows if math.isfinite(row[self._monitor])]
        ranking = [row["variant"] for row in sorted(scored, key=lambda row: self._sign * row[self._monitor])]
        return plot_spread(sound, names or usual, path, ax, ranking)

    def plot_changes(self, path: PathLike | None = None, ax: AxesLike = None) -> "Figure":
        """Draw each variant's change from the baseline, with its interval and its verdict."""
        from fitkit.display.changes import plot_changes

        return plot_changes(self.rows[1:], self._monitor, self._sign, path, ax)

    def _table(self) -> Table:
        scores = list(dict.fromkeys(["train_loss", "val_loss", self._monitor]))
        cells = [
            [row["variant"], *(format_value(None if math.isnan(row[name]) else row[name]) for name in scores)]
            + (_judged(row) if row["variant"] != BASELINE else ["", "underfits" * (row["verdict"] == "underfits"), ""])
            for row in self.rows
        ]
        header = ["variant", *scores, "change", "verdict", "regularizes"]
        return Table(header, cells, "\n".join(self._notes()), spare=[*scores[:-1], "regularizes"])

    def _notes(self) -> list[str]:
        seeds, tried = len(self.histories[BASELINE]), len(self.rows) - 1
        notes = [f"{name}: {count} of {seeds} fits diverged." for name, count in self.diverged.items() if count]
        if self._other_losses:
            notes.append(f"{abridged(self._other_losses)}: the loss is on another scale. Pass a metric as monitor.")
        if any(row["verdict"] == "underfits" for row in self.rows):
            notes.append("A variant underfits if it does no better on its training rows than a constant.")
        better = [row for row in self.rows if row["verdict"] == "better" and row["variant"] != STOPPED_EARLY]
        if STOPPED_EARLY in self.histories and better:
            winners = [row["variant"] for row in better if row["beats_early_stopping"]]
            notes.append(f"Clearly better than early stopping alone: {abridged(winners) or 'none'}.")
        if self._stopper_saw_scored_rows:
            notes.append("train cannot be split, so early stopping saw the scored rows, and all scores are too good.")
        notes.append(
            f"{count_of(tried, 'variant')} tried, over {count_of(seeds, 'seed')}. The change is in {self._monitor}."
        )
        subject = "The 95% interval covers" if tried == 1 else "The intervals hold together at 95%, and cover"
        return [*notes, f"{subject} rows and seeds."]


def _judged(row: dict[str, Any]) -> list[str]:
    change = "" if math.isnan(row["change"]) else "+" * (row["change"] > 0) + format_value(row["change"])
    if change and math.isfinite(row["change_high"]):
        change += f" ± {format_value(row['change_high'] - row['change'])}"
    return [change, row["verdict"], "yes" if row["regularizes"] else "no"]
