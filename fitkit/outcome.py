"""How a fit ended, as data. Only the display turns it into sentences."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

StopReason: TypeAlias = Literal[
    "completed", "early_stopping", "callback", "time_limit", "interrupted", "diverged", "error"
]


STACKED = "stacked fits"  # the name of the shortcut for the fits of an experiment


class Shortcut(NamedTuple):
    """Whether one shortcut ran in a fit, with a note on how it did or why it did not."""

    name: str
    ran: bool
    note: str


@dataclass(frozen=True)
class Plateau:
    """The stall that made a fit stop early.

    Attributes:
        monitor: The logged name that was watched.
        checks: The validations in which it did not improve.
        min_delta: The improvement that would have counted.
        consecutive: Whether those validations came in a row.
    """

    monitor: str
    checks: int
    min_delta: float = 0.0
    consecutive: bool = True


@dataclass
class Outcome:
    """What the loop and the callbacks have to say about the end of a fit.

    Attributes:
        weights: Which weights the module ends with: `"last"`, `"best"` for those of `history.best_epoch`,
            `"epoch_start"` for those from before an epoch that diverged, `"best_left"` for the best that a stopper
            added on a resume could still restore, or a word such as `"averaged"`.
        kept_epoch: The epoch whose weights a stopper restored.
        monitor: The logged name by which a stopper chooses the best epoch.
        plateau: Why the fit stopped early, if it did.
        unreached: For each setting whose schedule went on past the end, the next epoch and value.
    """

    weights: str = "last"
    kept_epoch: int | None = None
    monitor: str | None = None
    plateau: Plateau | None = None
    unreached: dict[str, tuple[int, float]] = field(default_factory=dict)
