"""Saving the whole run, and going on from it."""

from pathlib import Path

from torch import nn

from fitkit._utils import files
from fitkit._utils.checks import whole_number
from fitkit._utils.types import PathLike
from fitkit.engine.callback import Callback, Logs, Priority, read_only


class Checkpoint(Callback):
    """Keep the whole run in one file, from which it can go on bit for bit.

    Args:
        path: The file. Each save replaces it atomically.
        every: Save at the multiples of this epoch, and after the last one.
        resume: Go on from the file if there is one, to `epochs` in all; otherwise start fresh.
        overwrite: Allow a fresh start to replace an earlier run's file.
        every_steps: Also save at the multiples of this many optimizer steps, inside epochs.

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
    ) -> None:
        self.path, self.resume, self.overwrite = Path(path), resume, overwrite
        self.every = whole_number("every", every)
        self.every_steps = None if every_steps is None else whole_number("every_steps", every_steps)
        self._replaces_stale_file = self._is_placeholder = False

    def on_setup(self) -> None:
        fit = self.model.fit_state
        fit.claim_file(self.path, type(self).__name__, self.overwrite or self.resume)
        exists = fit.dist.on_first_rank(self.path.exists)
        self._replaces_stale_file, self._is_placeholder = exists and not self.resume, False
        if exists and self.resume:
            fit.resume(fit.dist.on_first_rank(lambda: files.read_tensors(self.path, "checkpoint")), self.path)
        fit.add_finalizer(self._remove_placeholder)

    def on_train_begin(self, logs: Logs) -> None:
        fit = self.model.fit_state
        for name, callback in fit.callbacks.items():
            files.storable(callback.state_dict(), f"The state of {name}")
        # Other callbacks' files may appear before the first epoch is saved. This marks them as this run's.
        is_lazy = any(map(nn.parameter.is_lazy, self.model.module.parameters()))
        if self.resume and not (fit.is_resumed or is_lazy):
            self._is_placeholder = True
            self._save()

    @read_only
    def on_optimizer_step(self, step: int) -> None:
        # An overwritten run's file goes at the first sound update, or a later resume would take it for ours.
        is_last = self.model.fit_state.stop_reason == "time_limit"
        is_due = self._replaces_stale_file or is_last or (self.every_steps and step % self.every_steps == 0)
        if is_due and self.model.fit_state.has_finite_weights():  # never over a sound one
            self._save()

    @read_only
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self.model.fit_state.is_cut_short:
            return  # a resume must go on from the last step, and not skip the rest of this epoch
        if epoch % self.every == 0 or epoch == self.model.fit_state.epochs or self.model.stop_training:
            self._save()

    def _save(self) -> None:
        fit, self._replaces_stale_file = self.model.fit_state, False
        state = fit.state_dict(self.path)
        if fit.dist.rank == 0:
            files.write_tensors(self.path, state)

    def _remove_placeholder(self) -> None:
        """A run refused at its first batch must not stand in the way of the corrected one."""
        fit = self.model.fit_state
        if self._is_placeholder and not fit.step and fit.dist.rank == 0:
            self.path.unlink(missing_ok=True)
