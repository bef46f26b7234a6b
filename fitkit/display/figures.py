"""Making, styling and saving figures, without touching matplotlib's global settings."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fitkit._utils import files
from fitkit._utils.types import AxesLike, PathLike
from fitkit.display.text import printable

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MORE_COLOURS = ("#882255", "#999933", "#999999", "#7B3FE4", "#8C510A")
GREY = "#555555"
LEGEND_ROWS = 14
DPI = 150


class ShownOnce(Figure):
    """A figure that a notebook shows once, whether or not it is the cell's last value."""

    def _ipython_display_(self) -> None:
        from matplotlib import pyplot

        from fitkit.display.notebook import Output

        pyplot.close(self)
        Output().show({"image/png": as_png(self), "text/plain": repr(self)})


def panels(count: int, ax: AxesLike, in_pyplot: bool, extra_width: float = 0.0) -> tuple[Figure, list[Axes]]:
    """Stacked axes. A figure that only goes to a file stays out of pyplot, which would keep it."""
    if ax is not None:
        axes = list(np.asarray(ax).ravel())
        if len(axes) != count:
            raise ValueError(f"This plot has {count} panels, but ax has {len(axes)}. Name the quantities to draw.")
        return axes[0].get_figure(), axes
    options: dict[str, Any] = {"figsize": (7.6 + extra_width, 0.9 + 2.5 * count), "layout": "constrained"}
    if in_pyplot:
        from matplotlib import pyplot

        figure = pyplot.figure(FigureClass=ShownOnce, **options)
    else:
        figure = ShownOnce(**options)
    return figure, list(figure.subplots(count, 1, sharex=True, squeeze=False)[:, 0])


def colours(count: int) -> list[Any]:
    if count <= len(PALETTE + MORE_COLOURS):
        return list((PALETTE + MORE_COLOURS)[:count])
    return list(colormaps["viridis"](np.linspace(0, 0.9, count)))


def dress(axes: Axes, x_label: str, y_label: str) -> None:
    """Label the axes, and put the legend beside them, where it covers no line."""
    axes.set_xlabel(x_label)
    axes.set_ylabel(printable(y_label), parse_math=False)
    axes.grid(alpha=0.25, linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)
    # Given in full, since matplotlib would skip a name that starts with an underscore.
    labelled = [line for line in axes.get_lines() if line.get_gid() == "labelled"]
    if not labelled:
        return
    legend = axes.legend(
        labelled,
        ["label"] * len(labelled),
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        frameon=False,
        fontsize=8,
        labelspacing=0.35,
        ncols=math.ceil(len(labelled) / LEGEND_ROWS),
    )
    for text, line in zip(legend.get_texts(), labelled, strict=True):
        text.set(text=printable(line.get_label()), parse_math=False)


def labelled(label: str | None) -> dict[str, Any]:
    """The keywords that put a line into the legend."""
    return {"label": label, "gid": "labelled"} if label else {}


def shortened(label: str, most: int = 36) -> str:
    return label if len(label) <= most else f"{label[: most // 2 - 1]}…{label[-most // 2 :]}"


def save(figure: Figure, path: PathLike | None) -> Figure:
    if path is not None:
        with files.atomic(path) as file:
            figure.savefig(file, format=Path(path).suffix[1:] or "png", dpi=DPI)
    return figure


def as_png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
