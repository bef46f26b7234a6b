"""The files that one fit writes."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fitkit._utils import files
from fitkit._utils.types import PathLike


class EarlierRunError(FileExistsError, ValueError):
    """A path belongs to another run. It is a `ValueError` too, like all other bad input to `fit`."""


class OutputFiles:
    """Refuses, before training, a path that cannot be written, that holds an earlier run's file, or that is in use.

    The operating system releases a lock when its process dies, so a killed run does not block the next one.
    """

    def __init__(self, is_writer: bool) -> None:
        self.is_writer = is_writer
        self._claims: dict[Path, tuple[str, bool]] = {}
        self._of_resumed_run: set[Path] = set()
        self._locks: list[FileLock] = []
        self._refusal: OSError | None = None

    def claim(self, path: PathLike, by: str, overwrite: bool) -> Path:
        """Lock a path immediately, since the callback may be about to read it. Returns the absolute path."""
        if "{epoch" in str(path):
            raise ValueError(
                f"{by} writes one file, and does not fill in {path}. For a file in each epoch, use "
                "LambdaCallback(on_epoch_end=lambda epoch, logs: model.save(f'epoch{epoch}.pt'))."
            )
        if (resolved := files.resolved(path)) in self._claims:
            raise ValueError(f"Two callbacks would write {path}. Give {by} a path of its own.")
        self._claims[resolved] = by, overwrite
        try:
            if self.is_writer and not self._refusal:
                files.check_writable(resolved)
                self._locks.append(_locked(resolved, by))
        except OSError as error:
            self._refusal = error  # only the first process knows, and all must raise it together
        return resolved

    def release(self) -> None:
        while self._locks:
            lock = self._locks.pop()
            with suppress(OSError):  # Windows cannot remove an open file, and filelock does so itself there
                os.unlink(lock.lock_file)
            lock.release()

    def seen_from(self, checkpoint: PathLike | None) -> list[str]:
        """The claimed paths, relative to a checkpoint's folder so that the whole folder can move."""
        return [(path if checkpoint is None else _relative(path, checkpoint)).as_posix() for path in self._claims]

    def adopt(self, paths: Iterable[str], checkpoint: PathLike | None) -> None:
        """Allow replacing what `seen_from` gave for the run that this fit resumes."""
        folder = Path() if checkpoint is None else files.resolved(checkpoint).parent
        self._of_resumed_run |= {(folder / path).resolve() for path in paths}

    def check_locks(self) -> None:
        if self._refusal:
            raise self._refusal

    def check(self) -> None:
        for path, (by, overwrite) in self._claims.items():
            if path.exists() and not (overwrite or path in self._of_resumed_run):
                raise EarlierRunError(
                    f"{by} would replace {path}, from an earlier run. Choose another path, "
                    "pass overwrite=True, or continue that run with Checkpoint(..., resume=True)."
                )
            files.remove_partials(path)


def _locked(path: Path, by: str) -> FileLock:
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise EarlierRunError(f"Another fit is writing {path} now. Wait for it, or give {by} another path.") from None
    return lock


def _relative(path: Path, checkpoint: PathLike) -> Path:
    try:
        return Path(os.path.relpath(path, files.resolved(checkpoint).parent))
    except ValueError:  # on Windows, no relative path leads to another drive
        return path
