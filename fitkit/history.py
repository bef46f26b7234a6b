"""The record of a fit."""

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from fitkit._utils import files
from fitkit._utils.checks import require
from fitkit._utils.names import abridged
from fitkit._utils.types import AxesLike, PathLike, StateDict
from fitkit.diagnosis import DataFacts, Diagnosis, diagnose, with_facts
from fitkit.outcome import StopReason

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class History(Mapping[str, list[Any]]):
    """A mapping from name to one value per epoch, with `None` where it was not measured.

    Attributes:
        history: The same columns as a plain dict.
        stop_reason: `"completed"`, `"early_stopping"`, `"callback"`, `"time_limit"`, `"interrupted"`,
            `"diverged"` or `"error"`; `None` while the fit runs.
        data_facts: What `diagnose` knows about the data, such as the loss of a constant prediction.

    Example:
        ```python
        history = model.fit((X, y), 0.2, epochs=5)
        history["val_loss"][history.best_epoch - 1]
        ```
    """

    def __init__(self, columns: Mapping[str, Sequence[object]] | None = None) -> None:
        self.history = {name: [plain(name, v) for v in values] for name, values in (columns or {}).items()}
        lengths = {len(values) for values in self.history.values()}
        if len(lengths) > 1:
            raise ValueError(f"Each column needs one value per epoch, got lengths {sorted(lengths)}.")
        self.stop_reason: StopReason | None = None
        self.data_facts: DataFacts = {}
        self._epochs = max(lengths, default=0)
        self._best_epoch: int | None = None
        self._first_settings: dict[str, float] = {}

    def __getitem__(self, name: str) -> list[Any]:
        if name not in self.history:
            raise KeyError(f"{name!r} was not logged. The names are {abridged(self.history)}.")
        return self.history[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.history)

    def __len__(self) -> int:
        return len(self.history)

    def __repr__(self) -> str:
        facts = f"{self._epochs} epochs, stop_reason={self.stop_reason!r}, best_epoch={self.best_epoch}"
        return f"History({facts}, names=[{abridged(self.history, 10)}])"

    @property
    def epoch(self) -> list[int]:
        """The epoch numbers, from 1."""
        return list(range(1, self._epochs + 1))

    @property
    def best_epoch(self) -> int | None:
        """The early stopper's best epoch, else the one with the lowest `val_loss`, else `None`."""
        if self._best_epoch:
            return self._best_epoch
        measured = [(value, epoch) for epoch, value in self.points("val_loss") if not math.isnan(value)]
        return min(measured, default=(0, None))[1]

    @best_epoch.setter
    def best_epoch(self, epoch: int | None) -> None:
        self._best_epoch = epoch

    @property
    def has_chosen_best(self) -> bool:
        """Whether `best_epoch` is an early stopper's."""
        return self._best_epoch is not None

    def points(self, name: str) -> list[tuple[int, float]]:
        """`(epoch, value)` wherever `name` has a number."""
        values = enumerate(self.history.get(name, ()), start=1)
        return [(epoch, float(value)) for epoch, value in values if isinstance(value, int | float)]

    def row(self, epoch: int) -> dict[str, Any]:
        """All that was logged in one epoch."""
        return {name: values[epoch - 1] for name, values in self.history.items()}

    def start(self, settings: Mapping[str, float]) -> None:
        """Note the settings at the start of the fit. Each becomes a column once it changes, or differs by group."""
        self._first_settings = dict(settings)

    def append(self, logs: Mapping[str, object], settings: Mapping[str, float] | None = None) -> None:
        """Record one more epoch."""
        row = {name: plain(name, value) for name, value in logs.items()}
        for name, value in (settings or {}).items():
            if name in self.history or "/" in name or value != self._first_settings.get(name, value):
                row.setdefault(name, value)
        for name in row:
            if name not in self.history:
                self.history[name] = self._column(name)
        for name, values in self.history.items():
            values.append(row.get(name))
        self._epochs += 1

    def __add__(self, later: "History") -> "History":
        """Two fits as one run, with the later one's epochs numbered on."""
        if not isinstance(later, History):
            return NotImplemented
        before, after = self._first_settings, later._first_settings
        changed = [name for name in before if after.get(name, before[name]) != before[name]]
        names = dict.fromkeys([*self, *later, *changed])
        joined = History({name: self._column(name) + later._column(name) for name in names})
        joined.stop_reason, joined._first_settings = later.stop_reason, after | before
        joined.data_facts = later.data_facts
        if later._best_epoch:
            joined._best_epoch = self._epochs + later._best_epoch
        elif "val_loss" not in later:
            joined._best_epoch = self._best_epoch
        return joined

    def diagnose(self) -> Diagnosis:
        """Say whether the run overfitted, was still improving, levelled off or diverged, and what to try."""
        train = self.points("train_eval_loss") or self.points("loss")
        is_comparable = "train_eval_loss" in self or not any(
            any(self._column(name)) for name in ("dropout", "label_smoothing")
        )
        val = self.points("val_loss")
        kept = dict(val).get(self._best_epoch or 0, val[-1][1] if val else None)
        return with_facts(diagnose(train, val, self._epochs, self.stop_reason, is_comparable), self.data_facts, kept)

    def plot(self, *names: str, path: PathLike | None = None, ax: AxesLike = None) -> "Figure":
        """Draw a panel per quantity, or only `names`, and return the matplotlib figure.

        With `path` the figure is saved. With `ax`, one Axes per panel, it is drawn there.
        """
        from fitkit.display.plots import plot

        return plot(self, *names, path=path, ax=ax)

    def _repr_html_(self) -> str:
        from fitkit.display.tables import history_html

        return history_html(self)

    def to_pandas(self) -> "DataFrame":
        """A DataFrame indexed by epoch."""
        pandas = require("pandas", "to_pandas")
        columns = {name: [math.nan if v is None else v for v in values] for name, values in self.items()}
        return pandas.DataFrame(columns, index=pandas.Index(self.epoch, name="epoch"))

    def to_csv(self, path: PathLike) -> None:
        """Write one row per epoch, with an empty cell where nothing was measured."""
        with files.atomic(path) as file:
            file.write(csv_bytes([["epoch", *self], *zip(self.epoch, *self.values(), strict=True)]))

    def save(self, path: PathLike) -> None:
        """Write strict JSON that `History.load` reads back."""
        files.check_no_checkpoint(path)
        state = self.state_dict()
        state["columns"] = {name: [_for_json(value) for value in values] for name, values in self.items()}
        with files.atomic(path) as file:
            file.write(json.dumps(files.stamp("history") | state, allow_nan=False).encode())

    @classmethod
    def load(cls, path: PathLike) -> "History":
        """Read a file that `save` wrote."""
        history = cls()
        try:
            state = json.loads(files.resolved(path).read_bytes(), object_hook=_from_json)
        except ValueError as error:
            raise ValueError(f"{path} is damaged, or is not a fitkit history file: {error}") from error
        state = files.unpack(path, state, "history")
        try:
            history.load_state_dict(state)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error
        return history

    def state_dict(self) -> StateDict:
        return {
            "columns": self.history,
            "stop_reason": self.stop_reason,
            "best_epoch": self._best_epoch,
            "first_settings": self._first_settings,
            "data_facts": self.data_facts,
        }

    def load_state_dict(self, state: StateDict) -> None:
        History.__init__(self, state["columns"])
        self.stop_reason, self._best_epoch = state["stop_reason"], state["best_epoch"]
        self._first_settings, self.data_facts = dict(state["first_settings"]), state.get("data_facts", {})

    def _column(self, name: str) -> list[Any]:
        return self.history.get(name) or [self._first_settings.get(name)] * self._epochs


def plain(name: str, value: Any) -> float | str | None:
    """A logged value as Python's own number or text, holding on to no tensor."""
    if not isinstance(name, str):
        raise TypeError(f"Logged names must be text, got {name!r}.")
    if value is None or type(value) in (float, int, bool, str):
        return value  # type: ignore[no-any-return]
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        return plain(name, value.item())
    if isinstance(value, Real):
        return float(value)
    raise TypeError(f"logs[{name!r}] must be one number or a text, got {value!r:.80}.")


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    def as_text(cell: object) -> object:
        # A spreadsheet would run such a cell as a formula.
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(as_text, row) for row in rows)
    return text.getvalue().encode()


def _for_json(value: object) -> object:
    return {"float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _from_json(entry: dict[str, Any]) -> object:
    return float(entry["float"]) if isinstance(entry.get("float"), str) else entry
