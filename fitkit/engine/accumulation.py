"""Grouping batches into updates, so that several batches or processes give the gradient of one large batch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from fitkit.data.batch import Batch
from fitkit.data.dist import DistContext
from fitkit.engine.setup import TrainSetup
from fitkit.objectives.losses import Count

_TINY = 1e-30  # keeps a total of zero from dividing


class MicroBatch(NamedTuple):
    """One batch, and its place in an update.

    Attributes:
        share: The factor on its loss, or `None` if it is the whole update.
        is_counted: False where this process has no rows of its own to score, but must keep in step.
    """

    batch: Batch
    share: Count | None = None
    is_first: bool = True
    is_last: bool = True
    is_counted: bool = True


class Accumulation:
    """Turns the batches of an epoch into micro-batches. Each is augmented just before its forward pass."""

    def __init__(self, setup: TrainSetup, dist: DistContext, before_user_code: Callable[[], None]) -> None:
        self.objective, self.size, self.augment = setup.objective, setup.options.accumulate, setup.options.augment
        self.dist, self.before_user_code = dist, before_user_code

    def __call__(self, batches: Iterable[tuple[Batch, bool]]) -> Iterator[MicroBatch]:
        if self.size == self.dist.size == 1:
            for batch, is_counted in batches:
                micro = MicroBatch(self._augmented(batch) if self.augment else batch)
                if is_counted:
                    yield micro
        else:
            counted_somewhere = (pair for pair in batches if self.dist.sum(pair[1]))
            while window := list(islice(counted_somewhere, self.size)):
                yield from self._shares(window)

    def _shares(self, window: list[tuple[Batch, bool]]) -> Iterator[MicroBatch]:
        counts = [self.objective.count(batch) if is_counted else 0 for batch, is_counted in window]
        total = self.dist.sum(sum(counts)) + _TINY
        for place, (batch, is_counted) in enumerate(window):
            is_first, is_last = place == 0, place == len(window) - 1
            if self.augment:
                # `augment` may call backward or zero_grad, which must not touch the gradients so far.
                self.before_user_code()
                with _set_aside(self.objective.parameters().values()) as gradients:
                    batch = self._augmented(batch)
                counts[place] = self.objective.count(batch) if is_counted else 0
                if is_last and not self.objective.is_summed:  # it may also have changed what the batches weigh
                    expected, total = total, self.dist.sum(sum(counts)) + _TINY
                    for gradient in () if is_first else gradients:
                        gradient.mul_(expected / total)
            share = float(is_counted) if self.objective.is_summed else counts[place] / total
            # DistributedDataParallel averages over the processes, where shares must add up.
            yield MicroBatch(batch, share * self.dist.size, is_first, is_last, is_counted)

    def _augmented(self, batch: Batch) -> Batch:
        assert self.augment is not None
        self.before_user_code()
        changed = self.augment(batch)
        if not isinstance(changed, Batch):
            raise TypeError(
                f"augment must return a Batch, as batch._replace(x=...) does; got a {type(changed).__name__}."
            )
        if batch.weight is not None and changed.weight is None:
            raise ValueError("augment dropped the row weights. Pass them on: Batch(x, y, batch.weight).")
        return changed


@contextmanager
def _set_aside(parameters: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Hide the parameters' gradients, which are yielded, and put them back afterwards."""
    gradients = {parameter: parameter.grad for parameter in parameters}
    for parameter in gradients:
        parameter.grad = None
    yield [gradient for gradient in gradients.values() if gradient is not None]
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
