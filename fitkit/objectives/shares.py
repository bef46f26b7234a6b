"""Weights the batches of one update, so that together they give the gradient of one large batch."""

import math

from fitkit.data.batch import Batch
from fitkit.data.dist import DistContext
from fitkit.objectives.forward import Result
from fitkit.objectives.objective import Objective
from fitkit.objectives.weights import Count

_TINY = 1e-30  # prevents a division by zero


class Shares:
    """The factor on each loss of each batch: its count over the total of the update, on all processes.

    The total is estimated from the targets. If `augment` or `compute_loss` changes it, the gradients so far are
    rescaled before the last batch adds its own.

    Args:
        batches: This process's batches, with `None` for one that another process scores.
        may_change: Whether the batches are changed before they are scored.
    """

    def __init__(self, objective: Objective, batches: list[Batch | None], dist: DistContext, may_change: bool) -> None:
        self.objective, self.batches, self.dist, self.may_change = objective, batches, dist, may_change
        self._counts: list[dict[str, Count]] = []
        self._totals: dict[str, Count] = {}

    def of(self, place: int, batch: Batch, result: Result) -> dict[str, Count]:
        """Return one batch's factors. Call this after its forward pass, which shows how to read the targets."""
        is_counted, is_told = self.batches[place] is not None, "count" in result
        own = self._count(batch, result) if place == 0 or is_told or self.may_change else self._counts[place]
        nothing: dict[str, Count] = dict.fromkeys(own, 0)
        if place == 0:
            rest = self.batches[1:]
            self._counts = [own, *(nothing if each is None else own if is_told else self._count(each) for each in rest)]
        self._counts[place] = own if is_counted else nothing
        if place == 0:
            self._totals = self._added_up(1 if is_told and rest else _TINY)
        elif place == len(self.batches) - 1 and (is_told or self.may_change):
            self._rescale_gradients()
        return {name: self._share(name, count, is_counted) for name, count in self._counts[place].items()}

    def _share(self, name: str, count: Count, is_counted: bool) -> Count:
        share = float(is_counted) if self.objective.is_summed(name) else count / self._totals[name]
        # DistributedDataParallel averages over the processes, but the shares must be summed.
        return share * (self.dist.size * self.objective.weight_of(name))

    def _count(self, batch: Batch, result: Result | None = None) -> dict[str, Count]:
        count = self.objective.count(batch, result)
        return count if isinstance(count, dict) else {"loss": count}

    def _added_up(self, least: float) -> dict[str, Count]:
        return {name: self.dist.sum(sum(each[name] for each in self._counts)) + least for name in self._counts[0]}

    def _rescale_gradients(self) -> None:
        expected, self._totals = self._totals, self._added_up(_TINY)
        first, *rest = (
            1 if self.objective.is_summed(name) else expected[name] / self._totals[name] for name in expected
        )
        if not all(math.isclose(float(first), float(other), rel_tol=1e-5) for other in rest):
            raise ValueError(
                "augment changed how many labels the outputs have, and by different shares, so accumulate cannot weigh "
                "the batches of this update. Make that change in compile(prepare=...) or in the Dataset instead."
            )
        for parameter in self.objective.parameters().values():
            if parameter.grad is not None:
                parameter.grad.mul_(first)
