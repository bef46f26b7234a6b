"""One fit of an experiment, which pauses wherever a stack could train the rest of an epoch for it."""

from collections.abc import Callable, Generator, Hashable
from contextlib import AbstractContextManager, suppress
from typing import Any, cast

import torch
from torch import Tensor

from fitkit._utils import private
from fitkit._utils.snapshot import tensors_of
from fitkit.accel.accelerator import OpenFit
from fitkit.accel.inference import FastPass
from fitkit.accel.sources import ReadAhead
from fitkit.accel.stacking.admission import TOO_FEW, held_bytes, runs_user_code, why_not_at_all, why_not_now
from fitkit.accel.stacking.view import VALIDATION, View
from fitkit.accel.step import FastStep
from fitkit.engine.callback import Logs
from fitkit.objectives.accumulator import Totals
from fitkit.optim.optimizers import held_by
from fitkit.outcome import STACKED, Shortcut

NEVER_READY = "it ended too soon, or something that it reads, such as model.epoch, kept changing"
DIVERGED = "it diverged before a stack had trained an epoch for it"


class Member:
    """Runs the fit's own loop. It takes its first step alone, and one more after its module or optimizer changes.

    Attributes:
        refusal: Why it trains alone from now on.
        signature: Equal for members that can share a stack. It is `None` once the member has trained again.
        orders: The shuffled row orders of the coming epoch. Members of a stack share this, to draw each order once.
        copies: The stack's copies of its constants and data, kept to notice if the user's code changes the originals.
        validation: The totals of this epoch's validation, if the stack has computed them.
        leave: Takes it out of its stack. It is `None` while the member is in none.
    """

    view: View

    def __init__(self, opening: AbstractContextManager[OpenFit | None], refusal: str | None) -> None:
        self.refusal, self.is_done = refusal, False
        self.signature: Hashable = None
        self.orders: dict[Hashable, Tensor | None] = {}
        self.copies: list[Tensor] = []
        self.validation: Totals | None = None
        self.leave: Callable[[], None] | None = None
        self.stacked_epochs = self.stacks = self.largest_stack = self._runs = self.bytes = 0
        self._with_gradients: set[Tensor] = set()
        self._known: list[object] | None = None
        self._rng: dict[str, Any] | None = None
        self._fit = self._run_fit(opening)

    @property
    def share_done(self) -> float:
        """The share of its epochs that are complete, or 0 once it has finished."""
        return 0 if self.is_done else self.loop.position.completed_epochs / self.loop.config.epochs

    def resume(self, has_trained: bool | None) -> None:
        """Run to the next pause or to the end.

        The first call passes `None`. Later, the paused epoch is trained alone unless a stack `has_trained` it.
        """
        self.signature = None
        # The generators belong to the process. A stacked epoch draws only its order, for which the loop seeds them.
        if self._rng and (self.runs_user_code or not has_trained):
            self.loop.rng.load_state_dict(self._rng)
        try:
            self._fit.send(has_trained)
        except StopIteration:
            self.is_done = True
            return
        if self.runs_user_code or not has_trained or not self.leave:
            self._rng = self.loop.rng.state_dict()

    def finish_alone(self, refusal: str) -> None:
        self.refusal = refusal
        self.resume(False)

    def abort(self, error: BaseException) -> None:
        """End this fit after an error in another one, so that its `on_train_end` hooks still run."""
        with suppress(Exception, KeyboardInterrupt):
            self._fit.throw(KeyboardInterrupt() if isinstance(error, KeyboardInterrupt) else RuntimeError(error))

    def new_view(self) -> View:
        self.view = View(self.loop, self._val_pass, self._with_gradients)
        return self.view

    def remember_state(self) -> None:
        """Note the present state of the module and the optimizer, so that a later change can be noticed."""
        self._step.before_user_code()
        self._known, self._runs = self._state(), self._step.watch.runs

    def leave_stack(self) -> None:
        if self.leave:
            self.leave()
            self.remember_state()
        self.leave, self.copies, self.validation, self.orders = None, [], None, {}

    def _run_fit(self, opening: AbstractContextManager[OpenFit | None]) -> Generator[None, bool | None, None]:
        with opening as opened:
            if opened is None:  # the fit has already run, as when the model overrides `fit`
                return
            self.loop, self._accelerator = loop, accelerator = opened
            self._step = cast(FastStep, loop.step)
            self._val_pass = cast("FastPass[dict[str, float]]", loop.evaluators.by_prefix.get("val_"))
            try:
                with loop.running():
                    self.refusal = self.refusal or why_not_at_all(loop)
                    self.runs_user_code = runs_user_code(loop, accelerator)
                    if self._val_pass and not self.refusal:
                        loop.evaluators.by_prefix["val_"] = self._validate
                    while loop.next_epoch():
                        loop.end_epoch((yield from self._train_epoch()))
            finally:
                self.leave_stack()
                loop.evaluators.by_prefix.clear()  # `_validate` would keep this member in a reference cycle
                self.bytes = self.bytes or held_bytes(loop, tensors_of(loop.setup.module).values())
                accelerator.stacking = Shortcut(STACKED, self.stacked_epochs > 0, self._note())

    def _train_epoch(self) -> Generator[None, bool | None, Logs]:
        loop = self.loop
        # An idle member has nothing to prepare or check, since only the stack has touched it since the last epoch.
        is_idle = self.leave is not None and not self.runs_user_code and self._is_unchanged()
        if not is_idle:
            loop.begin_epoch()
            if not (self.refusal or self._is_unchanged()):
                self._step_alone()
        steps_left = self._known and not self.refusal and (loop.batches.length or 0) - loop.position.batch
        if steps_left and (yield from self._pause(is_idle)):
            self._count(steps_left)
            if is_idle:
                loop.batches.end_epoch()
                return loop.metrics.means()
        else:
            self.leave_stack()
            if is_idle:
                loop.begin_epoch()
        return loop.train_epoch()

    def _step_alone(self) -> None:
        """Train until a step has been pure. It makes the engine's checks, and shows which parameters train."""
        self.leave_stack()
        loop, step, before = self.loop, self._step, self._step.masks.step
        loop.train_batches(until=lambda: step.masks.step > before)
        self.refusal, self._known = why_not_now(loop, step), None
        if not self.refusal and step.masks.step > before and not step.plain_steps_left:
            self._with_gradients = {p for p in held_by(loop.setup.optimizers.first) if p.grad is not None}
            self.remember_state()

    def _pause(self, is_idle: bool) -> Generator[None, bool | None, bool | None]:
        loop, train = self.loop, cast(ReadAhead, self.loop.data.train)
        key = loop.seed, loop.position.epoch, loop.config.shuffle, *train.plain.sizes
        if is_idle and key in self.orders:
            train.order = self.orders[key]
        else:
            loop.batches.open_pass()
            self.orders |= {key: train.order} if is_idle else {}
        self._accelerator.threads.restore()
        loop.stopwatch.switch("waiting")
        has_trained = yield
        loop.stopwatch.switch("other")
        return has_trained

    def _count(self, steps: int) -> None:
        """Advance the counters by the steps that a stack has taken."""
        loop = self.loop
        loop.batches.skip_pass()
        loop.position.step += steps
        loop.position.batch += steps
        loop.stopwatch.items += steps
        self._step.masks.step += steps
        self._step.optimizers.updates += steps
        self.stacked_epochs += 1
        if not loop.updates.has_updated:
            loop.updates.note_step()

    def _validate(self) -> dict[str, float]:
        found, self.validation = self.validation, None
        if found is None or self._runs != self._step.watch.runs:
            return dict(self._val_pass())
        (accumulator := self.view.accumulator(VALIDATION)).reset()
        accumulator.add_totals(found)
        return accumulator.means()

    def _is_unchanged(self) -> bool:
        """Whether all that a stack relies on is as it was at `remember_state`."""
        code, runs = self._step.cache.code, self._step.watch.runs
        if self._known and (self._runs != runs or not code or code.guards.has_drifted()):
            now = self.view.constants_and_data() if self.copies else []
            is_same = self._state() == self._known and all(map(torch.equal, self.copies, now))
            self._known, self._runs = self._known if is_same else None, runs
        return self._known is not None

    def _state(self) -> list[object]:
        """A value that differs after any change to the code, to what the code reads, or to the optimizer's tensors."""
        cache, optimizer = self._step.cache, self.loop.setup.optimizers.first
        states = [value for state in optimizer.state.values() for value in state.values()]
        groups = [(*map(id, group["params"]), bool(group.get("momentum"))) for group in optimizer.param_groups]
        memory = [private.storage_id(value) for value in states if isinstance(value, Tensor)]
        steps = {float(own["step"]) - self.loop.position.step for own in optimizer.state.values() if "step" in own}
        return [cache.is_pure(), cache.version, why_not_now(self.loop, self._step), groups, memory, steps]

    def _note(self) -> str:
        if not self.stacked_epochs:
            return self.refusal or (DIVERGED if self.loop.history.stop_reason == "diverged" else NEVER_READY)
        note = f"{self.stacked_epochs:,} of {self.loop.position.epoch:,} epochs, in a stack of {self.largest_stack}"
        return note if self.refusal in (None, TOO_FEW) else f"{note}; then {self.refusal}"
