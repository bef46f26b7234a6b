"""Writing files atomically, and verifying them when they are read."""

import os
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from fitkit._utils.migrations import MIGRATIONS
from fitkit._utils.names import abridged
from fitkit._utils.types import PathLike, StateDict

_ARRAY = "numpy.ndarray"


def resolved(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()


@contextmanager
def atomic(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is complete and on disk."""
    target = resolved(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file's name, such as {path / 'run.pt'}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise type(error)(f"Cannot write {path}: {error}") from error


def remove_partials(path: Path) -> None:
    """Delete the temporary files that a killed process left beside `path`."""
    target = resolved(path)
    for file in target.parent.iterdir():
        if file.name.startswith(f".{target.name}.") and file.suffix == ".partial":
            file.unlink(missing_ok=True)


def stamp(kind: str) -> StateDict:
    return {"format": f"fitkit.{kind}", "version": len(MIGRATIONS[kind]) + 1}


def pack(kind: str, state: StateDict) -> StateDict:
    """Prepare a state for storage: add its format and version, and convert it to types that load safely."""
    return stamp(kind) | dict(storable(state, kind))


def unpack(path: PathLike, content: object, *kinds: str) -> StateDict:
    """Check that a stored state is of one of these kinds, and upgrade it to the current format."""
    found = content.get("format") if isinstance(content, dict) else None
    kind = next((kind for kind in kinds if found == f"fitkit.{kind}"), None)
    if kind is None:
        raise ValueError(
            f"{path} is not a fitkit {kinds[0]} file (its format is {found!r}). "
            "For another program's file, save the state_dict that it holds on its own, and load that."
        )
    state: StateDict = content if kind in ("history", "result") else _with_arrays(content)  # type: ignore[assignment]
    version, latest = state.get("version"), stamp(kind)["version"]
    if type(version) is not int or not 1 <= version <= latest:
        raise ValueError(
            f"{path} has format version {version!r}, and this fitkit reads versions up to {latest}. "
            "Upgrade fitkit to open it."
        )
    for migrate in MIGRATIONS[kind][version - 1 :]:
        state = migrate(state)
    return state


def differences(saved: Mapping[str, object], present: Mapping[str, object]) -> dict[str, str]:
    pairs = {name: (saved.get(name), present.get(name)) for name in {**saved, **present}}
    return {name: f"{there} there, {here} here" for name, (there, here) in pairs.items() if there != here}


def check_same(path: PathLike, found: Mapping[str, str]) -> None:
    if found:
        listed = abridged([f"{name}: {how}" for name, how in found.items()], 5)
        raise ValueError(f"{path} comes from a different model or run. It differs in {listed}.")


def check_no_checkpoint(path: PathLike) -> None:
    """Refuse to overwrite a checkpoint, which is recognized by the format name near the start of the file."""
    with suppress(OSError), open(resolved(path), "rb") as file:
        if b"fitkit.checkpoint" in (start := file.read(1024)) and start.startswith(b"PK"):
            raise ValueError(f"{path} is a checkpoint, and replacing it would lose its run. Save to another path.")


def write_tensors(path: PathLike, content: object) -> None:
    with atomic(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # torch's zip writer reports a full disk or an interrupt as an error about file positions.
            if isinstance(error.__context__, OSError | KeyboardInterrupt | SystemExit):
                raise error.__context__ from None
            raise


def read_tensors(path: PathLike, kind: str) -> StateDict:
    with open(resolved(path), "rb") as file:
        try:
            # torch.load does not verify the archive's checksums.
            with zipfile.ZipFile(file) as archive:
                if member := archive.testzip():
                    raise zipfile.BadZipFile(f"wrong checksum for {member}")
            file.seek(0)
            content: StateDict = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise ValueError(f"{path} is damaged, or is not a fitkit {kind} file: {error}") from error
    return content


def storable(value: Any, where: str) -> Any:
    """Convert `value` to types that `weights_only=True` can load. torch.save would silently accept others."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_ARRAY: value.tolist(), "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, Mapping):
        return {storable(key, where): storable(item, f"{where}[{key!r}]") for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(storable(item, where) for item in value)
    raise TypeError(
        f"{where} holds a {type(value).__name__}, which could not be loaded again. "
        "Saved state may hold tensors, arrays, numbers, text, lists and dicts."
    )


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        if _ARRAY in value:
            return np.array(value[_ARRAY], dtype=value["dtype"]).reshape(value["shape"])
        return {key: _with_arrays(item) for key, item in value.items()}
    return type(value)(map(_with_arrays, value)) if type(value) in (list, tuple) else value
