"""The interface through which callbacks inspect and control a fit."""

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
    """The current fit, which a callback finds as `self.model.fit_state`.

    Attributes:
        epochs: The number of epochs that the fit was asked to run.
        history: The completed epochs.
        train_data: The training data. `train_batches` reads it without disturbing the fit.
        val_data: The validation data, if there is any.
        dist: This process's rank and the number of processes.
        callbacks: All callbacks in the order in which they run, by name.
        loss: The loss function, or a dict with one for each output, or `None` if the module computes its own loss.
        metrics: The metrics of `compile`, by name.
        earlier_epochs: The epochs that the model had been trained for when this fit was called.
        expected_logs: Add any name that you log in only some epochs, so that monitoring it is not an error before then.
        outcome: How the fit ended. Callbacks fill it in, and the last printed line describes it.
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
        """The number of the latest epoch that has begun, or 0 before the first."""
        return self._loop.position.epoch

    @property
    def completed_epochs(self) -> int:
        """The number of epochs in the History."""
        return self._loop.position.completed_epochs

    @property
    def batch(self) -> int:
        """The number of batches completed in the current epoch."""
        return self._loop.position.batch

    @property
    def batches_per_epoch(self) -> int | None:
        """The number of batches in an epoch, if it is known."""
        return self._loop.batches.length

    @property
    def step(self) -> int:
        """The number of updates made in this fit, including those before a resume."""
        return self._loop.position.step

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the fit is ending, or `None` while it continues."""
        return self._loop.reason_to_stop()

    @property
    def is_cut_short(self) -> bool:
        """Whether a time limit ended the current epoch early. A resume trains the rest of that epoch."""
        return self._loop.is_cut_short

    @property
    def is_interrupted(self) -> bool:
        """Whether Ctrl-C or SIGTERM will end the fit after the current hooks. If so, save the fit now."""
        return self._loop.signals.is_due

    @property
    def differences(self) -> Mapping[str, str]:
        """How the script differs from a checkpoint resumed with `strict=False`. It is set by `on_train_begin`."""
        return self._loop.serializer.differences

    @property
    def changed_settings(self) -> set[str]:
        """The settings affected by `differences`. The checkpoint does not overwrite their values."""
        return self._loop.serializer.changed_settings

    @property
    def is_saved(self) -> bool:
        """Whether a callback at priority `CHECKPOINT` may save the fit."""
        return self._loop.is_saved

    @property
    def is_resumed(self) -> bool:
        """Whether the fit continues from a checkpoint. Its counters and History are loaded by `on_train_begin`."""
        return self._loop.serializer.is_resumed

    @property
    def frozen_batch_norms(self) -> list[str]:
        """The BatchNorm layers that stay in eval mode, because the user put them in eval mode before the fit."""
        return self._loop.modes.frozen_batch_norms

    def validates(self, epoch: int) -> bool:
        """Whether `val_every` or a time limit asks for a validation in this epoch."""
        return self._loop.validates(epoch)

    def has_finite_weights(self) -> bool:
        """Whether the weights are finite on every process. All processes must ask together."""
        return not self.dist.sum(not self._loop.guard.is_intact())

    def train_batches(self) -> Iterator[Batch]:
        """Yield one epoch of training batches. The random generators are restored after the last one."""
        with self._loop.rng.kept():
            yield from self.train_data.batches(self._loop.config.steps_per_epoch)

    def compute(self, batch: Batch) -> Result:
        """Compute a batch's `"loss"` in the module's current mode. Training mode updates BatchNorm's statistics."""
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
        """End the fit, as `stop_training` does. After a `"time_limit"`, a resume continues from the same step."""
        one_of("The reason to stop", reason, ("callback", "early_stopping", "time_limit"))
        self._loop.model.stop_training, self.history.stop_reason = True, reason

    def override(self, setting: str, by: str, *, exclusive: bool = False) -> Override:
        """In `on_setup`, take control of a setting for this fit only. Error messages call your callback `by`.

        Only one callback can control a setting. With `exclusive`, `model.set` refuses to change it too.
        """
        self._check_in_setup("override")
        if not isinstance(by, str):
            raise TypeError(f"by takes a name, not a value. Use override({setting!r}, by='MyCallback').set({by!r}).")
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

        Use it to set the final weights, or to undo `on_setup`. Finalizers run in the order they were added.
        """
        if not callable(function):
            raise TypeError(f"add_finalizer takes a function of no arguments, got {function!r}.")
        self._loop.finalizers.append(function)

    def claim_file(self, path: PathLike, by: str, overwrite: bool = False) -> Path:
        """In `on_setup`, lock a file that you will write during this fit, and return its absolute path.

        The fit is refused if another fit is writing that file, or if it would replace an earlier run's.
        """
        self._check_in_setup("claim_file")
        return self._loop.serializer.files.claim(path, by, flag("overwrite", overwrite))

    def require_on_resume(self, name: str, value: object, *, if_saved: bool = False) -> None:
        """In `on_setup`, record a value that must be the same when a checkpoint of this fit is resumed.

        With `if_saved`, a checkpoint that lacks it is accepted, and the value may be a function.
        """
        self._check_in_setup("require_on_resume")
        identity = self._loop.serializer.identity
        (identity.optional if if_saved else identity.required)[name] = value

    def resumed_weights(self) -> dict[str, Tensor]:
        """In `on_train_begin` of a resumed fit, return the parameters and buffers that are about to be loaded."""
        return self._loop.serializer.saved_weights()

    def state_dict(self, path: PathLike | None = None) -> StateDict:
        """Return the whole fit for `torch.save`, without copying its tensors. All processes must call this together.

        Pass the `path` where you will store it, so that it can be moved together with the fit's other files.
        """
        if not any(hook.name in _SAVING_HOOKS and hook.priority >= Priority.CHECKPOINT for hook in self._running):
            raise ValueError(
                f"A fit can be resumed exactly only if it is saved in {', '.join(_SAVING_HOOKS)}, after the other "
                "callbacks. Call state_dict there, and give the callback priority = fitkit.Priority.CHECKPOINT."
            )
        return self._loop.serializer.state_dict(path)

    def resume(self, state: StateDict, path: PathLike | None = None, *, strict: bool = True) -> None:
        """In `on_setup`, resume from a `state_dict`, read from `path` if given. `strict` is as in `Checkpoint`."""
        self._check_in_setup("resume")
        if not isinstance(state, dict):
            raise TypeError(f"resume takes a state_dict, as in resume(torch.load(path), path); got {state!r:.80}.")
        self._loop.serializer.request(state if path else copy.deepcopy(state), path, strict)  # the fit changes it

    def _check_in_setup(self, method: str) -> None:
        if (hooks := [hook.name for hook in self._running]) != ["on_setup"]:
            raise ValueError(
                f"fit_state.{method} must be called in on_setup, not in {hooks[0] if hooks else 'a step'}."
            )
