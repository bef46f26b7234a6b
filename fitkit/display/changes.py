"""Each variant's change from the baseline, with its interval."""

import math
import statistics
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from fitkit._utils.types import AxesLike, PathLike
from fitkit.display.figures import GREY, PALETTE, dress, panels, save
from fitkit.display.plots import LOG_SCALE_RATIO
from fitkit.display.text import printable

LABEL_WIDTH = 32
_COLOURS = {"better": PALETTE[2], "worse": PALETTE[1], "underfits": PALETTE[3], "unclear": GREY}


def plot_changes(
    rows: Sequence[Mapping[str, Any]], monitor: str, sign: int, path: PathLike | None, ax: AxesLike
) -> Figure:
    figure, [axes] = panels(1, ax, in_pyplot=path is None)
    # The variants of a grid may differ anywhere in their labels, so those are wrapped and not cut.
    labels = [textwrap.wrap(printable(row["variant"]), LABEL_WIDTH, max_lines=4) or [""] for row in rows]
    if ax is None:
        figure.set_figheight(1.1 + (0.14 + 0.18 * max(map(len, labels), default=1)) * max(len(rows), 3))
    axes.axvline(0, color="black", linewidth=1)
    for place, row in enumerate(rows):
        colour = _COLOURS[row["verdict"]]
        if math.isfinite(row["change_high"]):
            axes.plot([row["change_low"], row["change_high"]], [place, place], color=colour, linewidth=2)
        axes.plot(row["change"], place, "o", color=colour)
        axes.text(1.02, place, row["verdict"], color=colour, va="center", transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(rows)), ["\n".join(lines) for lines in labels], parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    reaches = [max(abs(row["change_low"]), abs(row["change_high"])) for row in rows]
    reaches = [reach for reach in reaches if 0 < reach < math.inf]
    if reaches and max(reaches) > LOG_SCALE_RATIO * (usual := statistics.median_low(reaches)):
        axes.set_xscale("symlog", linthresh=10 ** math.ceil(math.log10(usual)))  # or the others would shrink to dots
        axes.locator_params("x", numticks=5)
    else:
        axes.locator_params("x", nbins=5)
    axes.xaxis.set_major_formatter("{x:g}")  # a shared factor such as 1e6 would run into the label
    dress(axes, "", "")
    better = "lower" if sign > 0 else "higher"
    axes.set_xlabel(f"change in {printable(monitor)} from the baseline ({better} is better)", parse_math=False)
    return save(figure, path)
