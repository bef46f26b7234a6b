"""One table of text, for a terminal or a notebook."""

import html
import io
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from fitkit.display.text import count_of, encodable, format_value, printable
from fitkit.history import History

HISTORY_EDGE_ROWS = 5
WIDTH_OF_A_PIPE, NARROWEST_TEXT, GAP = 160, 12, 2


@dataclass
class Table:
    """Rows of text under a header. The first `text_columns` are aligned left, and the rest right.

    In a terminal that is too narrow, the `spare` columns are left out one by one. Then the text is wrapped.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    text_columns: int = 1
    bold_rows: Collection[int] = ()
    spare: Sequence[str] = ()

    def as_rich(self) -> Any:
        from rich import box, console, table, text

        grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for place, name in enumerate(self.header):
            is_text = place < self.text_columns
            grid.add_column(
                text.Text(_shown(name)), justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text
            )
        for place, row in enumerate(self.rows):
            grid.add_row(*(text.Text(_shown(cell)) for cell in row), style="bold" * (place in self.bold_rows))
        return console.Group(grid, *(text.Text(_shown(line)) for line in self.caption.splitlines()))

    def as_text(self) -> str:
        from rich.cells import cell_len
        from rich.console import Console

        widths = [
            max(cell_len(_shown(cell)) for cell in column) + GAP for column in zip(self.header, *self.rows, strict=True)
        ]
        room = shutil.get_terminal_size((WIDTH_OF_A_PIPE, 0)).columns
        if self.spare and sum(widths) - GAP > room:
            kept = [name != self.spare[0] for name in self.header]
            header, *rows = (list(compress(row, kept)) for row in (self.header, *self.rows))
            return replace(self, header=header, rows=rows, spare=self.spare[1:]).as_text()
        least = sum(widths[self.text_columns :]) + NARROWEST_TEXT * self.text_columns  # a number is never cut
        buffer = io.StringIO()
        Console(file=buffer, width=max(room, least), force_jupyter=False, color_system=None).print(self.as_rich())
        return encodable("\n".join(line.rstrip() for line in buffer.getvalue().splitlines()))

    def as_html(self) -> str:
        def cells(tag: str, row: Sequence[str]) -> str:
            sides = ["left" if place < self.text_columns else "right" for place in range(len(row))]
            pairs = zip(sides, row, strict=True)
            return "".join(f'<{tag} style="text-align:{side};white-space:pre">{escape(c)}</{tag}>' for side, c in pairs)

        styles = [' style="font-weight:bold"' * (place in self.bold_rows) for place in range(len(self.rows))]
        body = "".join(f"<tr{style}>{cells('td', row)}</tr>" for style, row in zip(styles, self.rows, strict=True))
        table = f"<table><thead><tr>{cells('th', self.header)}</tr></thead><tbody>{body}</tbody></table>"
        return table + "".join(f"<p>{escape(line)}</p>" for line in self.caption.splitlines())


class Tabular(ABC):
    """Something that prints, and shows in a notebook, as its table."""

    @abstractmethod
    def _table(self) -> Table: ...

    def __str__(self) -> str:
        return self._table().as_text()

    __repr__ = __str__

    def __rich__(self) -> Any:
        return self._table().as_rich()

    def _repr_html_(self) -> str:
        return self._table().as_html()


def _shown(text: str) -> str:
    return encodable(printable(text))


def escape(text: str) -> str:
    # Jupyter would typeset what lies between two dollar signs.
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def history_table(history: History, names: Sequence[str], epochs: Collection[int], caption: str = "") -> Table:
    """The rows of some epochs, with the best one marked and an ellipsis for each gap."""
    best, rows, bold, last = history.best_epoch, [], [], 0
    for epoch in sorted(epochs):
        if epoch > last + 1:
            rows.append(["…"] * (len(names) + 1))
        if epoch == best:
            bold.append(len(rows))
        rows.append([f"{'* ' * (epoch == best)}{epoch}", *(format_value(history[n][epoch - 1]) for n in names)])
        last = epoch
    return Table(["epoch", *names], rows, caption, text_columns=0, bold_rows=bold)


def history_html(history: History) -> str:
    epochs, edge = history.epoch, HISTORY_EDGE_ROWS
    best = [history.best_epoch] if history.best_epoch else []
    caption = f"{count_of(len(epochs), 'epoch')}, {(history.stop_reason or 'running').replace('_', ' ')}."
    shown = {*epochs[:edge], *best, *epochs[-edge:]}
    return history_table(history, list(history), shown, caption + " * marks the best." * len(best)).as_html()
