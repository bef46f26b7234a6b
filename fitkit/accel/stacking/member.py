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

MOST_DEFERRED_STEPS = 48  # a recording and its checks take about as long as this many plain steps
COPIES_OF_WEIGHTS = 12  # an estimate that counts gradients, optimizer state and snapshots
EPOCH_HOOKS = ("on_epoch_begin", "on_validation_begin", "on_validation_end", "on_epoch_end", "on_train_end")
_NOT_OPTIONS = ("params", "param_names")


class _Modes(Modes):
    """Skips `train` while `is_idle`, since no code that could change a layer's mode runs between stacked epochs."""

    is_idle = False

    def train(self) -> None:
        if not self.is_idle:
            super().train()


class _Guard(FiniteGuard):
    """Does nothing while `is_idle`, since the stack then saves and checks the weights of all members at once."""

    is_idle = False

    def save(self) -> None:
        if not self.is_idle:
            super().save()

    def is_intact(self) -> bool:
        return self.is_idle or super().is_intact()


def _settings(read: Callable[[], dict[str, float]], position: Position, guard: _Guard) -> dict[str, float]:
    """The settings cannot change while the member is idle, so they are not read again."""
    return position.settings if guard.is_idle else read()


class Member:
    """Runs the fit's own loop. It trains alone at first, and for one epoch after its module or optimizer changes.

    Attributes:
        refusal: Why it trains alone from now on.
        sources: The training data, and the validation data if a stack can score that.
        layouts: The structure of their batches.
        tensors: The tensors that its loss reads, apart from the batch.
        trained: The parameters that get gradients, as one list for each parameter group that has any.
        recording_key: Equal for members that do the same operations with the same numbers, and can share a recording.
        signature: Equal for members that can share a stack.
        orders: The shuffled row orders of the coming epoch. Members of a stack share this, to draw each order once.
        copies: The stack's copies of `data_and_constants()`, kept to notice if the user's code changes the originals.
        validation: The totals of this epoch's validation, if the stack has computed them.
        leave: Takes it out of its stack. It is `None` while the member is in none.
    """

    def __init__(self, opening: AbstractContextManager[OpenFit | None], refusal: str | None) -> None:
        self.refusal, self.is_done = refusal, False
        self.copies: list[Tensor] = []
        self.validation: Totals | None = None
        self.leave: Callable[[], None] | None = None
        self.stacked_epochs = self.stacks = self.largest_stack = self._runs = self.bytes = 0
        self.sources: list[ReadAhead] = []
        self.layouts: list[Batch] = []
        self.tensors: list[Tensor] = []
        self.trained: list[list[Tensor]] = []
        self._trained_groups: list[int] = []
        self.recording_key: Hashable = None
        self.signature: Hashable = None
        self.orders: dict[Hashable, Tensor | None] = {}
        self._known: list[object] | None = None
        self._rng: dict[str, Any] | None = None
        self._fit = self._run_fit(opening)
        self.resume(None)

    @property
    def share_done(self) -> float:
        """The share of its epochs that are complete, or 0 once it has finished."""
        return 0 if self.is_done else self.loop.position.completed_epochs / self.loop.config.epochs

    def resume(self, has_trained: bool | None) -> None:
        """Run to the next pause or to the end. The paused epoch is trained alone, unless a stack `has_trained` it."""
        self.signature = None
        # The generators belong to the process. A stacked epoch draws only its order, for which the loop seeds them.
        if self._rng and (self.runs_user_code or not has_trained):
            self.loop.rng.load_state_dict(self._rng)
        try:
            self._fit.send(has_trained)
        except StopIteration:
            self.is_done = True
            return
        if self.runs_user_code or not has_trained:
            self._rng = self.loop.rng.state_dict()

    def finish_alone(self, refusal: str) -> None:
        self.refusal = refusal
        self.resume(False)

    def abort(self, error: BaseException) -> None:
        """End this fit after an error in another one, so that its `on_train_end` hooks still run."""
        with suppress(Exception, KeyboardInterrupt):
            self._fit.throw(KeyboardInterrupt() if isinstance(error, KeyboardInterrupt) else RuntimeError(error))

    def data(self, split: int, count: int | None = None) -> Batch:
        """The first `count` rows of the training (0) or validation (1) data, or all of them."""
        source, weigh = self.sources[split].plain, self.loop.class_weights
        rows = source.rows_at(slice(0, count or source.rows))
        batch = source.table.as_batch([column.take(rows, copy=False) for column in source.table.columns])
        return weigh(batch) if weigh and not split else batch

    def accumulator(self, split: int) -> MetricAccumulator:
        return cast(Evaluator, self.val_pass.plain).accumulator if split else self.loop.metrics

    def sizes(self) -> list[list[int]]:
        return [source.plain.sizes for source in self.sources]

    def form_of(self, split: int) -> str | None:
        """A key that is equal for members whose batches can be stacked. It is `None` if there is no such source."""
        if split >= len(self.sources):
            return None
        source = self.sources[split].plain
        columns = [(column.shape[1:], column.dtype) for column in source.table.columns]
        return repr((self.layouts[split], columns, source.steps))

    def constants(self) -> list[Tensor]:
        """Those of its `tensors` that training does not change. They may be shared with other models."""
        own = {*self.loop.setup.module.buffers(), *chain(*self.trained)}
        return [tensor for tensor in self.tensors if tensor not in own or not tensor.numel() or is_expanded(tensor)]

    def data_and_constants(self) -> list[Tensor]:
        return [*leaves([self.data(split) for split in range(len(self.sources))]), *self.constants()]

    def options(self) -> list[dict[str, Any]]:
        """The optimizer's options for each group in `trained`."""
        groups = self.loop.setup.optimizers.groups
        return [
            {key: value for key, value in group.items() if key not in _NOT_OPTIONS} | {"lr": float(group["lr"])}
            for group in map(groups.__getitem__, self._trained_groups)
        ]

    def describe(self) -> None:
        """Fill in `sources`, `layouts`, `tensors` and `recording_key`, before it joins a stack."""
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
        self.recording_key = guards.outline(), repr((heads, groups, self.layouts, bool(objective.metrics)))

    def remember_state(self) -> None:
        """Note the present state of the module and the optimizer, so that a later change can be noticed."""
        self.loop.step.before_user_code()
        self._known, self._runs = self._state(), self.accelerator.watch.runs

    def _run_fit(self, opening: AbstractContextManager[OpenFit | None]) -> Generator[None, bool | None, None]:
        with opening as opened:
            if opened is None:  # the fit has already run, as when the model overrides `fit`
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
                loop.evaluators.by_prefix.clear()  # `_validate` would keep this member in a reference cycle
                note = f"{self.stacked_epochs:,} of {loop.position.epoch:,} epochs, in a stack of {self.largest_stack}"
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
        """Whether nothing that a stack relies on has changed since `remember_state`."""
        if self.refusal or self._known is None:
            return False
        code = self.step.cache.code
        if self._runs == self.accelerator.watch.runs and code and not code.guards.has_drifted():
            return True
        self._runs = self.accelerator.watch.runs
        return self._state() == self._known and (
            not self.copies or all(map(torch.equal, self.copies, self.data_and_constants()))
        )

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
        has_trained = yield
        self.loop.stopwatch.switch("other")
        if has_trained and has_order:
            loop.batches.skip_pass()
        return has_trained

    def _count_epoch(self) -> None:
        """Advance the counters as `train_epoch` would have, after a stack has trained the epoch."""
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
            self.remember_state()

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
            self.remember_state()
        self.leave, self.copies, self.validation, self.orders = None, [], None, {}

    def _state(self) -> list[object]:
        """A value that differs after any change to the code, to what the code reads, or to the optimizer's tensors."""
        cache, optimizer = self.step.cache, self.loop.setup.optimizers.first
        states = [value for state in optimizer.state.values() for value in state.values()]
        groups = [(*map(id, group["params"]), bool(group.get("momentum"))) for group in optimizer.param_groups]
        memory = [private.storage_id(value) for value in states if isinstance(value, Tensor)]
        steps = {float(own["step"]) - self.loop.position.step for own in optimizer.state.values() if "step" in own}
        return [cache.is_pure(), cache.version, why_not_now(self.loop, self.step), groups, memory, steps]
