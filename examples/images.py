"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Zalando Research), from a folder or by download."""

import gzip
import hashlib
import http.client
import os
import urllib.request
from pathlib import Path

import numpy as np
import torch

FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
# Each data set's address, and the published MD5 of each file.
SOURCES = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion-mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
}
Labelled = tuple[torch.Tensor, torch.Tensor]


def load(name: str, folder: Path | None = None) -> tuple[Labelled, Labelled]:
    """The training and test sets: images of shape (N, 1, 28, 28) from 0 to 1, and labels."""
    folder = folder or download(name)
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise SystemExit(f"{folder} lacks {', '.join(missing)}.")
    train_x, train_y, test_x, test_y = (read_idx(folder / file) for file in FILES)
    return (train_x[:, None] / 255, train_y.long()), (test_x[:, None] / 255, test_y.long())


def download(name: str) -> Path:
    address, checksums = SOURCES[name]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fitkit" / name
    folder.mkdir(parents=True, exist_ok=True)
    advice = f"Get {', '.join(FILES)} some other way, and pass their folder with --data DIR."
    for file, checksum in zip(FILES, checksums, strict=True):
        if (folder / file).exists():
            continue
        print(f"Downloading {address}{file}")
        try:
            with urllib.request.urlopen(address + file, timeout=30) as response:
                content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise SystemExit(f"Could not download {address}{file}: {error}\n{advice}") from None
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != checksum:
            raise SystemExit(f"{address}{file} does not have the published checksum.\n{advice}")
        partial = folder / f"{file}.partial"
        partial.write_bytes(content)
        partial.replace(folder / file)
    return folder


def read_idx(path: Path) -> torch.Tensor:
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape))
