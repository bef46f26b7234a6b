"""Files that are written whole or not at all, and read back only if whole."""

import os
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

PathLike = str | os.PathLike[str]
VERSIONS = {"history": 1, "model": 1, "checkpoint": 1}
_ARRAY = "numpy.ndarray"


@contextmanager
def atomic(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is complete and on disk."""
    target = Path(path).resolve()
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
    """Clear away what a killed writer left beside `path`."""
    target = path.resolve()
    for file in target.parent.iterdir():
        if file.name.startswith(f".{target.name}.") and file.suffix == ".partial":
            file.unlink(missing_ok=True)


def stamp(kind: str) -> dict[str, Any]:
    return {"format": f"fitkit.{kind}", "version": VERSIONS[kind]}


def check_stamp(path: PathLike, content: Any, *kinds: str) -> None:
    found = content.get("format") if isinstance(content, dict) else None
    kind = next((kind for kind in kinds if found == f"fitkit.{kind}"), None)
    if kind is None:
        raise ValueError(
            f"{path} is not a fitkit {kinds[0]} file (its format is {found!r}). "
            "A plain state_dict loads with module.load_state_dict(torch.load(path))."
        )
    if content.get("version") != VERSIONS[kind]:
        raise ValueError(
            f"{path} has format version {content.get('version')!r}, and this fitkit reads "
            f"version {VERSIONS[kind]}. Upgrade fitkit to open it."
        )


def write_tensors(path: PathLike, content: Any) -> None:
    with atomic(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # torch's zip writer buries a full disk under a complaint about file positions.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def write_state(path: PathLike, kind: str, state: dict[str, Any]) -> None:
    write_tensors(path, stamp(kind) | storable(state, kind))


def read_state(path: PathLike, *kinds: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            # torch.load does not verify the archive's checksums.
            with zipfile.ZipFile(file) as archive:
                if member := archive.testzip():
                    raise zipfile.BadZipFile(f"wrong checksum for {member}")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise ValueError(f"{path} is damaged, or is not a fitkit {kinds[0]} file: {error}") from error
    check_stamp(path, content, *kinds)
    return dict(_with_arrays(content))


def storable(value: Any, where: str) -> Any:
    """`value` in the types that `weights_only=True` reads back. torch.save would take others silently."""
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
