"""Grouping batches into updates, so that several batches or processes give the gradient of one large batch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from fitkit.config.train_setup import TrainSetup
from fitkit.data.batch import Batch
from fitkit.data.dist import DistContext
from fitkit.objectives.class_weights import ClassWeights
from fitkit.objectives.forward import Result
from fitkit.objectives.shares import Shares
from fitkit.objectives.weights import Count


class MicroBatch(NamedTuple):
    """One batch, and its position among the batches of an update.

    Attributes:
        shares: Gives the factor on each loss in the batch's result. `None` if the batch is the whole update.
        is_counted: False if this process has no rows in the batch, and runs it only to stay in sync with the others.
    """

    batch: Batch
    shares: Callable[[Result], dict[str, Count]] | None = None
    is_first: bool = True
    is_last: bool = True
    is_counted: bool = True


class Accumulation:
    """Turns the batches of an epoch into micro-batches. Each is augmented just before its forward pass."""

    def __init__(
        self, setup: TrainSetup, dist: DistContext, weigh: ClassWeights | None, before_user_code: Callable[[], None]
    ) -> None:
        self.objective, self.size, self.augment = setup.objective, setup.options.accumulate, setup.options.augment
        self.dist, self.weigh, self.before_user_code = dist, weigh, before_user_code
        self.objective.shares_updates = self.size > 1 or dist.size > 1

    def __call__(self, batches: Iterable[tuple[Batch, bool]]) -> Iterator[MicroBatch]:
        if self.size == self.dist.size == 1:
            for batch, is_counted in batches:
                micro = MicroBatch(self._ready(batch) if self.augment or self.weigh else batch)
                if is_counted:
                    yield micro
        else:
            remaining = iter(batches)
            while window := list(islice(remaining, self.size)):
                yield from self._update([pair for pair in window if self.dist.sum(pair[1])])

    def _update(self, window: list[tuple[Batch, bool]]) -> Iterator[MicroBatch]:
        weighed = [self.weigh(batch) if self.weigh else batch for batch, _ in window]
        expected = [batch if is_counted else None for batch, (_, is_counted) in zip(weighed, window, strict=True)]
        shares = Shares(self.objective, expected, self.dist, may_change=self.augment is not None)
        for place, (batch, is_counted) in enumerate(window):
            if self.augment:
                # `augment` may call backward or zero_grad, which must not touch the gradients so far.
                self.before_user_code()
                with _set_aside(self.objective.parameters().values()):
                    weighed[place] = self._ready(batch)
            of_batch = partial(shares.of, place, weighed[place])
            yield MicroBatch(weighed[place], of_batch, place == 0, place == len(window) - 1, is_counted)

    def _ready(self, batch: Batch) -> Batch:
        """Weigh and augment a batch. Weights per pixel are computed afterwards, since `augment` may move pixels."""
        weighed = self.weigh(batch) if self.weigh else batch
        if not self.augment:
            return weighed
        if self.weigh and weighed.weight.ndim > 1:
            return self.weigh(self._augmented(batch))
        return self._augmented(weighed)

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
def _set_aside(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Hide the parameters' gradients, and put them back afterwards."""
    gradients = {parameter: parameter.grad for parameter in parameters}
    for parameter in gradients:
        parameter.grad = None
    yield
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
