"""Saving the whole run, and going on from it."""

import time
from pathlib import Path

from torch import nn

from fitkit._utils import files
from fitkit._utils.checks import flag, whole_number
from fitkit._utils.types import PathLike
from fitkit.display.text import say
from fitkit.engine.callback import Callback, Logs, Priority, read_only

MANY_EPOCHS = 1000  # beyond these, the History makes each save slow
WAIT_PER_SAVE = 10  # so that saving then takes at most a tenth of the time


class Checkpoint(Callback):
    """Keep the whole run in one file, from which it can go on bit for bit. Ctrl-C and SIGTERM save it too.

    Args:
        path: The file. Each save replaces it atomically.
        every: Save at the multiples of this epoch, and after the last one.
        resume: Go on from the file if there is one, to `epochs` in all; otherwise start fresh.
        overwrite: Allow a fresh start to replace an earlier run's file.
        every_steps: Also save at the multiples of this many optimizer steps, inside epochs.
        strict: `False` goes on under the script's changed settings or data, and prints what differs.

    Example:
        ```python
        model.fit((X, y), 0.2, epochs=10, callbacks=[fitkit.Checkpoint("run.pt", resume=True)])
        ```
    """

    priority: float = Priority.CHECKPOINT

    def __init__(
        self,
        path: PathLike,
        every: int = 1,
        resume: bool = False,
        overwrite: bool = False,
        every_steps: int | None = None,
        strict: bool = True,
    ) -> None:
        self.path = self._file = Path(path)
        self.resume, self.overwrite = flag("resume", resume), flag("overwrite", overwrite)
        self.strict = flag("strict", strict)
        self.every = whole_number("every", every)
        self.every_steps = None if every_steps is None else whole_number("every_steps", every_steps)
        self._replaces_stale_file = self._is_placeholder = False
        self._next_time = 0.0

    def on_setup(self) -> None:
        fit = self.model.fit_state
        self._file = file = fit.claim_file(self.path, type(self).__name__, self.overwrite or self.resume)
        exists = fit.dist.on_first_rank(file.is_file)
        self._replaces_stale_file, self._is_placeholder, self._next_time = exists and not self.resume, False, 0.0
        if exists and self.resume:
            fit.resume(fit.dist.on_first_rank(lambda: files.read_tensors(file, "checkpoint")), file, strict=self.strict)
        fit.add_finalizer(self._remove_placeholder)

    def on_train_begin(self, logs: Logs) -> None:
        fit = self.model.fit_state
        for name, callback in fit.callbacks.items():
            files.storable(callback.state_dict(), f"The state of {name}")
        if self.resume and fit.differences and fit.dist.rank == 0:
            listed = "; ".join(f"{name}: {how}" for name, how in fit.differences.items())
            say(f"Going on from {self.path} under this script, which differs in {listed}.")
        # Other callbacks' files may appear before the first epoch is saved. This marks them as this run's.
        is_lazy = any(map(nn.parameter.is_lazy, self.model.module.parameters()))
        if self.resume and not (fit.is_resumed or is_lazy):
            self._is_placeholder = True
            self._save()

    @read_only
    def on_optimizer_step(self, step: int) -> None:
        fit = self.model.fit_state
        is_last = fit.is_interrupted or fit.stop_reason == "time_limit"
        # An overwritten run's file goes at the first sound update, or a later resume would take it for ours.
        is_due = self._replaces_stale_file or is_last or (self.every_steps and step % self.every_steps == 0)
        if is_due and fit.has_finite_weights():  # never over a sound one
            self._save()

    @read_only
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        fit = self.model.fit_state
        if fit.is_cut_short:
            return  # a resume must go on from the last step, and not skip the rest of this epoch
        is_due = epoch % self.every == 0
        if is_due and epoch > MANY_EPOCHS:
            is_due = fit.dist.broadcast(time.monotonic() >= self._next_time)
        if is_due or epoch == fit.epochs or self.model.stop_training or fit.is_interrupted:
            self._save()

    def _save(self) -> None:
        fit, self._replaces_stale_file, start = self.model.fit_state, False, time.monotonic()
        state = fit.state_dict(self._file)
        if fit.dist.rank == 0:
            files.write_tensors(self._file, state)
        self._next_time = start + WAIT_PER_SAVE * (time.monotonic() - start)

    def _remove_placeholder(self) -> None:
        """A run refused at its first batch must not stand in the way of the corrected one."""
        fit = self.model.fit_state
        if self._is_placeholder and not fit.step and fit.dist.rank == 0:
            self._file.unlink(missing_ok=True)
