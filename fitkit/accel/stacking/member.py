"""One fit of an experiment, which pauses before each epoch that a stack could train for it."""

from collections.abc import Callable, Generator, Hashable
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor

from fitkit._utils import private
from fitkit._utils.modes import Modes
from fitkit._utils.snapshot import is_expanded, tensors_of
from fitkit.accel.accelerator import OpenFit
from fitkit.accel.inference import FastPass
from fitkit.accel.sources import ReadAhead
from fitkit.accel.stacking.admission import TOO_FEW, data_bytes, why_not_at_all, why_not_now
from fitkit.accel.step import FastStep
from fitkit.data.batch import Batch, leaves, map_leaves
from fitkit.engine.divergence import FiniteGuard
from fitkit.engine.evaluation import Evaluator
from fitkit.engine.position import Position
from fitkit.objectives.accumulator import MetricAccumulator, Totals
from fitkit.outcome import STACKED, Shortcut

MOST_DEFERRED_STEPS = 48  # which take about as long as a recording and its checks
COPIES_OF_WEIGHTS = 12  # with gradients, optimizer state, and the snapshots of those
EPOCH_HOOKS = ("on_epoch_begin", "on_validation_begin", "on_validation_end", "on_epoch_end", "on_train_end")
_NOT_OPTIONS = ("params", "param_names")


class _Modes(Modes):
    """Nothing has touched the flags while it `is_idle`."""

    is_idle = False

    def train(self) -> None:
        if not self.is_idle:
            super().train()


class _Guard(FiniteGuard):
    """The stack looks after the weights while it `is_idle`."""

    is_idle = False

    def save(self) -> None:
        if not self.is_idle:
            super().save()

    def is_intact(self) -> bool:
        return self.is_idle or super().is_intact()


def _settings(read: Callable[[], dict[str, float]], position: Position, guard: _Guard) -> dict[str, float]:
    return position.settings if guard.is_idle else read()


