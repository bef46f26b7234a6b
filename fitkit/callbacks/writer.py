"""What the callbacks that write files have in common."""

import os
from pathlib import Path
from typing import Any

from fitkit._utils import files
from fitkit.engine.callback import RunCallback


def claim(callback: RunCallback, path: Path, overwrite: bool, *, resumes: bool = False) -> None:
    """Refuse, before training, a path that cannot be written or that holds an earlier run's file."""
    run, kind = callback.run, type(callback).__name__
    if path.resolve() in run.storage.paths:
        raise ValueError(f"Two callbacks would write {path}. Give {kind} a path of its own.")
    run.storage.paths.add(path.resolve())
    name = next(name for name, each in run.hooks.by_name().items() if each is callback)
    resumes |= claim_state(callback, path).items() <= run.storage.saved_callbacks.get(name, {}).items()

    def check() -> None:
        files.check_writable(path)
        if path.exists() and not (overwrite or resumes):
            raise EarlierRunError(
                f"{kind} would replace {path}, from an earlier run. Choose another path, "
                "pass overwrite=True, or continue that run with Checkpoint(..., resume=True)."
            )
        files.remove_partials(path)

    run.dist.on_first_rank(check)


def claim_state(callback: RunCallback, path: Path) -> dict[str, Any]:
    """Marks a file as this run's. It is relative to the checkpoint, so that their folder can move."""
    folder = callback.run.storage.checkpoint_folder if hasattr(callback, "run") else None
    return {"path": Path(os.path.relpath(path.resolve(), folder)).as_posix()}


class EarlierRunError(FileExistsError, ValueError):
    """A file is in the way: bad input to `fit`, and also what Python calls an existing file."""
