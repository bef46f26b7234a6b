"""Sharing out the results of a stack's pass among the accumulators of its members."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fitkit._utils import private
from fitkit.accel.stacking.member import Member
from fitkit.accel.stacking.weights import runs_of
from fitkit.data.batch import leaves, map_leaves, map_tensors, with_leaves
from fitkit.data.preprocessing.scaling import Scaler
from fitkit.objectives.accumulator import Totals
from fitkit.objectives.forward import NOT_LOGGED
from fitkit.objectives.joining import Pair, joined_runs
from fitkit.objectives.meter import Meter


class Scorer:
    """Computes the named metrics of many members in one call where it can. Otherwise each member computes its own."""

    def __init__(self, members: Sequence[Member], split: int) -> None:
        self._meters = [member.accumulator(split).meter for member in members]
        self._runs = runs_of([(member.sources[split].plain.rows, _metrics_key(member)) for member in members])

    def totals(self, result: dict[str, Any], target: Any, counts: Any, live: Mapping[int, Member]) -> dict[int, Totals]:
        """Each tensor has the members along its first axis, and the rows or the batches along its second."""
        values = {name: whole.tolist() for name, whole in result.items() if name not in NOT_LOGGED}
        counts = {name: each.tolist() for name, each in counts.items()} if type(counts) is dict else counts.tolist()
        found: dict[int, Totals] = {}
        for members, (length, key) in self._runs:
            rows = [row for row in range(members.start, members.stop) if row in live]
            pair = map_tensors(
                itemgetter((members, slice(length))), (result.get("output"), result.get("target", target))
            )
            meter = self._meters[rows[0]] if rows else None
            scores = _scores(meter, pair) if meter and key and len(rows) > 2 else None
            for row in rows:
                found[row] = Totals(
                    {name: each[row] for name, each in values.items()},
                    {name: each[row] for name, each in counts.items()} if type(counts) is dict else counts[row],
                    map_tensors(itemgetter(row - members.start), pair) if meter and not scores else None,
                    scores[row - members.start] if scores else {},
                )
        return found


def _metrics_key(member: Member) -> object:
    """A key that is equal for members whose metrics are the same function. `None` if it must be scored alone."""
    metrics, heads = member.loop.setup.objective.metrics, member.loop.setup.objective.heads
    if member.runs_user_code or any(isinstance(each, Scaler) for each in heads.encoders.values()):
        return None
    return member.recording_key, [*metrics.items()], [head.has_ignored for head in heads.by_name.values()]


def _scores(meter: Meter, pairs: Pair) -> list[dict[str, float]] | None:
    def sums(*parts: Tensor) -> Any:
        pair = with_leaves(pairs, parts)
        meter.update([pair], joined_runs([pair]))
        return {name: map_leaves(torch.as_tensor, tracker.sums) for name, tracker in meter.trackers().items()}

    found = None
    meter.reset()
    with suppress(RuntimeError, ValueError), private.quiet_vmap():  # vmap fails if a metric selects rows by value
        found = torch.vmap(sums)(*leaves(pairs))
    meter.reset()
    if not found:
        return None
    values = [map(each.definition.value, *map(_by_member, found[name])) for name, each in meter.trackers().items()]
    return [dict(zip(found, own, strict=True)) for own in zip(*values, strict=True)]


def _by_member(sums: Tensor | list[Tensor]) -> Any:
    return zip(*sums, strict=True) if isinstance(sums, list) else sums.tolist() if sums.ndim == 1 else sums
