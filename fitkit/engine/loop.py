"""The training loop."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from fitkit._utils.rng import RNGState, derive_seed
from fitkit.data.batch import Batch
from fitkit.data.fit_data import FitData
from fitkit.engine.accumulation import Accumulation, MicroBatch
from fitkit.engine.callback import CallbackList, Logs
from fitkit.engine.config import FitConfig
from fitkit.engine.divergence import FiniteGuard
from fitkit.engine.epochs import EpochIterator
from fitkit.engine.modes import Modes
from fitkit.engine.notes import Notes, Storage
from fitkit.engine.setup import TrainSetup
from fitkit.engine.step import Step
from fitkit.history import History, plain
from fitkit.objectives.accumulator import MetricAccumulator
from fitkit.objectives.class_weights import ClassWeights
from fitkit.objectives.forward import Result, explaining_misfit
from fitkit.optim.optimizers import reset_optimizer


class FitLoop:
    """One fit. `model` is only handed to callbacks, and told the epoch and History."""

    def __init__(
        self,
        model: Any,
        setup: TrainSetup,
        config: FitConfig,
        data: FitData,
        hooks: CallbackList,
        step: Step,
        evaluators: Mapping[str, Callable[[], dict[str, float]]],
    ) -> None:
        self.model, self.setup, self.config, self.data, self.hooks = model, setup, config, data, hooks
        self.step, self.evaluators, self.dist = step, evaluators, data.dist
        self.history = History()
        self.modes = Modes(setup.module, step.before_user_code)
        self.rng = RNGState(setup.device, data.train.generator)
        self.seed = self._seed_for_rank()
        self.feed = EpochIterator(data.train, config.steps_per_epoch, setup.device, self.seed)
        self.accumulation = Accumulation(setup, self.dist, step.before_user_code)
        self.accumulator = MetricAccumulator(setup.objective, setup.device, self.dist, step.before_user_code)
        self.guard = FiniteGuard(setup.module)
        self.class_weights = None
        if config.class_weight is not None:
            self.class_weights = ClassWeights(config.class_weight, data, setup.objective.loss.output_spec)

        self.updates = 0
        self.epoch = 0  # completed epochs
        self.batch = 0  # completed batches of the epoch under way
        self.logs: Logs = {}
        self.batch_logs: dict[str, list[float]] = defaultdict(list)
        self.epoch_settings: dict[str, float] = {}
        self.notes, self.storage = Notes(), Storage()
        self.cleanup = ExitStack()

    def fit(self) -> History:
        with self.cleanup as afterwards:
            afterwards.enter_context(torch.enable_grad())
            afterwards.enter_context(self.modes.kept())
            afterwards.callback(self.setup.settings.give_back)
            if self.seed is not None:
                afterwards.enter_context(RNGState(self.setup.device).seeded(self.seed))
            self._attach_callbacks()
            try:
                self._begin()
                while self.epoch < self.config.epochs and not self.model.stop_training:
                    self._epoch(self.epoch + 1)
            except BaseException as error:
                self._note_failure(error)
                raise
            else:
                self.history.stop_reason = self._reason_to_stop() or "completed"
            finally:
                self._end()
        return self.history

    def _begin(self) -> None:
        self.model.history, self.model.epoch, self.model.stop_training = self.history, 0, False
        self.history.start(self.setup.settings.current())
        self.modes.train()
        self._call(self.hooks.of("on_train_begin"), {})
        if self.storage.resume:
            self.storage.resume(self)
        self._call(self.hooks.of("started"))

    def _epoch(self, epoch: int) -> None:
        hooks = self.hooks
        self.model.epoch = epoch
        if not self.batch:  # otherwise a resume has landed inside this epoch
            self.accumulator.reset()
            self.logs = {}
            self.modes.train()
            self._call(hooks.epoch_begin, epoch, self.logs)
            self.epoch_settings = self.setup.settings.current()
        self.guard.save()

        self._train()
        logs = self._training_logs(epoch)
        self.dist.share_buffers(self.setup.module)
        self._call(hooks.before_validation)
        if self.config.validates(epoch):
            for prefix, evaluate in self.evaluators.items():
                logs |= {prefix + name: value for name, value in evaluate().items()}

        self._call(hooks.loggers, epoch, logs)
        if self.dist.size > 1:
            logs = self.dist.broadcast({name: plain(name, value) for name, value in logs.items()})
            self._agree_on_stopping()
        self._call(hooks.monitors, epoch, logs)
        self.history.append(logs, self.epoch_settings)
        self.epoch, self.batch = epoch, 0
        self.setup.epochs_trained += 1
        self.history.stop_reason = self._reason_to_stop()
        self._call(hooks.outputs, epoch, logs)

    def _train(self) -> None:
        step, accumulator, hooks = self.step, self.accumulator, self.hooks
        has_batch_hooks = bool(hooks.batch_begin or hooks.batch_end)
        batches: Iterable[tuple[Batch, bool]] = self.feed
        if weigh := self.class_weights:
            batches = ((weigh(batch), is_counted) for batch, is_counted in batches)
        for micro in self.accumulation(batches):
            if has_batch_hooks:
                batch_logs: Logs = {}
                self._call(hooks.batch_begin, self.batch + 1, batch_logs)
            result = self._backward(micro) if self.updates or self.batch else self._first_backward(micro)
            if micro.is_last:
                step.update(result, partial(self._backward, micro))
                self.updates += 1
            if micro.is_counted:
                accumulator.add(result, micro.batch)
            self.batch += 1
            if has_batch_hooks:
                self._end_batch(result, batch_logs)
            if micro.is_last:
                self._call(hooks.after_update)
                if has_batch_hooks and self.model.stop_training:
                    break
        self.feed.end_epoch()

    def _backward(self, micro: MicroBatch) -> Result:
        if micro.is_first:
            self.step.zero_grad()
        return self.step.backward(micro)

    def _first_backward(self, micro: MicroBatch) -> Result:
        """The first forward pass shows whether data, module, loss and metrics fit together."""
        with explaining_misfit(micro.batch):
            result = self._backward(micro)
        self.accumulator.check_metrics(result, micro.batch)
        if self.class_weights:
            self.class_weights.check_classes()
        return result

    def _end_batch(self, result: Result, logs: Logs) -> None:
        measured = {name: float(value) for name, value in result.items() if name != "output"}
        logs |= measured
        self._call(self.hooks.batch_end, self.batch, logs)
        for name, value in logs.items():
            if name not in measured and isinstance(value := plain(name, value), int | float):
                self.batch_logs[name].append(value)
        self._agree_on_stopping()

    def _training_logs(self, epoch: int) -> Logs:
        logs = self.accumulator.means()
        if not (math.isfinite(logs["loss"]) and self.guard.is_intact()):
            raise FloatingPointError(
                f"Training stopped being finite in epoch {epoch}, whose updates were undone. "
                "Try a smaller lr, standardized inputs or clip_grad_norm=1.0."
            )
        from_batch_hooks = {name: sum(values) / len(values) for name, values in self.batch_logs.items()}
        self.batch_logs.clear()
        return logs | from_batch_hooks | self.logs

    def _note_failure(self, error: BaseException) -> None:
        reasons = {KeyboardInterrupt: "interrupted", FloatingPointError: "diverged"}
        self.history.stop_reason = reasons.get(type(error), "error")
        # An error can also be a symptom of weights that are no longer finite, as BCELoss's is.
        if not self.guard.is_intact() or (self.batch and self.history.stop_reason == "diverged"):
            self.guard.restore()
            for optimizer in self.setup.optimizers:
                reset_optimizer(optimizer)  # its state is spoilt too
            self.notes.weights_kept = f"the weights from the start of epoch {self.epoch + 1}"
            if self.history.stop_reason == "error":
                self.history.stop_reason = "diverged"
                raise FloatingPointError(f"Training stopped being finite in epoch {self.epoch + 1}.") from error
        elif not self.updates:
            self.guard.restore()  # a refused batch has still moved BatchNorm's statistics

    def _end(self) -> None:
        last_logs = self.history.row(self.epoch) if self.epoch else {}
        with ExitStack() as each_even_if_one_fails:
            for hook in reversed(self.hooks.of("on_train_end")):
                each_even_if_one_fails.callback(hook, last_logs)
            for hook in reversed([self.step.before_user_code, *self.hooks.of("finish")]):
                each_even_if_one_fails.callback(hook)

    def steer(self, name: str, who: str) -> None:
        """Let one thing, and no second, change a setting for the length of this fit."""
        if name in self.notes.steered:
            raise ValueError(f"Both {self.notes.steered[name]} and {who} would change {name}. Keep one of them.")
        self.setup.settings.borrow(name)
        self.notes.steered[name] = who

    def _attach_callbacks(self) -> None:
        for callback in self.hooks.callbacks:
            callback.model = self.model
        for callback in reversed(self.hooks.built_in):  # a checkpoint first: the others ask what it holds
            callback.run = self
            self.cleanup.callback(delattr, callback, "run")
            callback.attach()
        self._call(self.hooks.of("check"))

    def _reason_to_stop(self) -> str | None:
        return self.history.stop_reason or ("callback" if self.model.stop_training else None)

    def _agree_on_stopping(self) -> None:
        self.model.stop_training = bool(self.dist.sum(self.model.stop_training))

    def _seed_for_rank(self) -> int | None:
        """Rank 0 draws what a single process would. The others need dropout of their own."""
        if self.dist.rank == 0:
            return self.config.seed
        seed = torch.initial_seed() + self.setup.epochs_trained if self.config.seed is None else self.config.seed
        return derive_seed(seed, 0, self.dist.rank)

    def _call(self, hooks: list[Callable[..., None]], *arguments: Any) -> None:
        for hook in hooks:
            self.step.before_user_code()
            hook(*arguments)
