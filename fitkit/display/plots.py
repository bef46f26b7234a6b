"""Training curves."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fitkit._utils.names import abridged
from fitkit._utils.types import AxesLike, PathLike
from fitkit.display.figures import GREY, LEGEND_ROWS, PALETTE, colours, dress, labelled, panels, save, shortened
from fitkit.history import History
from fitkit.optim.settings import TABLE

MOST_MARKED_CHANGES = 4  # a setting that changes more often gets a panel instead
MOST_NAMED_LINES = 14
MOST_BANDS = 6  # more of them would hide the lines
MOST_COLOURED = 12
LOG_SCALE_RATIO = 20
_STOPS = {
    "early_stopping": "early stop",
    "callback": "stopped",
    "time_limit": "time limit",
    "interrupted": "interrupted",
    "diverged": "diverged",
}


def plot(
    runs: History | Mapping[str, History] | Sequence[History],
    *names: str,
    path: PathLike | None = None,
    ax: AxesLike = None,
) -> Figure:
    named: object = {"": runs} if isinstance(runs, History) else runs
    if isinstance(runs, list | tuple):
        named = {f"run {number}": history for number, history in enumerate(runs, start=1)}
    if not isinstance(named, Mapping) or not all(isinstance(history, History) for history in named.values()):
        raise TypeError(f"plot takes Histories by name, as in {{'baseline': history}}; got {runs!r:.80}.")
    return draw({str(name): history for name, history in named.items()}, names, path, ax, in_pyplot=path is None)


def draw(
    runs: Mapping[str, History], names: Sequence[str], path: PathLike | None, ax: AxesLike, *, in_pyplot: bool
) -> Figure:
    is_overlay = list(runs) != [""]
    layout = _layout(list(runs.values()), names, is_overlay)
    if ax is not None and np.asarray(ax).size == 1 and not names:
        layout = dict(list(layout.items())[:1])
    is_crowded = is_overlay and len(runs) * max(map(len, layout.values())) >= LEGEND_ROWS
    figure, all_axes = panels(len(layout), ax, in_pyplot, extra_width=2.0 * is_crowded)
    for axes, (quantity, columns) in zip(all_axes, layout.items(), strict=True):
        is_first = axes is all_axes[0]
        if is_overlay:
            _overlay(axes, runs, columns, is_first)
        else:
            _curves(axes, runs[""], quantity, columns)
            _marks(axes, runs[""], is_first)
        values = [value for history in runs.values() for name in columns for _, value in history.points(name)]
        _scale(axes, max(len(history.epoch) for history in runs.values()), values)
        has_x_label = ax is not None or axes is all_axes[-1]
        dress(axes, "epoch" * has_x_label, _axis_label(quantity, columns))
    return save(figure, path)


def plot_spread(
    groups: Mapping[str, Sequence[History]],
    names: Sequence[str],
    path: PathLike | None,
    ax: AxesLike,
    ranking: Sequence[str],
) -> Figure:
    """Draw the mean curve of each group of runs. The first group is the baseline.

    Few groups each get a band of one standard deviation. Of many, only the first in the `ranking` are named.
    """
    histories = [history for group in groups.values() for history in group]
    _layout(histories, names, True)  # refuses a name that was never logged
    baseline, *others = groups
    if len(groups) > MOST_COLOURED:
        best = [label for label in ranking if label in others][:MOST_BANDS]
        others = [label for label in others if label in best]
    named = {
        baseline: "black",
        **dict(zip(others, (c for c in colours(MOST_COLOURED) if c != "#000000"), strict=False)),
    }
    has_bands, legend_width = len(groups) <= MOST_BANDS, 0.065 * min(max(map(len, named)), 60)  # in inches
    figure, all_axes = panels(len(names), ax, in_pyplot=path is None, extra_width=max(0, legend_width - 1.5))
    for axes, name in zip(all_axes, names, strict=True):
        means: list[float] = []
        for label, group in groups.items():
            curves = [dict(history.points(name)) for history in group]
            # Only as far as every run went: a mean over the survivors would mislead.
            epochs = [epoch for epoch in (curves[0] if curves else ()) if all(epoch in c for c in curves)]
            if not epochs:
                continue
            values = np.array([[curve[epoch] for epoch in epochs] for curve in curves])
            mean, spread = values.mean(axis=0), values.std(axis=0, ddof=min(1, len(curves) - 1))
            style: dict[str, Any] = {"color": named.get(label, "#CCCCCC"), "zorder": 2 + (label in named)}
            is_in_legend = label in named and (ax is not None or axes is all_axes[0])
            _line(axes, list(zip(epochs, mean, strict=True)), **style, **labelled(shortened(label, 60) * is_in_legend))
            if has_bands:  # kept above the lowest run, or it could fall below zero on a logarithmic axis
                low = np.maximum(mean - spread, values.min(axis=0))
                axes.fill_between(epochs, low, mean + spread, color=style["color"], alpha=0.15, linewidth=0)
            means += mean.tolist()
        _scale(axes, max(len(history.epoch) for history in histories), means)
        y_label = f"{name} (mean{' ± s.d.' * has_bands} over seeds)"
        dress(axes, "epoch" * (ax is not None or axes is all_axes[-1]), y_label)
    return save(figure, path)


def plot_lr_search(
    lrs: list[float], losses: list[float], suggestion: float, path: PathLike | None, ax: AxesLike
) -> Figure:
    figure, [axes] = panels(1, ax, in_pyplot=path is None)
    axes.semilogx(lrs, losses, color=PALETTE[0], **labelled("training loss"))
    axes.axvline(suggestion, color=PALETTE[1], linestyle="--", **labelled(f"suggested: {suggestion:.2g}"))
    low, start = min(losses), max(losses[: len(losses) // 4 + 1])
    if max(losses) > 2 * start - low > low:  # the blow-up would flatten the part that matters
        axes.set_ylim(low - 0.05 * (start - low), start + 0.5 * (start - low))
    dress(axes, "learning rate", "loss")
    return save(figure, path)


def _quantity(name: str) -> str:
    if name in ("train_eval_loss", "val_loss"):
        return "loss"
    name = name.removeprefix("val_")
    return name.partition("/")[0] if name.partition("/")[0] in ("weight_norm", "grad_norm", *TABLE) else name


def _axis_label(quantity: str, columns: list[str]) -> str:
    side = "validation " * all(name.startswith("val_") for name in columns)
    return side + (quantity.replace("_", " ").strip() or quantity)


def _layout(histories: list[History], names: Sequence[str], is_overlay: bool) -> dict[str, list[str]]:
    """The columns of each panel."""
    columns = list(dict.fromkeys(name for history in histories for name in history if history.points(name)))
    if not columns:
        raise ValueError("There is nothing to plot: no epoch has been recorded.")
    chosen = []
    for name in names:
        found = [column for column in columns if name in (column, _quantity(column))]
        if not found:
            raise ValueError(f"{name!r} was not logged. The names are {abridged(columns)}.")
        chosen += found
    for column in columns if not names else ():
        is_marked = _quantity(column) in TABLE and all(
            len(_changes(h, column)) <= MOST_MARKED_CHANGES for h in histories
        )
        if not (is_marked or (is_overlay and "/" in column and _quantity(column) != column)):
            chosen.append(column)
    layout: dict[str, list[str]] = {}
    for column in dict.fromkeys(chosen or columns):
        layout.setdefault(_quantity(column), []).append(column)
    return layout


def _curves(axes: Axes, history: History, quantity: str, columns: list[str]) -> None:
    layers = [name for name in columns if name.startswith(f"{quantity}/")]
    known = {
        quantity: ("train" if f"val_{quantity}" in history or quantity == "loss" else None, PALETTE[0], "-"),
        f"val_{quantity}": ("validation", PALETTE[1], "-"),
        "train_eval_loss": ("train, eval mode", PALETTE[2], "--"),
    }
    if layers:
        known[quantity] = "all weights", GREY, "--"
    if layers and quantity in TABLE:
        del known[quantity]  # it is only the largest of them
    for name in columns:
        # Beside many layers, the total would squeeze them all into a corner.
        if name in known and len(layers) <= MOST_NAMED_LINES:
            label, colour, style = known[name]
            _line(axes, history.points(name), color=colour, linestyle=style, **labelled(label))
    named = set(np.linspace(0, len(layers) - 1, min(len(layers), MOST_NAMED_LINES - 2)).round())
    for place, (name, colour) in enumerate(zip(layers, colours(len(layers)), strict=True)):
        label = name.partition("/")[2] if place in named or len(layers) <= MOST_NAMED_LINES else None
        _line(axes, history.points(name), color=colour, linewidth=1.1, **labelled(label and shortened(label)))


def _overlay(axes: Axes, runs: Mapping[str, History], columns: list[str], is_first: bool) -> None:
    has_validation = any(name.startswith("val_") for name in columns)
    for (run, history), colour in zip(runs.items(), colours(len(runs)), strict=True):
        for name in columns:
            is_main = name.startswith("val_") or not has_validation
            style = "-" if is_main else ":" if name == "train_eval_loss" else "--"
            label = shortened(run) + (f", {name}" if len(columns) > 1 else "")
            _line(
                axes,
                history.points(name),
                color=colour,
                linestyle=style,
                alpha=1 if is_main else 0.6,
                **labelled(label),
            )
            if is_main and (best := dict(history.points(name)).get(history.best_epoch or 0)) is not None:
                axes.plot(history.best_epoch or 0, best, "o", color=colour, markeredgecolor="white", zorder=5)
            if is_main and history.stop_reason in _STOPS and history.points(name):
                axes.plot(*history.points(name)[-1], "X", color=colour, markeredgecolor="white", markersize=8, zorder=5)
    if is_first and any(history.best_epoch for history in runs.values()):
        axes.plot([], [], "o", color=GREY, **labelled("best epoch"))
    if is_first and any(history.stop_reason in _STOPS for history in runs.values()):
        axes.plot([], [], "X", color=GREY, **labelled("stopped"))


def _marks(axes: Axes, history: History, with_labels: bool) -> None:
    marks: list[tuple[int, str, str, Any]] = []
    if history.best_epoch:
        marks.append((history.best_epoch, f"best: epoch {history.best_epoch}", GREY, ":"))
    if history.stop_reason in _STOPS:
        last = len(history.epoch)
        marks.append((last, f"{_STOPS[history.stop_reason]}: epoch {last}", "black", "-"))
    for name in TABLE:
        if len(changes := _changes(history, name)) <= MOST_MARKED_CHANGES:
            marks += [(at, f"{name} → {value:.3g}: epoch {at}", PALETTE[3], "-.") for at, value in changes]
    for epoch, label, colour, style in marks:
        axes.axvline(epoch, color=colour, linestyle=style, linewidth=1, **labelled(label * with_labels))


def _changes(history: History, name: str) -> list[tuple[int, float]]:
    points = history.points(name)
    changes = [(epoch, value) for (_, before), (epoch, value) in pairwise(points) if value != before]
    return changes or points[:1]  # a column that never moves was changed before its first epoch


def _line(axes: Axes, points: list[tuple[int, float]], **style: Any) -> None:
    if points:
        epochs, values = zip(*points, strict=True)
        width = style.pop("linewidth", 1.6 if len(points) <= 500 else 0.8)
        axes.plot(epochs, values, marker="o" * (len(points) <= 12), markersize=3.5, linewidth=width, **style)


def _scale(axes: Axes, epochs: int, values: list[float]) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    if epochs == 1:
        axes.set_xlim(0.5, 1.5)
    finite = [value for value in values if math.isfinite(value)]
    # A logarithmic axis, where a few huge values would otherwise flatten the rest.
    if finite and min(finite) > 0 and max(finite) > LOG_SCALE_RATIO * float(np.percentile(finite, 75)):
        axes.set_yscale("log")
