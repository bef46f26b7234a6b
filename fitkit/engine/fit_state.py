"""What a callback sees of a fit, and what it can ask of it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Literal

from torch import Tensor

from fitkit._utils.checks import flag, one_of
from fitkit._utils.types import PathLike, StateDict
from fitkit.data.batch import Batch
from fitkit.data.dist import DistContext
from fitkit.data.forms import Data
from fitkit.data.source import Source
from fitkit.engine.callback import Callback, Priority
from fitkit.engine.loop import FitLoop
from fitkit.history import History
from fitkit.objectives.forward import Result
from fitkit.objectives.heads import SOLE_OUTPUT
from fitkit.objectives.metrics import Metric
from fitkit.optim.settings import Override
from fitkit.outcome import Outcome, StopReason

_SAVING_HOOKS = ("on_train_begin", "on_optimizer_step", "on_epoch_end")


class FitState:
    """The fit under way, which a callback finds as `self.model.fit_state`.

    Attributes:
        epochs: The length of the fit.
        history: The completed epochs.
        train_data: The training data. `train_batches` reads it without disturbing the fit.
        val_data: The validation data, if there is any.
        dist: This process's place among those of the job.
        callbacks: All callbacks in the order in which they run, by name.
        loss: The loss function or module, or that of each output by name, or `None` if the module computes its own.
        metrics: The metrics of `compile`, by name.
        earlier_epochs: The epochs that the model had been trained for when this fit was called.
        expected_logs: Add a name that you log in only some epochs, so that a monitor waits for it.
        outcome: How the fit ended. Callbacks fill it in, and the closing line describes it.
    """

    def __init__(self, loop: FitLoop) -> None:
        self._loop, self._running = loop, loop.callbacks.running
        self.epochs: int = loop.config.epochs
        self.history: History = loop.history
        self.train_data: Source = loop.data.train
        self.val_data: Source | None = loop.data.val
        self.dist: DistContext = loop.dist
        self.callbacks: Mapping[str, Callback] = loop.callbacks.by_name
        functions = loop.setup.objective.functions
        self.loss: Callable[..., object] | Mapping[str, object] | None = functions.get(SOLE_OUTPUT, functions)
        self.metrics: Mapping[str, Metric] = loop.setup.objective.metrics
        self.earlier_epochs: int = loop.setup.epochs_trained
        self.expected_logs: set[str] = set()
        self.outcome: Outcome = loop.outcome
        self._overriders: dict[str, str] = {}

    @property
    def epoch(self) -> int:
        """The epoch under way, or the last one begun. It is 0 before the first."""
        return self._loop.position.epoch

    @property
    def completed_epochs(self) -> int:
        """The number of epochs in the History."""
        return self._loop.position.completed_epochs

    @property
    def batch(self) -> int:
        """The batches completed in the epoch under way."""
        return self._loop.position.batch

    @property
    def batches_per_epoch(self) -> int | None:
        """The length of an epoch, if it is known."""
        return self._loop.batches.length

    @property
    def step(self) -> int:
        """The updates made in this fit, including those before a resume."""
        return self._loop.position.step

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the fit is ending, or `None` while it goes on."""
        return self._loop.reason_to_stop()

    @property
    def is_cut_short(self) -> bool:
        """Whether a time limit has ended the epoch under way, whose rest a resume will train."""
        return self._loop.is_cut_short

    @property
    def is_interrupted(self) -> bool:
        """Whether Ctrl-C or SIGTERM is waiting, and will end the fit after these hooks. This is the moment to save."""
        return self._loop.signals.is_due

    @property
    def differences(self) -> Mapping[str, str]:
        """From `on_train_begin` of a resume that is not strict: how the script differs from the checkpoint."""
        return self._loop.serializer.differences

    @property
    def changed_settings(self) -> set[str]:
        """The settings that those differences concern. They keep the values that they have after `on_train_begin`."""
        return self._loop.serializer.changed_settings

    @property
    def is_saved(self) -> bool:
        """Whether a callback at priority `CHECKPOINT` may save the fit."""
        return self._loop.is_saved

    @property
    def is_resumed(self) -> bool:
        """Whether the fit goes on from a checkpoint. Its counts and History are in place by `on_train_begin`."""
        return self._loop.serializer.is_resumed

    @property
    def frozen_batch_norms(self) -> list[str]:
        """The BatchNorm layers that stay in eval mode, since they came so inside a training module."""
        return self._loop.modes.frozen_batch_norms

    def validates(self, epoch: int) -> bool:
        """Whether `val_every` or a time limit asks for a validation in this epoch."""
        return self._loop.validates(epoch)

    def has_finite_weights(self) -> bool:
        """Whether the weights are finite on every process. All processes must ask together."""
        return not self.dist.sum(not self._loop.guard.is_intact())

    def train_batches(self) -> Iterator[Batch]:
        """An epoch's worth of training batches. The random generators are put back after the last one."""
        with self._loop.rng.kept():
            yield from self.train_data.batches(self._loop.config.steps_per_epoch)

    def compute(self, batch: Batch) -> Result:
        """The `"loss"` of a batch in the module's present mode. In training mode, BatchNorm's statistics move."""
        self._loop.setup.objective.check_can_score()
        return self._loop.setup.compute(batch)

    def evaluator(self, data: Data, prefix: str | None = None) -> Callable[[], dict[str, float]]:
        """Check `data` as `val` is checked, and return a function that scores it. All processes must call both.

        Give the `prefix` of the names that you log, so that a resume compares the data if a callback monitors them.
        """
        source = self._loop.data.open_like_val(data)
        if prefix:
            self._loop.serializer.identity.scored[prefix] = source
        return partial(self._loop.signals.outliving_workers, self._loop.evaluators.of(source), self.dist.size == 1)

    def stop(self, reason: Literal["callback", "early_stopping", "time_limit"] = "callback") -> None:
        """End the fit, as `stop_training` does. A resume goes on from the very step of a `"time_limit"`."""
        one_of("The reason to stop", reason, ("callback", "early_stopping", "time_limit"))
        self._loop.model.stop_training, self.history.stop_reason = True, reason

    def override(self, setting: str, by: str, *, exclusive: bool = False) -> Override:
        """In `on_setup`, take control of a setting for this fit only. Error messages call your callback `by`.

        Only one callback can control a setting. With `exclusive`, `model.set` refuses to change it too.
        """
        self._check_in_setup("override")
        if not isinstance(by, str):
            raise TypeError(f"by names who changes the setting: override({setting!r}, by='MyCallback').set({by!r}).")
        if setting in self._overriders:
            raise ValueError(f"Both {self._overriders[setting]} and {by} would change {setting}. Keep one of them.")
        override = self._loop.setup.settings.override(setting)
        self._overriders[setting] = by
        if flag("exclusive", exclusive):
            self._loop.setup.settings.reserve(setting, by)
        self.require_on_resume(f"what steers {setting}", by)
        return override

    def add_finalizer(self, function: Callable[[], object]) -> None:
        """Call `function` however the fit ends, even if it is refused, and before any `on_train_end`.

        This is the place to put the final weights in, or to undo `on_setup`. They run in the order added.
        """
        if not callable(function):
            raise TypeError(f"add_finalizer takes a function of no arguments, got {function!r}.")
        self._loop.finalizers.append(function)

    def claim_file(self, path: PathLike, by: str, overwrite: bool = False) -> Path:
        """Say in `on_setup` that you will write a file, and get its absolute path, which is locked for this fit.

        The fit is refused if another is writing that file, or if it would replace an earlier run's.
        """
        self._check_in_setup("claim_file")
        return self._loop.serializer.files.claim(path, by, flag("overwrite", overwrite))

    def require_on_resume(self, name: str, value: object, *, if_saved: bool = False) -> None:
        """Say in `on_setup` that a checkpoint of this fit may only be resumed with the same value.

        With `if_saved`, a checkpoint that lacks it is accepted, and the value may be a function.
        """
        self._check_in_setup("require_on_resume")
        identity = self._loop.serializer.identity
        (identity.optional if if_saved else identity.required)[name] = value

    def resumed_weights(self) -> dict[str, Tensor]:
        """In `on_train_begin` of a resume: the parameters and buffers that are about to be loaded."""
        return self._loop.serializer.saved_weights()

    def state_dict(self, path: PathLike | None = None) -> StateDict:
        """The whole fit, for `torch.save`. As in torch, its tensors are live. All processes must call this together.

        With the `path` where it will be stored, the checkpoint and the fit's other files can move together.
        """
        if not any(hook.name in _SAVING_HOOKS and hook.priority >= Priority.CHECKPOINT for hook in self._running):
            raise ValueError(
                f"A fit can go on exactly only if it is saved in {', '.join(_SAVING_HOOKS)}, after the other "
                "callbacks. Call state_dict there, and give the callback priority = fitkit.Priority.CHECKPOINT."
            )
        return self._loop.serializer.state_dict(path)

    def resume(self, state: StateDict, path: PathLike | None = None, *, strict: bool = True) -> None:
        """Ask in `on_setup` to go on from a `state_dict`, or one just read from `path`. `strict` is `Checkpoint`'s."""
        self._check_in_setup("resume")
        if not isinstance(state, dict):
            raise TypeError(f"resume takes a state_dict, as in resume(torch.load(path), path); got {state!r:.80}.")
        self._loop.serializer.request(state if path else copy.deepcopy(state), path, strict)  # the fit writes to it

    def _check_in_setup(self, method: str) -> None:
        if (hooks := [hook.name for hook in self._running]) != ["on_setup"]:
            raise ValueError(
                f"fit_state.{method} must be called in on_setup, not in {hooks[0] if hooks else 'a step'}."
            )