class Member:
    """Runs the fit's own loop. It trains alone until its module and optimizer have settled, and after any change.

    Attributes:
        refusal: Why it trains alone from now on.
        sources: The training data, and the validation data if a stack can score that.
        layouts: The structure of their batches.
        tensors: All that its loss reads, apart from the batch.
        trained: The parameters of each group that get gradients.
        kin: Equal for members that do the same operations with the same numbers, so that one recording serves all.
        signature: Equal for members that can share a stack.
        orders: Those of the rows in the coming epoch, which the members of a stack share.
        held: The stack's copies of what `read` gave, which the user's code may have outdated.
        validation: What a stack has found for this epoch's validation.
    """

    def __init__(self, opening: AbstractContextManager[OpenFit | None], refusal: str | None) -> None:
        self.refusal, self.is_done = refusal, False
        self.held: list[Tensor] = []
        self.validation: Totals | None = None
        self.leave: Callable[[], None] | None = None
        self.stacked_epochs = self.stacks = self.company = self._runs = self.bytes = 0
        self.sources: list[ReadAhead] = []
        self.layouts: list[Batch] = []
        self.tensors: list[Tensor] = []
        self.trained: list[list[Tensor]] = []
        self._trained_groups: list[int] = []
        self.kin: Hashable = None
        self.signature: Hashable = None
        self.orders: dict[Hashable, Tensor | None] = {}
        self._known: list[object] | None = None
        self._rng: dict[str, Any] | None = None
        self._life = self._live(opening)
        self.go_on(None)

    @property
    def share_done(self) -> float:
        """Of its epochs, while it is under way."""
        return 0 if self.is_done else self.loop.position.completed_epochs / self.loop.config.epochs

    def go_on(self, is_trained: bool | None) -> None:
        """Finish the epoch, training it alone unless it `is_trained`, and run to the next pause or to the end."""
        self.signature = None
        # The generators belong to the process. A stacked epoch draws only its order, for which the loop seeds them.
        if self._rng and (self.runs_user_code or not is_trained):
            self.loop.rng.load_state_dict(self._rng)
        try:
            self._life.send(is_trained)
        except StopIteration:
            self.is_done = True
            return
        if self.runs_user_code or not is_trained:
            self._rng = self.loop.rng.state_dict()

    def finish_alone(self, refusal: str) -> None:
        self.refusal = refusal
        self.go_on(False)

    def abort(self, error: BaseException) -> None:
        """End the fit because of another's error, so that its end hooks run."""
        with suppress(Exception, KeyboardInterrupt):
            self._life.throw(KeyboardInterrupt() if isinstance(error, KeyboardInterrupt) else RuntimeError(error))

    def data(self, place: int, count: int | None = None) -> Batch:
        """The first rows of one of the `sources`, or all."""
        source, weigh = self.sources[place].plain, self.loop.class_weights
        rows = source.rows_at(slice(0, count or source.rows))
        batch = source.table.as_batch([column.take(rows, copy=False) for column in source.table.columns])
        return weigh(batch) if weigh and not place else batch

    def accumulator(self, place: int) -> MetricAccumulator:
        return cast(Evaluator, self.val_pass.plain).accumulator if place else self.loop.metrics

    def sizes(self) -> list[list[int]]:
        return [source.plain.sizes for source in self.sources]

    def form_of(self, place: int) -> str | None:
        """Equal for members whose batches can go together, if that is one of their `sources`."""
        if place >= len(self.sources):
            return None
        source = self.sources[place].plain
        columns = [(column.shape[1:], column.dtype) for column in source.table.columns]
        return repr((self.layouts[place], columns, source.steps))

    def constants(self) -> list[Tensor]:
        """Those of its `tensors` that training does not change. They may be shared with other models."""
        own = {*self.loop.setup.module.buffers(), *chain(*self.trained)}
        return [tensor for tensor in self.tensors if tensor not in own or not tensor.numel() or is_expanded(tensor)]

    def read(self) -> list[Tensor]:
        return [*leaves([self.data(place) for place in range(len(self.sources))]), *self.constants()]

    def options(self) -> list[dict[str, Any]]:
        """The optimizer's options for each group in `trained`."""
        groups = self.loop.setup.optimizers.groups
        return [
            {key: value for key, value in group.items() if key not in _NOT_OPTIONS} | {"lr": float(group["lr"])}
            for group in map(groups.__getitem__, self._trained_groups)
        ]

    def describe(self) -> None:
        """Before it joins a stack."""
        assert self.step.cache.code is not None
        guards, objective = self.step.cache.code.guards, self.loop.setup.objective
        val = self.val_pass and self.val_pass.source
        is_in_order = isinstance(val, ReadAhead) and val.order is None and not val.plain.table.has_ignored_rows
        self.sources = cast("list[ReadAhead]", [self.loop.data.train, *[val] * is_in_order])
        self.layouts = [map_leaves(bool, source.plain.table.layout) for source in self.sources]
        if self.loop.class_weights:
            self.layouts[0] = self.layouts[0]._replace(weight=True)
        self.tensors = list(guards.tensors.values())
        heads = [(name, head.declared, head.spec) for name, head in objective.heads.by_name.items()]
        places = {tensor: place for place, tensor in enumerate(self.tensors)}
        groups = [[places.get(parameter) for parameter in group] for group in self.trained]
        self.kin = guards.outline(), repr((heads, groups, self.layouts, bool(objective.metrics)))

    def settle(self) -> None:
        """Take the present module and optimizer as those to compare with."""
        self.loop.step.before_user_code()
        self._known, self._runs = self._state(), self.accelerator.watch.runs

    def _live(self, opening: AbstractContextManager[OpenFit | None]) -> Generator[None, bool | None, None]:
        with opening as opened:
            if opened is None:  # it has run by other means
                return
            self.loop, self.accelerator = opened
            loop, module = self.loop, self.loop.setup.module
            loop.guard = self._guard = _Guard(module)
            loop.modes = self._modes = _Modes(module, loop.modes.before_user_code, loop.modes.held)
            try:
                with loop.running():
                    self._prepare()
                    while loop.begin_epoch():
                        if self._can_pause() and (yield from self._pause()):
                            self._count_epoch()
                        else:
                            self._train_alone()
                        loop.end_epoch()
            finally:
                self.leave_stack()
                loop.evaluators.by_prefix.clear()  # which would keep this member in a reference cycle
                note = f"{self.stacked_epochs:,} of {loop.position.epoch:,} epochs, in a stack of {self.company}"
                if not self.stacked_epochs:
                    note = (
                        self.refusal
                        or "it ended too soon, or something that it reads, such as model.epoch, kept changing"
                    )
                elif self.refusal not in (None, TOO_FEW):
                    note += f"; then {self.refusal}"
                self.accelerator.stacking = Shortcut(STACKED, self.stacked_epochs > 0, note)

    def _prepare(self) -> None:
        loop = self.loop
        self.refusal = self.refusal or why_not_at_all(loop)
        self.step = cast(FastStep, loop.step)
        self.val_pass = cast("FastPass[dict[str, float]]", loop.evaluators.by_prefix.get("val_"))
        hooks = [hook for name in EPOCH_HOOKS for hook in loop.callbacks.hooks(name)]
        is_plain = (
            all(isinstance(source, ReadAhead) for source in self.accelerator.sources)
            and not loop.metrics.runs_user_code
        )
        self.runs_user_code = not is_plain or any(hook.is_users or not hook.only_reads for hook in hooks)
        if self.val_pass and not self.refusal:
            loop.evaluators.by_prefix["val_"] = self._validate
        loop.read_settings = partial(_settings, loop.read_settings, loop.position, self._guard)

    def _can_pause(self) -> bool:
        if self.refusal or self._known is None:
            return False
        code = self.step.cache.code
        if self._runs == self.accelerator.watch.runs and code and not code.guards.has_drifted():
            return True
        self._runs = self.accelerator.watch.runs
        return self._state() == self._known and (not self.held or all(map(torch.equal, self.held, self.read())))

    def _pause(self) -> Generator[None, bool | None, bool | None]:
        loop, orders = self.loop, self.orders
        key = loop.seed, loop.position.epoch, loop.data.train.rows, loop.data.train.steps, loop.config.shuffle
        if has_order := self._guard.is_idle and key in orders:
            self.sources[0].order = orders[key]
        else:
            loop.batches.open_pass()
            orders |= {key: self.sources[0].order} if self.leave else {}
        self.accelerator.threads.restore()
        self.loop.stopwatch.switch("waiting")
        is_trained = yield
        self.loop.stopwatch.switch("other")
        if is_trained and has_order:
            loop.batches.skip_pass()
        return is_trained

    def _count_epoch(self) -> None:
        loop, steps = self.loop, self.loop.batches.length or 0
        loop.position.step += steps
        loop.position.batch += steps
        loop.stopwatch.items += steps
        self.step.masks.step += steps
        self.step.optimizers.updates += steps
        self.stacked_epochs += 1
        self._guard.is_idle = self._modes.is_idle = not self.runs_user_code
        if not loop.updates.has_updated:
            loop.updates.note_step()

    def _train_alone(self) -> None:
        self.leave_stack()
        loop, self._known = self.loop, None
        if not self.refusal:
            self.step.cache.is_deferred = loop.position.step + (loop.batches.length or 0) <= MOST_DEFERRED_STEPS
        loop.train_epoch()
        if not self.refusal:
            self.step.cache.is_deferred = False
            self.refusal = why_not_now(loop, self.step)
        if not self.bytes:
            code = None if self.refusal else self.step.cache.code
            tensors = (code.guards.tensors if code else tensors_of(loop.setup.module)).values()
            self.bytes = COPIES_OF_WEIGHTS * sum(each.numel() * each.itemsize for each in tensors) + data_bytes(loop)
        has_validated = not self.val_pass or loop.position.epoch >= loop.config.val_every
        if not self.refusal and has_validated and not self.step.plain_steps_left:
            groups = [[p for p in group["params"] if p.grad is not None] for group in loop.setup.optimizers.groups]
            self.trained = [group for group in groups if group]
            self._trained_groups = [number for number, group in enumerate(groups) if group]
            self.settle()

    def _validate(self) -> dict[str, float]:
        found, self.validation = self.validation, None
        if found is None or self._runs != self.accelerator.watch.runs:
            return dict(self.val_pass())
        (accumulator := self.accumulator(1)).reset()
        accumulator.add_totals(found)
        return accumulator.means()

    def leave_stack(self) -> None:
        if self.leave:
            self.leave()
            self._guard.is_idle = self._modes.is_idle = False
            self._guard.save()
            self.settle()
        self.leave, self.held, self.validation, self.orders = None, [], None, {}

    def _state(self) -> list[object]:
        """It changes with the code, with what that reads, and with the objects that the optimizer works on."""
        cache, optimizer = self.step.cache, self.loop.setup.optimizers.first
        states = [value for state in optimizer.state.values() for value in state.values()]
        groups = [(*map(id, group["params"]), bool(group.get("momentum"))) for group in optimizer.param_groups]
        memory = [private.storage_id(value) for value in states if isinstance(value, Tensor)]
        steps = {float(own["step"]) - self.loop.position.step for own in optimizer.state.values() if "step" in own}
        return [cache.is_pure(), cache.version, why_not_now(self.loop, self.step), groups, memory, steps]
