"""The training batches of each epoch, and the position in the data that a resumed fit returns to."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch

from fitkit._utils.rng import RNGState, derive_seed
from fitkit._utils.types import StateDict
from fitkit.data.batch import Batch
from fitkit.data.source import Source

_FINISHED: Iterator[tuple[Batch, bool]] = iter(())


class EpochIterator:
    """Yields each epoch's batches: one pass over the source, or the next `steps_per_epoch` batches of repeated passes.

    Attributes:
        length: The number of batches in an epoch, if it is known.
        earlier_epochs: The number of epochs in earlier fits, which is added to the number given to `set_epoch`.
    """

    def __init__(
        self,
        source: Source,
        steps_per_epoch: int | None,
        device: torch.device,
        seed: int | None,
        before_user_code: Callable[[], None],
    ) -> None:
        self.before_user_code = before_user_code
        self.source, self.steps_per_epoch, self.device, self.seed = source, steps_per_epoch, device, seed
        self.length = steps_per_epoch or source.steps
        self.earlier_epochs = self._announced = self._passes = self._taken_in_pass = self._taken_in_epoch = 0
        self._pass: Iterator[tuple[Batch, bool]] | None = None
        self._rng_at_pass_start: StateDict | None = None
        self._has_failed = False

    def __iter__(self) -> Iterator[tuple[Batch, bool]]:
        """Yield the remaining batches of the current epoch, in the form that `Source.read` gives."""
        while self._taken_in_epoch != self.steps_per_epoch:
            if self._pass is _FINISHED:
                return
            batches = self.open_pass()
            try:
                for batch in islice(batches, self.steps_per_epoch and self.steps_per_epoch - self._taken_in_epoch):
                    self._taken_in_pass += 1
                    self._taken_in_epoch += 1
                    yield batch
            except Exception:
                self._has_failed = True
                raise
            if self._taken_in_epoch == self.steps_per_epoch:
                return
            if not self._taken_in_pass:
                raise ValueError(
                    f"The training data is empty on pass {self._passes}. Each epoch reads it again, so it "
                    "must give its batches every time, as a list, a Dataset or a DataLoader does."
                )
            self._tell_source("on_epoch_end")
            if self.steps_per_epoch is None:
                self._pass = _FINISHED  # accumulation reads ahead, so a checkpoint may still fall in this epoch
                return
            self._pass = None

    def begin_epoch(self) -> None:
        """Call the source's `set_epoch` before the callbacks run, so that a callback can override its effect."""
        if self._pass is None:
            self._announce(self._passes + 1)

    def open_pass(self) -> Iterator[tuple[Batch, bool]]:
        """Return the current pass over the source, or begin a new one."""
        return self._pass or self._begin_pass()

    def skip_pass(self) -> None:
        """Count the rest of this epoch's pass as read, since its batches were read elsewhere."""
        self._passes, self._pass = self._passes + (self._pass is None), _FINISHED

    def rewind(self, window: int) -> bool:
        """If the source has failed, go back to the first batch of the current update. Returns whether it did."""
        if not self._has_failed or (unused := self._taken_in_epoch % window) > self._taken_in_pass:
            return False
        self._taken_in_pass, self._taken_in_epoch = self._taken_in_pass - unused, self._taken_in_epoch - unused
        if not self._taken_in_pass and self._rng_at_pass_start:  # a resume starts this pass again, in the same order
            self._rng().load_state_dict(self._rng_at_pass_start)
            self._pass, self._passes = None, self._passes - 1
        return True

    def end_epoch(self) -> None:
        self._taken_in_epoch = 0
        if self.steps_per_epoch is None:
            self._pass = None

    def state_dict(self) -> StateDict:
        counts = self._passes, self._taken_in_pass, self._taken_in_epoch
        start = self._rng_at_pass_start if self._pass else None
        place = {"counts": counts, "pass_start": start, "is_finished": self._pass is _FINISHED}
        return place | {"earlier_epochs": self.earlier_epochs}

    def load_state_dict(self, state: StateDict) -> None:
        """Return to the saved batch, by restarting its pass with the same random state and skipping ahead."""
        self._rng_at_pass_start, self.earlier_epochs = state["pass_start"], state["earlier_epochs"]
        if state["is_finished"]:
            self._pass = _FINISHED
        elif state["pass_start"]:
            self._announce(state["counts"][0])
            self._rng().load_state_dict(state["pass_start"])
            self._pass = self.source.read()
            for _ in islice(self._pass, state["counts"][1]):
                pass
        self._passes, self._taken_in_pass, self._taken_in_epoch = state["counts"]

    def _begin_pass(self) -> Iterator[tuple[Batch, bool]]:
        self._passes, self._taken_in_pass = self._passes + 1, 0
        self.length = self.steps_per_epoch or self.source.steps  # a callback may have changed a loader's rows
        if self.seed is not None:  # so that the order does not depend on how much dropout has drawn
            torch.default_generator.manual_seed(derive_seed(self.seed, self._passes))
        self._announce(self._passes)
        self._rng_at_pass_start = self._rng().state_dict()
        self._pass = self.source.read()
        return self._pass

    def _announce(self, number: int) -> None:
        if self._announced != number:
            self._announced = number
            self._tell_source("set_epoch", self.earlier_epochs + number)
            self._tell_source("on_epoch_begin")

    def _tell_source(self, hook: str, *arguments: int) -> None:
        for method in self.source.pass_hooks(hook):
            self.before_user_code()
            method(*arguments)

    def _rng(self) -> RNGState:
        return RNGState(self.device, self.source.generator, self.source.draws_only_from_torch)
