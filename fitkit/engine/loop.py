"""The training loop."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Protocol

import torch

from fitkit._utils.cleanup import call_each
from fitkit._utils.modes import Modes
from fitkit._utils.rng import RNGState
from fitkit._utils.signals import Signals
from fitkit._utils.types import Stateful
from fitkit.config.fit_config import FitConfig
from fitkit.config.train_setup import TrainSetup
from fitkit.data.dist import SINGLE_PROCESS
from fitkit.data.fit_data import FitData
from fitkit.engine.accumulation import Accumulation, MicroBatch
from fitkit.engine.callback import Logs, Priority
from fitkit.engine.callback_list import CallbackList
from fitkit.engine.divergence import FiniteGuard
from fitkit.engine.epochs import EpochIterator
from fitkit.engine.evaluation import Evaluators
from fitkit.engine.position import EpochLogs, Position
from fitkit.engine.step import Step
from fitkit.history import History, plain
from fitkit.objectives.accumulator import MetricAccumulator
from fitkit.objectives.class_weights import ClassWeights
from fitkit.objectives.forward import NOT_LOGGED, Result, explaining_misfit
from fitkit.objectives.mistakes import refusing_mistakes
from fitkit.optim.resetting import reset_optimizer
from fitkit.optim.update_check import UpdateCheck
from fitkit.outcome import Outcome, StopReason
from fitkit.saving.identity import Identity
from fitkit.saving.serializer import FitSerializer

_FIRST_REASONS: tuple[StopReason, ...] = ("early_stopping", "time_limit")


class FitOwner(Protocol):
    """The attributes of `Model` that the loop shares with the callbacks."""

    epoch: int
    history: History | None
    stop_training: bool


class FitLoop:
    """Runs one fit: it trains and validates each epoch, and calls the callbacks."""

    def __init__(
        self,
        model: FitOwner,
        setup: TrainSetup,
        config: FitConfig,
        data: FitData,
        step: Step,
        evaluators: Evaluators,
        callbacks: CallbackList,
    ) -> None:
        self.model, self.setup, self.config, self.data, self.dist = model, setup, config, data, data.dist
        self.step, self.evaluators, self.callbacks, self.stopwatch = step, evaluators, callbacks, callbacks.stopwatch
        self.history, self.position, self.epoch_logs = History(), Position(), EpochLogs()
        self.seed = data.dist.own_seed(config.seed, setup.epochs_trained)
        self.rng = RNGState(setup.device, data.train.generator)
        self.batches = EpochIterator(data.train, config.steps_per_epoch, setup.device, self.seed, step.before_user_code)
        self.batches.earlier_epochs = setup.epochs_trained
        weights = config.class_weight
        self.class_weights = None if weights is None else ClassWeights(weights, data, setup.objective)
        self.accumulation = Accumulation(setup, data.dist, self.class_weights, step.before_user_code)
        self.metrics = MetricAccumulator(setup.objective, setup.device, data.dist, step.before_user_code)
        self.modes = Modes(setup.module, step.before_user_code, setup.held)
        self.guard = FiniteGuard(setup.module)
        self.updates = UpdateCheck(setup.optimizers, setup.settings, config.epochs)
        self.finalizers: list[Callable[[], object]] = []
        self.outcome = Outcome()
        self.is_saved = any(each.priority >= Priority.CHECKPOINT for each in self.callbacks.by_name.values())
        self.is_cut_short = False
        self.signals = Signals([signal.SIGINT, *[signal.SIGTERM] * self.is_saved], self._may_interrupt)

        shared: dict[str, Stateful] = {"position": self.position, "history": self.history, "modes": self.modes}
        shared |= {"step": step, "callbacks": self.callbacks, "holdout": data.holdout, "updates": self.updates}
        # The random generators load last, because `batches` draws from them to return to the saved batch.
        own: dict[str, Stateful] = {"logs": self.epoch_logs, "metrics": self.metrics, "batches": self.batches}
        identity = Identity(setup, config, data, self.class_weights, callbacks.monitored)
        self.serializer = FitSerializer(identity, shared, own | {"rng": self.rng})

    def fit(self) -> History:
        with self.signals, self.running():
            while self.next_epoch():
                self.begin_epoch()
                self.end_epoch(self.train_epoch())
        return self.history

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set up before the first epoch, and clean up after the last one, however the fit ends."""
        with ExitStack() as stack:
            stack.callback(self.serializer.files.release)
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self.modes.kept())
            stack.callback(self.setup.settings.end_overrides)
            if self.seed is not None:
                stack.enter_context(RNGState(self.setup.device).seeded(self.seed))
            stack.callback(self._finalize)
            self.model.stop_training = False
            self.callbacks.call("on_setup")
            self.serializer.check(self.config.epochs, self.is_saved)
            try:
                self._begin()
                yield
                if self.position.step and self.reason_to_stop() in (None, "early_stopping"):
                    self.updates.check(self.setup.options.has_own_step)
            except BaseException as error:
                self.signals.is_ending = True
                self._note_failure(error)
                raise
            else:
                self.history.stop_reason = self.reason_to_stop() or "completed"
            finally:
                self._end()

    def reason_to_stop(self) -> StopReason | None:
        return self.history.stop_reason or ("callback" if self.model.stop_training else None)

    def validates(self, epoch: int) -> bool:
        return epoch % self.config.val_every == 0 or self.history.stop_reason == "time_limit"

    def _begin(self) -> None:
        model, history = self.model, self.history
        model.history, model.epoch = history, self.position.completed_epochs
        if not self.serializer.is_resumed:
            history.start(self.setup.settings.logged())
        self.modes.train()
        self.callbacks.call("on_train_begin", {})
        if self.serializer.is_resumed:
            # A fit that a callback stopped stays finished, unless it is resumed with strict=False.
            is_final = history.stop_reason in ("callback", "early_stopping") and self.serializer.is_strict
            history.stop_reason = history.stop_reason if is_final else None
            self.serializer.load()
            model.stop_training |= history.stop_reason is not None
        self._agree_on_stopping()

    def next_epoch(self) -> bool:
        """Move on to the next epoch. Returns False if none is left."""
        if self.position.completed_epochs >= self.config.epochs or self.model.stop_training:
            return False
        self.model.epoch = self.position.epoch = self.position.completed_epochs + 1
        return True

    def begin_epoch(self) -> None:
        self._switch_optimizers(True)
        if not self.position.batch:  # otherwise the fit was resumed in the middle of this epoch
            self.modes.train()
            self.batches.begin_epoch()
            self.callbacks.call("on_epoch_begin", self.position.epoch, self.epoch_logs.of_epoch)
            self.position.settings = self.setup.settings.logged()
        self.guard.save()

    def train_epoch(self) -> Logs:
        """Train on the batches that are left in this epoch, and return the means over all of its batches."""
        try:
            self.train_batches()
        except Exception:
            self._save_if_signalled()
            raise
        self.batches.end_epoch()
        self.is_cut_short = self.history.stop_reason == "time_limit"
        epoch, logs = self.position.epoch, self.metrics.means()
        if not (math.isfinite(logs["loss"]) and self.guard.is_intact()):
            advice = (
                " To resume with such a change, use Checkpoint(resume=True, strict=False). "
                "If that diverges too, the saved weights are already unusable, so delete the checkpoint."
            )
            raise FloatingPointError(
                f"Training stopped being finite in epoch {epoch}, so that epoch's updates were undone. "
                "Try a smaller lr, standardized inputs or clip_grad_norm=1.0." + advice * self.is_saved
            )
        if self.setup.options.has_own_step and not self.updates.has_updated:
            self.updates.has_updated = self.guard.has_moved()
        return logs

    def end_epoch(self, logs: Logs) -> None:
        epoch = self.position.epoch
        self._switch_optimizers(False)
        self.metrics.reset()
        logs |= self.epoch_logs.pop()
        self.dist.share_buffers(self.setup.module)
        if self.evaluators.by_prefix and self.validates(epoch):
            self.callbacks.call("on_validation_begin", logs)
            self.stopwatch.switch("validation")
            for prefix, evaluate in self.evaluators.by_prefix.items():
                scores = self.signals.outliving_workers(evaluate, self.dist.size == 1)
                logs |= {prefix + name: value for name, value in scores.items()}
            self.stopwatch.switch("other")
            self.callbacks.call("on_validation_end", logs)
        self._log_epoch(epoch, logs)

    def train_batches(self, until: Callable[[], bool] | None = None) -> None:
        position, callbacks = self.position, self.callbacks
        has_batch_hooks = bool(callbacks.hooks("on_train_batch_begin") or callbacks.hooks("on_train_batch_end"))
        step_hooks = callbacks.hooks("on_optimizer_step")
        # If `on_epoch_begin` asked to stop, the whole epoch still runs, unless there are batch hooks.
        may_stop = has_batch_hooks or not self._agree_on_stopping()
        for micro in self.stopwatch.alternating(self.accumulation(self.batches), "data", "step"):
            if has_batch_hooks:
                batch_logs: Logs = {}
                callbacks.call("on_train_batch_begin", position.batch + 1, batch_logs)
            result = self._backward(micro) if position.step or position.batch else self._first_backward(micro)
            if micro.is_last:
                self.step.update(result, partial(self._backward, micro))
                position.step += 1
                if not (self.updates.has_updated or self.setup.options.has_own_step):
                    self.updates.note_step()
            if micro.is_counted:
                self.metrics.add(result, micro.batch)
            position.batch += 1
            if has_batch_hooks:
                self._end_batch(result, batch_logs)
            if micro.is_last:
                if self.signals.pending or self.dist.size > 1:
                    self._agree_on_interrupt()
                for hook in step_hooks:
                    hook(position.step)
                if self.signals.is_due:
                    self._deliver_signal()
                if (may_stop and self._agree_on_stopping()) or (until and until()):
                    break
        self.stopwatch.switch("other")

    def _backward(self, micro: MicroBatch) -> Result:
        if micro.is_first:
            self.step.zero_grad()
        return self.step.backward(micro)

    def _first_backward(self, micro: MicroBatch) -> Result:
        """Run the first batch, and check that the data, module, loss and metrics fit together."""
        module, size, trained = self.setup.module, self.data.train.batch_size, self.setup.objective.parameters()
        rows = min(size, self.data.train.rows or size) if size and self.config.shuffle else None
        with refusing_mistakes(module, vars(self.model), trained.values(), rows), explaining_misfit(micro.batch):
            result = self._backward(micro)
        if self.setup.options.has_own_step and self.batches.length != 1:  # to see whether later steps move them
            self.guard.add_new()
        self.setup.optimizers.check_gradients()
        self.metrics.check_metrics(result, micro.batch, self.data.longest_pass(self.config.steps_per_epoch))
        self.setup.objective.heads.check_classes()
        if self.class_weights:
            self.class_weights.check_classes()
        return result

    def _end_batch(self, result: Result, logs: Logs) -> None:
        measured = {name: float(value) for name, value in result.items() if name not in NOT_LOGGED}
        logs |= measured
        self.callbacks.call("on_train_batch_end", self.position.batch, logs)
        self.epoch_logs.add_batch({name: value for name, value in logs.items() if name not in measured})

    def _log_epoch(self, epoch: int, logs: Logs) -> None:
        # Hooks see the settings too. Adding 0.0 makes a new float, so `is` can tell whether a hook replaced it.
        settings = {name: v + 0.0 for name, v in self.position.settings.items() if "/" not in name and name not in logs}
        logs |= settings
        self._call_epoch_end(epoch, logs, -math.inf, Priority.MONITOR)
        if self.dist.size > 1:
            own = {name: plain(name, value) for name, value in logs.items() if value is not settings.get(name)}
            logs = settings | self.dist.broadcast(own)
        self._call_epoch_end(epoch, logs, Priority.MONITOR, Priority.OUTPUT)
        measured = {name: value for name, value in logs.items() if name not in settings or value is not settings[name]}
        self.history.append(measured, self.position.settings)
        self.position.completed_epochs, self.position.batch = epoch, 0
        self.setup.epochs_trained += 1
        for first, below in ((Priority.OUTPUT, Priority.CHECKPOINT), (Priority.CHECKPOINT, math.inf)):
            self.history.stop_reason = self.reason_to_stop()
            self._agree_on_interrupt()
            self._call_epoch_end(epoch, logs, first, below)
        if self.signals.is_due:
            self._deliver_signal()

    def _call_epoch_end(self, epoch: int, logs: Logs, first: float, below: float) -> None:
        self.callbacks.call("on_epoch_end", epoch, logs, first=first, below=below)
        self._agree_on_stopping()

    def _note_failure(self, error: BaseException) -> None:
        reasons: dict[type, StopReason] = {KeyboardInterrupt: "interrupted", FloatingPointError: "diverged"}
        reason: StopReason = reasons.get(type(error), "interrupted" if self.signals.has_delivered else "error")
        self.history.stop_reason = reason
        # Weights that are no longer finite can also cause other errors, such as a range check in a loss.
        if not self.guard.is_intact() or (self.position.batch and reason == "diverged"):
            self.guard.restore()
            for optimizer in self.setup.optimizers:
                reset_optimizer(optimizer)  # its state may not be finite either
            self.outcome.weights = "epoch_start"
            if reason == "error":
                self.history.stop_reason, epoch = "diverged", self.position.completed_epochs + 1
                raise FloatingPointError(f"Training stopped being finite in epoch {epoch}.") from error
        elif not self.position.step:
            self.guard.restore()  # a rejected first batch has already changed BatchNorm's statistics

    def _end(self) -> None:
        self.signals.is_ending, epoch = True, self.position.completed_epochs
        logs = self.history.row(epoch) if epoch else {}
        call_each([self._finalize, *(partial(hook, logs) for hook in self.callbacks.hooks("on_train_end"))])

    def _finalize(self) -> None:
        finalizers, self.finalizers = self.finalizers, []
        self.setup.settings.recomputed.clear()
        call_each([self.step.before_user_code, partial(self._switch_optimizers, False), *finalizers])

    def _switch_optimizers(self, training: bool) -> None:
        if self.setup.optimizers.with_modes and self.setup.optimizers.is_training != training:
            self.step.before_user_code()
            self.setup.optimizers.train(training)

    def _may_interrupt(self) -> bool:
        """Whether a signal may act at once: in validation or a user's hook, if no checkpoint has to be saved."""
        in_users_hook = any(hook.is_users for hook in self.callbacks.running)
        is_validating = self.stopwatch.part == "validation"
        return in_users_hook if self.signals.is_ending else not self.is_saved and (in_users_hook or is_validating)

    def _agree_on_interrupt(self) -> None:
        """Share a signal between the processes, so that all of them save the checkpoint at the same step."""
        dist = self.dist if self.is_saved else SINGLE_PROCESS
        self.signals.agree(dist.sum, dist.gather)

    def _save_if_signalled(self) -> None:
        """Save now if a signal has killed the loader's workers, because the fit cannot reach another step."""
        if self.signals.pending and self.dist.size == 1 and self.batches.rewind(self.setup.options.accumulate):
            self.signals.is_due = True
            self.callbacks.call("on_optimizer_step", self.position.step, first=Priority.CHECKPOINT)
            self._deliver_signal()

    def _deliver_signal(self) -> None:
        self.step.before_user_code()
        self.signals.deliver()

    def _agree_on_stopping(self) -> bool:
        """Return whether to stop. If one process asks to stop, all of them do."""
        if self.dist.size > 1 and self.dist.sum(self.model.stop_training):
            reasons = self.dist.gather(self.history.stop_reason)
            self.model.stop_training = True
            self.history.stop_reason = next((each for each in _FIRST_REASONS if each in reasons), "callback")
        return self.model.stop_training
