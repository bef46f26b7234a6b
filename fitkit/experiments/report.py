"""The statistics of a comparison, and its table."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fitkit._utils.checks import require
from fitkit._utils.types import AxesLike, PathLike
from fitkit.display.tables import Table
from fitkit.display.text import count_of, format_value
from fitkit.history import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

BASELINE = "baseline"
ROUNDING = 1e-5  # of a loss: float32 sums differ by less


class Trial(NamedTuple):
    """One fit, and the losses in eval mode of the weights that it ended with."""

    history: History
    train_loss: float
    val_loss: float

    @property
    def has_diverged(self) -> bool:
        return not math.isfinite(self.train_loss + self.val_loss)


class Report:
    """What `compare` found. Print it, show it in a notebook, or call `plot` or `to_pandas`.

    Attributes:
        histories: For each variant, the History of each seed.
        rows: The rows of `to_pandas`, as dicts.
        diverged: For each variant, how many of its fits diverged.
    """

    def __init__(self, trials: Mapping[str, Sequence[Trial]]) -> None:
        self.histories = {name: [trial.history for trial in each] for name, each in trials.items()}
        self.diverged = {name: sum(trial.has_diverged for trial in each) for name, each in trials.items()}
        self.rows = [_row(name, each, trials[BASELINE]) for name, each in trials.items()]

    def to_pandas(self) -> "DataFrame":
        """One row per variant, the baseline first, as means over seeds."""
        return require("pandas", "to_pandas").DataFrame(self.rows)

    def plot(self, *names: str, path: PathLike | None = None, ax: AxesLike = None) -> "Figure":
        """Draw each variant's mean `val_loss` and `loss`, or `names`, with their spread over seeds."""
        from fitkit.display.plots import plot_spread

        sound = {name: [h for h in each if h.stop_reason != "diverged"] for name, each in self.histories.items()}
        usual = ("val_loss",) if ax is not None and np.asarray(ax).size == 1 else ("val_loss", "loss")
        return plot_spread(sound, names or usual, path, ax)

    def __str__(self) -> str:
        return self._table().as_text()

    __repr__ = __str__

    def __rich__(self) -> Any:
        return self._table().as_rich()

    def _repr_html_(self) -> str:
        return self._table().as_html()

    def _table(self) -> Table:
        def signed(value: float) -> str:
            return "+" * (value > 0) + format_value(value)

        seeds, cells = len(self.histories[BASELINE]), []
        for row in self.rows:
            losses = [format_value(None if math.isnan(row[n]) else row[n]) for n in ("train_loss", "val_loss")]
            best = (
                "-"
                if math.isnan(row["best_epoch"])
                else f"{format_value(row['best_val_loss'])} at {row['best_epoch']:.0f}"
            )
            change = "" if row["variant"] == BASELINE or math.isnan(row["change"]) else signed(row["change"])
            if change and math.isfinite(row["change_high"]):
                change += f" ± {format_value(row['change_high'] - row['change'])}"
            judged = [row["verdict"], "yes" if row["regularizes"] else "no"] if row["variant"] != BASELINE else ["", ""]
            cells.append([row["variant"], *losses, best, change, *judged])
        notes = [f"{name}: {count} of {seeds} fits diverged." for name, count in self.diverged.items() if count]
        notes.append(f"Means over {count_of(seeds, 'seed')}. The change in val_loss has a paired 95% interval.")
        notes.append("It covers seeds, not the choice of validation rows.")
        header = ["variant", "train_loss", "val_loss", "best at epoch", "change", "verdict", "regularizes"]
        return Table(header, cells, "\n".join(notes))


def _row(name: str, trials: Sequence[Trial], baseline: Sequence[Trial]) -> dict[str, Any]:
    def paired(loss: str) -> tuple[float, float, float]:
        pairs = [(getattr(mine, loss), getattr(base, loss)) for mine, base in zip(trials, baseline, strict=True)]
        mean, margin = mean_and_margin([mine - base for mine, base in pairs])
        return mean, margin, ROUNDING * max(abs(value) for pair in pairs for value in pair) + 1e-8

    change, margin, rounding = paired("val_loss")
    rise, rise_margin, rise_rounding = paired("train_loss")
    verdict = "unclear" if not abs(change) > max(margin, rounding) else "better" if change < 0 else "worse"
    if any(trial.has_diverged for trial in trials) and not any(base.has_diverged for base in baseline):
        verdict = "worse"
    bests = [_best(trial) for trial in trials]
    return {
        "variant": name,
        "train_loss": float(np.mean([trial.train_loss for trial in trials])),
        "val_loss": float(np.mean([trial.val_loss for trial in trials])),
        "best_val_loss": float(np.mean([value for value, _ in bests])),
        "best_epoch": float(np.mean([epoch for _, epoch in bests])),
        "change": change,
        "change_low": change - margin,
        "change_high": change + margin,
        "verdict": verdict,
        "regularizes": bool(rise > max(rise_margin, rise_rounding)),
    }


def _best(trial: Trial) -> tuple[float, float]:
    measured = [(value, epoch) for epoch, value in trial.history.points("val_loss") if math.isfinite(value)]
    return min(measured, default=(math.nan, math.nan))


def mean_and_margin(differences: Sequence[float]) -> tuple[float, float]:
    """The mean, and half the width of its 95% interval by Student's t."""
    count = len(differences)
    if not all(map(math.isfinite, differences)):
        return math.nan, math.nan
    if count == 1:
        return differences[0], math.inf
    # With t = sqrt(df) tan(angle), the density of the angle is proportional to cos(angle) ** (df - 1).
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (count - 2))
    quantile = math.sqrt(count - 1) * math.tan(np.interp(0.95, mass / mass[-1], edges[1:]))
    return float(np.mean(differences)), quantile * float(np.std(differences, ddof=1)) / math.sqrt(count)
