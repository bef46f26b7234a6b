"""The training loop."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from fitkit._utils.rng import RNGState, derive_seed
from fitkit._utils.snapshot import FiniteGuard
from fitkit.data.batch import Blank
from fitkit.engine.accumulator import MetricAccumulator
from fitkit.engine.callback import CallbackList, Logs
from fitkit.engine.config import FitConfig
from fitkit.engine.distributed import share_buffers
from fitkit.engine.epochs import EpochIterator, MicroBatch, augmented, in_updates
from fitkit.engine.evaluation import Evaluator
from fitkit.engine.modes import Modes
from fitkit.engine.notes import Notes, Storage
from fitkit.engine.setup import TrainSetup
from fitkit.engine.step import Step
from fitkit.history import History, plain
from fitkit.objectives.forward import Result, explaining_misfit
from fitkit.optim.optimizers import reset_optimizer


class FitLoop:
    """One fit. `model` is only handed to callbacks, and told the epoch and History."""

    def __init__(self, model: Any, setup: TrainSetup, config: FitConfig, hooks: CallbackList) -> None:
        self.model, self.setup, self.config, self.hooks = model, setup, config, hooks
        self.dist = config.dist
        self.history = History()
        self.modes = Modes(setup.module)
        self.rng = RNGState(setup.device, config.train.generator)
        self.seed = self._seed_for_rank()
        self.feed = EpochIterator(config.train, config.steps_per_epoch, self.rng, self.seed)
        self.step = Step(setup, self.dist)
        self.accumulator = MetricAccumulator(setup, self.dist)
        self.guard = FiniteGuard(setup.module)
        self.validation = self._evaluation(config.val) if config.val else None
        self.train_evaluation = None
        if config.eval_train:
            self.train_evaluation = self._evaluation(config.train, with_metrics=False, most_batches=config.steps)

        # With no code of the user's between the epochs, nothing needs to be checked for changes.
        self._is_left_alone = hooks.only_watch and config.reads_only_arrays and setup.calls_only_the_module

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
        _call(self.hooks.of("on_train_begin"), {})
        if self.storage.resume:
            self.storage.resume(self)
        _call(self.hooks.of("started"))

    def _epoch(self, epoch: int) -> None:
        hooks = self.hooks
        self.model.epoch = epoch
        is_undisturbed = self._is_left_alone and self.step.is_pure
        if not self.batch:  # otherwise a resume has landed inside this epoch
            self.accumulator.reset()
            self.logs = {}
            if not is_undisturbed:
                self.modes.train()
                _call(hooks.epoch_begin, epoch, self.logs)
                self.epoch_settings = self.setup.settings.current()
        if not is_undisturbed:
            self.step.refresh()
        self.guard.save(self.modes.layers.values(), is_undisturbed)

        with self.step.threads_for(self.config.train):
            self._train()
            logs = self._training_logs(epoch)
            share_buffers(self.setup.module, self.dist)
            _call(hooks.before_validation)
            if self.config.validates(epoch):
                logs |= self._validation_logs(is_undisturbed)

        _call(hooks.loggers, epoch, logs)
        if self.dist.size > 1:
            logs = self.dist.broadcast({name: plain(name, value) for name, value in logs.items()})
            self._agree_on_stopping()
        _call(hooks.monitors, epoch, logs)
        self.history.append(logs, self.epoch_settings)
        self.epoch, self.batch = epoch, 0
        self.setup.epochs_trained += 1
        self.history.stop_reason = self._reason_to_stop()
        _call(hooks.outputs, epoch, logs)

    def _train(self) -> None:
        step, accumulator, hooks = self.step, self.accumulator, self.hooks
        has_batch_hooks = bool(hooks.batch_begin or hooks.batch_end)
        for batch, share, opens, closes in self._parts():
            if has_batch_hooks:
                batch_logs: Logs = {}
                _call(hooks.batch_begin, self.batch + 1, batch_logs)
                step.refresh()
            if step.updates or self.batch:
                result = step.gradients(batch, share, opens, closes)
            else:
                result = self._first_gradients(batch, share, opens, closes)
            if closes:
                step.update(batch, result)
            if type(batch) is not Blank:
                accumulator.add(result, batch)
            self.batch += 1
            if has_batch_hooks:
                self._end_batch(result, batch_logs)
            if closes:
                for hook in hooks.after_update:
                    hook()
                if has_batch_hooks and self.model.stop_training:
                    break
        self.feed.end_epoch()
        if not self._is_left_alone:
            step.hand_over_gradients()

    def _parts(self) -> Iterator[MicroBatch]:
        batches, options = self.feed.epoch(), self.setup.options
        if self.config.class_weights:
            batches = map(self.config.class_weights, batches)
        if options.augment:
            batches = augmented(batches, options.augment)
        return in_updates(batches, options.accumulate, self.setup.loss, self.dist)

    def _first_gradients(self, *part: Any) -> Result:
        """The first forward pass shows whether data, module, loss and metrics fit together."""
        with explaining_misfit(part[0]):
            result = self.step.gradients(*part)
        self.accumulator.check_metrics(result, part[0])
        if self.config.class_weights:
            self.config.class_weights.check_classes(self.setup.loss.output_spec.class_count)
        return result

    def _end_batch(self, result: Result, logs: Logs) -> None:
        self.step.hand_over_gradients()
        measured = {name: float(value) for name, value in result.items() if name != "output"}
        logs |= measured
        _call(self.hooks.batch_end, self.batch, logs)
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

    def _validation_logs(self, is_undisturbed: bool) -> Logs:
        logs = {}
        if self.train_evaluation:
            logs["train_eval_loss"] = self.train_evaluation(is_undisturbed=is_undisturbed)["loss"]
        if self.validation:
            logs |= {f"val_{name}": value for name, value in self.validation(is_undisturbed=is_undisturbed).items()}
        return logs

    def _note_failure(self, error: BaseException) -> None:
        reasons = {KeyboardInterrupt: "interrupted", FloatingPointError: "diverged"}
        self.history.stop_reason = reasons.get(type(error), "error")
        # An error can also be a symptom of weights that are no longer finite, as BCELoss's is.
        if not self.guard.is_intact() or (self.batch and self.history.stop_reason == "diverged"):
            self.guard.restore()
            reset_optimizer(self.setup.optimizer)  # its state is spoilt too
            self.notes.weights_kept = f"the weights from the start of epoch {self.epoch + 1}"
            if self.history.stop_reason == "error":
                self.history.stop_reason = "diverged"
                raise FloatingPointError(f"Training stopped being finite in epoch {self.epoch + 1}.") from error
        elif not self.step.updates:
            self.guard.restore()  # a refused batch has still moved BatchNorm's statistics

    def _end(self) -> None:
        last_logs = self.history.row(self.epoch) if self.epoch else {}
        with ExitStack() as each_even_if_one_fails:
            for hook in reversed(self.hooks.of("on_train_end")):
                each_even_if_one_fails.callback(hook, last_logs)
            for hook in reversed([self.step.finish, *self.hooks.of("finish")]):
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
        _call(self.hooks.of("check"))

    def _reason_to_stop(self) -> str | None:
        return self.history.stop_reason or ("callback" if self.model.stop_training else None)

    def _agree_on_stopping(self) -> None:
        self.model.stop_training = bool(self.dist.sum(self.model.stop_training))

    def _evaluation(self, source: Any, **options: Any) -> Evaluator:
        return Evaluator(self.setup, source, self.modes, self.dist, repeats=True, **options)

    def _seed_for_rank(self) -> int | None:
        """Rank 0 draws what a single process would. The others need dropout of their own."""
        if self.dist.rank == 0:
            return self.config.seed
        seed = torch.initial_seed() + self.setup.epochs_trained if self.config.seed is None else self.config.seed
        return derive_seed(seed, 0, self.dist.rank)


def _call(hooks: list[Callable[..., None]], *arguments: Any) -> None:
    for hook in hooks:
        hook(*arguments)
