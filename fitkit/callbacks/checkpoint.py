"""Saving the whole run, and going on from it."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fitkit._utils import files
from fitkit._utils.checks import whole_number
from fitkit.callbacks.writer import claim, claim_state
from fitkit.engine import state
from fitkit.engine.callback import Logs, RunCallback, Stage


class Checkpoint(RunCallback):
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

    stage = Stage.CHECKPOINT

    def __init__(
        self,
        path: files.PathLike,
        every: int = 1,
        resume: bool = False,
        overwrite: bool = False,
        every_steps: int | None = None,
    ) -> None:
        self.path, self.resume, self.overwrite = Path(path), resume, overwrite
        self.every = whole_number("every", every)
        self.every_steps = None if every_steps is None else whole_number("every_steps", every_steps)

    def attach(self) -> None:
        run = self.run
        if self.resume or run.storage.checkpoint_folder is None:
            run.storage.checkpoint_folder = self.path.resolve().parent
        if self.resume:
            claim(self, self.path, self.overwrite, resumes=True)
        self._is_stale = not self.resume and run.dist.on_first_rank(self.path.exists)
        run.storage.identity |= state.identity(run)
        self._saved = run.dist.on_first_rank(self._read) if self.resume else None
        if self._saved:
            if run.storage.resume:
                raise ValueError("Only one Checkpoint of a fit can have resume=True.")
            run.storage.saved_callbacks = self._saved["callbacks"]
            run.storage.resume = partial(state.load_run_state, state=self._saved)

    def check(self) -> None:
        run = self.run
        run.storage.identity |= {f"what steers {name}": who for name, who in run.notes.steered.items()}
        if not self.resume:  # now that it is known whether another one resumes this run
            claim(self, self.path, self.overwrite)
        if saved := self._saved:
            state.check_same(self.path, saved["identity"], files.storable(run.storage.identity, "The run"))
            state.check_model_state(self.path, saved, self.model.module, run.setup)
            if (reached := saved["epoch"] + bool(saved["batch"])) > run.config.epochs:
                raise ValueError(f"{self.path} is at epoch {reached}, past epochs={run.config.epochs}. Raise epochs.")

    def started(self) -> None:
        is_fresh, self._saved = self._saved is None, None
        for name, callback in self.run.hooks.by_name().items():
            files.storable(callback.state_dict(), f"The state of {name}")
        # Other callbacks' files may appear before the first epoch is saved. This marks them as this run's.
        is_lazy = any(map(nn.parameter.is_lazy, self.model.module.parameters()))
        self._is_placeholder = is_fresh and self.resume and not is_lazy
        if self._is_placeholder:
            self._save()

    def after_update(self) -> None:
        # An overwritten run's file goes at the first sound update, or a later resume would take it for ours.
        is_due = self._is_stale or (self.every_steps and self.run.updates % self.every_steps == 0)
        if is_due and not self.run.dist.sum(not self.run.guard.is_intact()):  # never over a sound one
            self._save()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if epoch % self.every == 0 or epoch == self.run.config.epochs or self.model.stop_training:
            self._save()

    def finish(self) -> None:
        # A run refused at its first batch must not stand in the way of the corrected one.
        if vars(self).pop("_is_placeholder", False) and not self.run.updates and self.run.dist.rank == 0:
            self.path.unlink(missing_ok=True)

    def _read(self) -> state.State | None:
        return files.read_state(self.path, "checkpoint") if self.path.exists() else None

    def state_dict(self) -> dict[str, Any]:
        return claim_state(self, self.path)

    def _save(self) -> None:
        self._is_stale = False
        content = state.run_state(self.run) | {"identity": self.run.storage.identity}
        if self.run.dist.rank == 0:
            files.write_state(self.path, "checkpoint", content)
