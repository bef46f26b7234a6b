"""The training batches of each epoch, and the place that a resumed run returns to."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch

from fitkit._utils.rng import RNGState, derive_seed
from fitkit.data.batch import Batch, Blank
from fitkit.data.dist import DistContext
from fitkit.data.sources import Source
from fitkit.objectives.losses import Count, Loss

# A batch, its share of the gradient, and whether it opens and closes an update.
MicroBatch = tuple[Batch, Count | None, bool, bool]
_FINISHED: Iterator[Batch] = iter(())


class EpochIterator:
    """An epoch is one pass over the source, or `steps_per_epoch` batches of passes that run on."""

    def __init__(self, source: Source, steps_per_epoch: int | None, rng: RNGState, seed: int | None):
        self.source, self.steps_per_epoch, self.rng, self.seed = source, steps_per_epoch, rng, seed
        self.is_resumable = False
        self._passes = self._taken_in_pass = self._taken_in_epoch = 0
        self._pass: Iterator[Batch] | None = None
        self._generators_at_pass_start: dict[str, Any] | None = None

    def epoch(self) -> Iterator[Batch]:
        while self._taken_in_epoch != self.steps_per_epoch:
            batches = self._pass or self._begin_pass()
            left = self.steps_per_epoch and self.steps_per_epoch - self._taken_in_epoch
            for batch in islice(batches, left):
                self._taken_in_pass += 1
                self._taken_in_epoch += 1
                yield batch
            if self._taken_in_epoch == self.steps_per_epoch:
                return
            if not self._taken_in_pass:
                raise ValueError(
                    f"The training data is empty on pass {self._passes}. Each epoch reads it again, so it "
                    "must give its batches every time, as a list, a Dataset or a DataLoader does."
                )
            if self.steps_per_epoch is None:
                self._pass = _FINISHED  # accumulation reads ahead, so a checkpoint may still fall in this epoch
                return
            self._pass = None

    def end_epoch(self) -> None:
        self._taken_in_epoch = 0
        if self.steps_per_epoch is None:
            self._pass = None

    def state_dict(self) -> dict[str, Any]:
        counts = self._passes, self._taken_in_pass, self._taken_in_epoch
        start = self._generators_at_pass_start if self._pass else None
        return {"counts": counts, "pass_start": start, "is_finished": self._pass is _FINISHED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Reads the open pass again up to the saved place, which is exact for any repeatable source."""
        self._generators_at_pass_start = state["pass_start"]
        if state["is_finished"]:
            self._pass = _FINISHED
        elif state["pass_start"]:
            self.rng.load_state_dict(state["pass_start"])
            self._pass = iter(self.source)
            for _ in islice(self._pass, state["counts"][1]):
                pass
        self._passes, self._taken_in_pass, self._taken_in_epoch = state["counts"]

    def _begin_pass(self) -> Iterator[Batch]:
        self._passes, self._taken_in_pass = self._passes + 1, 0
        if self.seed is not None:  # so that the order does not depend on how much dropout has drawn
            torch.default_generator.manual_seed(derive_seed(self.seed, self._passes))
        if self.is_resumable:
            self._generators_at_pass_start = self.rng.state_dict()
        self._pass = iter(self.source)
        return self._pass


def augmented(batches: Iterator[Batch], augment: Callable[[Batch], Batch]) -> Iterator[Batch]:
    for batch in batches:
        changed = augment(batch)
        if not isinstance(changed, Batch):
            raise TypeError(
                f"augment must return a Batch, as batch._replace(x=...) does; got a {type(changed).__name__}."
            )
        if batch.weight is not None and changed.weight is None:
            raise ValueError("augment dropped the row weights. Pass them on: Batch(x, y, batch.weight).")
        yield Blank(*changed) if type(batch) is Blank else changed


def in_updates(batches: Iterator[Batch], accumulate: int, loss: Loss, dist: DistContext) -> Iterator[MicroBatch]:
    """Shares that make several batches, on several processes, give the gradient of one large batch."""
    if dist.size == 1:
        batches = (batch for batch in batches if type(batch) is not Blank)
    else:
        batches = (batch for batch in batches if dist.sum(type(batch) is not Blank))
    if accumulate == dist.size == 1:
        yield from ((batch, None, True, True) for batch in batches)
        return
    while window := list(islice(batches, accumulate)):
        counts = [0 if type(batch) is Blank else loss.count(batch) for batch in window]
        total = dist.sum(sum(counts))
        for place, (batch, count) in enumerate(zip(window, counts, strict=True), start=1):
            share = float(type(batch) is not Blank) if loss.reduction == "sum" else count / (total + 1e-30)
            # DistributedDataParallel averages over the processes, where shares must add up.
            yield batch, share * dist.size, place == 1, place == len(window)
