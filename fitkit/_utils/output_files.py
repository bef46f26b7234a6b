"""The files that one fit writes."""

import os
from collections.abc import Iterable
from pathlib import Path

from fitkit._utils import files
from fitkit._utils.types import PathLike


class EarlierRunError(FileExistsError, ValueError):
    """A file is in the way: bad input to `fit`, and also what Python calls an existing file."""


class OutputFiles:
    """Refuses, before training, a path that cannot be written or that holds an earlier run's file."""

    def __init__(self) -> None:
        self._claims: dict[Path, tuple[Path, str, bool]] = {}
        self._of_resumed_run: set[Path] = set()

    def claim(self, path: PathLike, by: str, overwrite: bool) -> None:
        if (resolved := Path(path).resolve()) in self._claims:
            raise ValueError(f"Two callbacks would write {path}. Give {by} a path of its own.")
        self._claims[resolved] = Path(path), by, overwrite

    def seen_from(self, checkpoint: PathLike | None) -> list[str]:
        """The claimed paths, relative to a checkpoint's folder so that the whole folder can move."""
        if checkpoint is None:
            return [path.as_posix() for path in self._claims]
        return [Path(os.path.relpath(path, _folder_of(checkpoint))).as_posix() for path in self._claims]

    def adopt(self, paths: Iterable[str], checkpoint: PathLike | None) -> None:
        """Allow replacing what `seen_from` gave for the run that this fit resumes."""
        folder = Path() if checkpoint is None else _folder_of(checkpoint)
        self._of_resumed_run |= {(folder / path).resolve() for path in paths}

    def check(self) -> None:
        for resolved, (path, by, overwrite) in self._claims.items():
            files.check_writable(path)
            if path.exists() and not (overwrite or resolved in self._of_resumed_run):
                raise EarlierRunError(
                    f"{by} would replace {path}, from an earlier run. Choose another path, "
                    "pass overwrite=True, or continue that run with Checkpoint(..., resume=True)."
                )
            files.remove_partials(path)


def _folder_of(checkpoint: PathLike) -> Path:
    return Path(checkpoint).resolve().parent
