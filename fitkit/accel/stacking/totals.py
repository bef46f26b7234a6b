"""Sharing out the results of a stack's pass among the accumulators of its members."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fitkit.accel.reasons import Refusal
from fitkit.accel.stacking.template import replay_of
from fitkit.accel.stacking.view import View
from fitkit.accel.stacking.weights import runs_of
from fitkit.data.batch import leaves, map_leaves, map_tensors, with_leaves
from fitkit.data.preprocessing.scaling import Scaler
from fitkit.objectives.accumulator import Totals
from fitkit.objectives.forward import NOT_LOGGED
from fitkit.objectives.joining import Pair, joined_runs
from fitkit.objectives.meter import Meter

Scoring = Callable[[Pair], list[dict[str, float]]]


class Scorer:
    """Computes the named metrics of many members in one call where it can. Otherwise each member computes its own."""

    def __init__(self, members: Sequence[View], split: int) -> None:
        self._meters = [member.accumulator(split).meter for member in members]
        self._runs = runs_of([(member.sizes()[split], _metrics_key(member)) for member in members])
        self._scoring: dict[int, Scoring | None] = {}  # by the first row of each run

    def totals(self, results: Any, live: Collection[int], done: int) -> dict[int, Totals]:
        """Each tensor has the members along its first axis, and the rows or the batches along its second."""
        result, target, counts = results
        values = {name: whole[:, done:].tolist() for name, whole in result.items() if name not in NOT_LOGGED}
        counts = map_tensors(lambda whole: whole[:, done:].tolist(), counts)
        found: dict[int, Totals] = {}
        for members, (sizes, key) in self._runs:
            rows = [row for row in range(members.start, members.stop) if row in live]
            part = itemgetter((members, slice(sum(sizes[:done]), sum(sizes))))
            pair = map_tensors(part, (result.get("output"), result.get("target", target)))
            meter, scores = self._meters[rows[0]] if rows else None, None
            if meter and key and len(rows) > 2 and not done:
                if members.start not in self._scoring:
                    self._scoring[members.start] = _scoring(meter, pair)
                scores = (scoring := self._scoring[members.start]) and scoring(pair)
            for row in rows:
                found[row] = Totals(
                    {name: each[row] for name, each in values.items()},
                    {name: each[row] for name, each in counts.items()} if type(counts) is dict else counts[row],
                    map_tensors(itemgetter(row - members.start), pair) if meter and not scores else None,
                    scores[row - members.start] if scores else {},
                )
        return found


def _metrics_key(member: View) -> object:
    """A key that is equal for members whose metrics are the same function. `None` if it must be scored alone."""
    metrics, heads = member.objective.metrics, member.objective.heads
    if member.loop.metrics.runs_user_code or any(isinstance(each, Scaler) for each in heads.encoders.values()):
        return None
    return member.recording_key, [*metrics.items()], [head.has_ignored for head in heads.by_name.values()]


def _scoring(meter: Meter, example: Pair) -> Scoring | None:
    """A function that gives the metrics of each member, or `None` if vmap cannot take one of them."""

    def sums_of_one(*parts: Tensor) -> Any:
        pair = with_leaves(example, parts)
        meter.update([pair], joined_runs([pair]))
        return {name: map_leaves(torch.as_tensor, tracker.sums) for name, tracker in meter.trackers().items()}

    def scores(pairs: Pair) -> list[dict[str, float]]:
        sums = sums_of_all(*leaves(pairs))
        values = [map(each.definition.value, *map(_by_member, sums[name])) for name, each in trackers.items()]
        return [dict(zip(sums, own, strict=True)) for own in zip(*values, strict=True)]

    meter.reset()
    try:
        sums_of_all = replay_of(partial(torch.vmap(sums_of_one), *leaves(example)), leaves(example), [])
    except (Refusal, ValueError):  # as when a metric selects rows by value
        return None
    finally:
        meter.reset()
    trackers = meter.trackers()
    return scores


def _by_member(sums: Tensor | list[Tensor]) -> Any:
    return zip(*sums, strict=True) if isinstance(sums, list) else sums.tolist() if sums.ndim == 1 else sums
