"""An epoch of training and validation for many members at once."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from itertools import accumulate
from time import perf_counter

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fitkit._utils.types import do_nothing
from fitkit.accel.reasons import Refusal
from fitkit.accel.stacking.member import Member
from fitkit.accel.stacking.step import StackedStep, Templates
from fitkit.accel.stacking.totals import Scorer
from fitkit.accel.stacking.view import TRAINING, VALIDATION, View
from fitkit.accel.stacking.weights import Weights, runs_of
from fitkit.data.batch import with_leaves
from fitkit.objectives.accumulator import Totals


class Stack:
    """Members with one signature. The row of a member that has left is still computed, but is ignored.

    Attributes:
        live: The members that are still in it, by their rows.
    """

    def __init__(self, members: Sequence[Member], templates: Templates) -> None:
        self.members, self.live = members, dict(enumerate(members))
        views = [member.view for member in members]
        self.weights, self._orders = Weights(views), dict[Hashable, Tensor | None]()
        forms = {view.form_of(VALIDATION) for view in views}
        splits = [TRAINING, VALIDATION] if len(forms) == 1 and None not in forms else [TRAINING]
        make_step = partial(StackedStep, self.weights, self.live.keys(), templates)
        self.passes = [Pass(views, split, make_step) for split in splits]
        for row, member in self.live.items():
            if not member.runs_user_code:
                self.weights.move_in(row)
            member.copies = [constant[row] for constant in self.weights.constants]
            member.copies += [part for each in self.passes for part in each.data_of(row)]
            member.leave, member.orders = partial(self._release, row), self._orders
            member.stacks += 1
            member.largest_stack = max(member.largest_stack, len(members))
            member.remember_state()

    def train_epoch(self) -> set[int]:
        """Return the rows that diverged. Their weights are rolled back, as are those of all rows after an error."""
        watched = {row for row, member in self.live.items() if member.runs_user_code}
        self.weights.follow_options(watched)
        for row in watched:
            self.weights.move_in(row)
        try:
            return self._train_epoch()
        finally:
            for row in watched:
                self.weights.move_out(row)

    def _train_epoch(self) -> set[int]:
        start, before = perf_counter(), self.weights.snapshot()
        self._orders.clear()
        views = {row: member.view for row, member in self.live.items()}
        norms = {row: list[float]() for row, each in views.items() if each.loop.setup.options.clip_grad_norm}
        capped = [each.step.plain for each in views.values() if each.loop.setup.settings.rules.get("max_weight_norm")]
        is_due = any(each.loop.validates(each.loop.position.epoch) for each in views.values())
        done = views[min(views)].loop.position.batch

        def update() -> None:
            for row, own in norms.items():
                self.weights.show_gradients(row)
                own.append(float(views[row].step.plain.clip([views[row].optimizer]) or 0))
            self.weights.update()
            for step in capped:
                step.cap_norms()

        try:
            trained = self.passes[TRAINING].run(self.live, update, done)
            validated = self._validate() if is_due and len(self.passes) > VALIDATION else {}
        except BaseException:
            self.weights.restore(before)
            raise
        self.weights.count(len(self.passes[TRAINING].plan) - done)
        diverged = self.weights.diverged() | {
            row for row in trained if not math.isfinite(sum(trained[row].values["loss"]))
        }
        if diverged := diverged & self.live.keys():
            self.weights.restore(before, list(diverged))
        seconds = (perf_counter() - start) / len(self.live)
        for row in self.live.keys() - diverged:
            member = self.live[row]
            trained[row].values.update({"grad_norm": norms[row]} if row in norms else {})
            member.loop.metrics.add_totals(trained[row])
            member.loop.stopwatch.seconds["step"] += seconds
            member.validation = validated.get(row)
        return diverged

    def _validate(self) -> dict[int, Totals]:
        try:
            return self.passes[VALIDATION].run(self.live, do_nothing, 0)
        except Refusal:  # each member can still validate by itself
            del self.passes[VALIDATION]
            return {}

    def _release(self, row: int) -> None:
        self.weights.move_out(row)
        del self.live[row]


class Pass:
    """The batches of all members, for one split. Equal data is held once.

    Attributes:
        plan: For each batch number, the runs of members whose batches begin at one row and have one size.
    """

    def __init__(self, members: Sequence[View], split: int, make_step: Callable[..., StackedStep]) -> None:
        self._make_step = partial(make_step, split)
        distinct: list[list[Tensor]] = []
        self._spans: list[slice] = []
        for member in members:
            own = member.data(split)
            same = next((n for n, each in enumerate(distinct) if all(map(torch.equal, each, own))), len(distinct))
            distinct += [own] * (same == len(distinct))
            self._spans.append(slice(first := sum(len(each[0]) for each in distinct[:same]), first + len(own[0])))
        self._columns = [torch.cat(parts) for parts in zip(*distinct, strict=True)]
        self._firsts = torch.tensor([[span.start] for span in self._spans])
        self._sources = [member.sources[split] for member in members]
        self._scorer = Scorer(members, split)
        self._in_order = torch.arange(max(source.plain.rows for source in self._sources))
        self.plan: list[list[tuple[slice, slice]]] = []
        sizes = [source.plain.sizes for source in self._sources]
        for batches in zip(*(zip(accumulate(own, initial=0), own, strict=False) for own in sizes), strict=True):
            self.plan.append([(run, slice(start, start + size)) for run, (start, size) in runs_of(batches)])
        self._steps: dict[tuple[int, int, int], StackedStep] = {}
        self._taken = 0

    def data_of(self, row: int) -> list[Tensor]:
        return [column[self._spans[row]] for column in self._columns]

    def run(self, live: Collection[int], after_batch: Callable[[], None], done: int) -> dict[int, Totals]:
        """Pass over all batches but the first `done`, and return the totals of each live member."""
        orders = [self._in_order if source.order is None else source.order for source in self._sources]
        places = {order: place for place, order in enumerate(dict.fromkeys(orders))}  # many members share one
        rows = pad_sequence([*places], batch_first=True)[[places[order] for order in orders]] + self._firsts
        found, layout = list[Tensor](), None
        for number, runs in enumerate(self.plan[done:], start=done):
            self._taken += 1
            for members, batch in runs:
                chosen = rows[members, batch]
                flat = chosen.reshape(-1)
                inputs = [
                    column.index_select(0, flat).view(*chosen.shape, *column.shape[1:]) for column in self._columns
                ]
                if (key := (members.start, members.stop, chosen.shape[1])) not in self._steps:
                    self._steps[key] = self._make_step(members, inputs)
                parts = self._steps[key](inputs, self._taken, number + 1 - done)
                if layout is None:
                    layout = self._steps[key].layout
                    found = [self._room_for(part, *rows.shape) for part in parts]
                elif layout != self._steps[key].layout:
                    raise Refusal("its results differ in form from batch to batch")
                for whole, part in zip(found, parts, strict=True):
                    whole[members, batch if isinstance(part, Tensor) and part.ndim > 1 else number] = part
            after_batch()
        return self._scorer.totals(with_leaves(layout, found), live, done)

    def _room_for(self, part: Tensor | float, members: int, rows: int) -> Tensor:
        if isinstance(part, Tensor) and part.ndim > 1:
            return part.new_empty(members, rows, *part.shape[2:])
        return torch.empty(members, len(self.plan), dtype=torch.float64)
