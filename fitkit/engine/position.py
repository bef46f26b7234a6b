"""How far a fit has come, and what its hooks have logged in the current epoch."""

from dataclasses import asdict, dataclass, field

from fitkit._utils.types import StateDict
from fitkit.engine.callback import Logs
from fitkit.history import plain


@dataclass
class Position:
    """The counts of a fit, which are the same on every process."""

    epoch: int = 0  # the latest one begun
    completed_epochs: int = 0
    batch: int = 0  # completed in the current epoch
    step: int = 0  # updates in the whole fit
    settings: dict[str, float] = field(default_factory=dict)  # at the start of the current epoch

    def state_dict(self) -> StateDict:
        return asdict(self)

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update(state)


class EpochLogs:
    """Keeps what `on_epoch_begin` and the batch hooks log, until the epoch ends."""

    def __init__(self) -> None:
        self.of_epoch: Logs = {}
        self._of_batches: dict[str, list[float]] = {}

    def add_batch(self, logs: Logs) -> None:
        for name, value in logs.items():
            if isinstance(number := plain(name, value), int | float):
                self._of_batches.setdefault(name, []).append(number)

    def pop(self) -> Logs:
        """Return and clear the epoch's logs. Each number from a batch hook is averaged."""
        logs = {name: sum(values) / len(values) for name, values in self._of_batches.items()} | self.of_epoch
        self.of_epoch, self._of_batches = {}, {}
        return logs

    def state_dict(self) -> StateDict:
        return {"of_epoch": self.of_epoch, "of_batches": self._of_batches}

    def load_state_dict(self, state: StateDict) -> None:
        self.of_epoch, self._of_batches = state["of_epoch"], state["of_batches"]
