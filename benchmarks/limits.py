"""Weight decay, memory, growth, and when torch.compile pays."""

import argparse
import os
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import torch

import fitkit
from benchmarks import networks
from benchmarks.measure import timed, with_peak_memory
from benchmarks.workloads import mlp
from fitkit.data.fingerprint import of_array


def compiled(net: torch.nn.Module, **extra: Any) -> fitkit.Model:
    return fitkit.Model(net, "cpu").compile("adam", "cross_entropy", metrics=["accuracy", "f1"], **extra)


def epoch_seconds(model: fitkit.Model, data: Any, epochs: int, size: int) -> list[float]:
    times = [time.perf_counter()]
    clock = fitkit.LambdaCallback(on_epoch_end=lambda epoch, logs: times.append(time.perf_counter()))
    model.fit(data, None, epochs, [clock], batch_size=size, verbose=0)
    return [end - start for start, end in pairwise(times)]


def decay() -> None:
    work = mlp({"mnist": options.mnist})
    for fast in (True, False):
        model = compiled(work.network(), fast=fast, **work.options)
        seconds = epoch_seconds(model, work.train, 20, work.batch_size)
        tiny = sum(int(((p != 0) & (p.abs() < torch.finfo().tiny)).sum()) for p in model.module.parameters())
        print(f"fast={fast}: epoch 1 {seconds[0]:.2f} s, epoch 20 {seconds[-1]:.2f} s, slowest {max(seconds):.2f} s")
        print(f"fast={fast}: {tiny} subnormal weights")


def memory() -> None:
    def report(name: str, X: Any) -> None:
        before = psutil.Process().memory_info().rss / 1e6
        peak, _ = with_peak_memory(lambda: compiled(networks.mlp()).fit((X, y), 0.1, batch_size=256, verbose=0))
        print(f"{name}: a fit on {X.nbytes / 1e6:.0f} MB adds {peak - before:.0f} MB")

    X = np.random.default_rng(0).random((320_000, 784))
    y = np.arange(len(X)) % 4
    report("float64 array", X)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "X.npy"), X)
        mapped = np.load(path, mmap_mode="r")
        mapped.sum()  # the file's pages count as the process's once read, though the system can drop them
        report("memmap", mapped)


def copies() -> None:
    """The peak, in copies of 800 MB of weights. SGD itself needs two: the weights and their gradients."""
    data = torch.randn(16, 5000), torch.arange(16) % 4
    for name, callbacks in {"no callback": [], "EarlyStopping": [fitkit.EarlyStopping()]}.items():
        before = psutil.Process().memory_info().rss / 1e6
        net = torch.nn.Sequential(*(torch.nn.Linear(5000, 5000) for _ in range(8)))
        model = fitkit.Model(net, "cpu").compile("sgd", "cross_entropy")
        peak, _ = with_peak_memory(partial(model.fit, data, data, 3, callbacks, verbose=0))
        print(f"{name}: a peak of {(peak - before) / 800:.1f} copies of the weights")
        del net, model


def ranking() -> None:
    data = torch.randn(2000, 8), torch.randint(50_000, (2000,))
    model = fitkit.Model(torch.nn.Linear(8, 50_000), "cpu").compile("adam", "cross_entropy", metrics=["auroc"])
    model.evaluate((data[0][:2], data[1][:2]))  # imports torchmetrics
    before = psutil.Process().memory_info().rss / 1e6
    peak, _ = with_peak_memory(lambda: model.evaluate(data))
    print(f"AUROC of 50,000 classes: adds {peak - before:.0f} MB, for 400 MB of outputs")


def checkpoints() -> None:
    for rows in (10_000, 320_000):
        data = (
            np.random.default_rng(0).random((rows, 784), dtype=np.float32 if rows < 1e5 else float),
            np.arange(rows) % 4,
        )
        marks = median(timed(lambda data=data: list(map(of_array, data)))[0] for _ in range(3))
        fit = timed(lambda data=data: compiled(networks.mlp()).fit(data, batch_size=64, verbose=0))[0]
        print(f"The fingerprint of {data[0].nbytes / 1e6:.0f} MB: {marks * 1e3:.1f} ms, {marks / fit:.1%} of one epoch")
    with tempfile.TemporaryDirectory() as folder:
        data, times = (torch.randn(8, 30), torch.arange(8) % 4), []
        clock = fitkit.LambdaCallback(on_epoch_end=lambda epoch, logs: times.append(time.perf_counter()))
        compiled(networks.tabular()).fit(
            data, None, 100_000, [clock, fitkit.Checkpoint(Path(folder, "run.pt"))], verbose=0
        )
    first, last = (times[100] - times[0]) / 100, (times[-1] - times[-10_001]) / 10_000
    print(f"With a Checkpoint: {first * 1e3:.1f} ms an epoch at first, {last * 1e3:.1f} ms near epoch 100,000")


def growth() -> None:
    def seconds(rows: int, epochs: int) -> float:
        data, callbacks = (torch.randn(rows, 30), torch.arange(rows) % 4), [fitkit.WeightNormLogger()]
        fit = lambda: compiled(networks.tabular()).fit(data, 0.2, epochs, callbacks, verbose=0)  # noqa: E731
        return median(timed(fit)[0] for _ in range(3))

    print(f"10 times the rows: {seconds(1_000_000, 1) / seconds(100_000, 1):.1f} times as long")
    print(f"10 times the epochs: {seconds(100, 4000) / seconds(100, 400):.1f} times as long")


def compiling() -> None:
    cases = [
        ("mlp", networks.mlp, torch.randn(50_000, 784), 64),
        ("elementwise", networks.Elementwise, torch.randn(65_536, 30), 2048),
        ("transformer", networks.Transformer, torch.randint(1000, (6400, 24)), 32),
    ]
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        for name, build, X, size in cases:
            data, steps = (X, torch.arange(len(X)) % 4), len(X) / size
            plain, fused = (epoch_seconds(compiled(build(), torch_compile=on), data, 6, size) for on in (False, True))
            before, after = (median(seconds[1:]) / steps for seconds in (plain, fused))
            pays = f"after {(fused[0] - plain[0]) / (before - after):,.0f} steps" if after < before else "never"
            print(f"{name}: {before * 1e3:.2f} ms a step, or {after * 1e3:.2f} after {fused[0]:.0f} s; pays {pays}")


CHECKS = {check.__name__: check for check in (decay, memory, copies, ranking, checkpoints, growth, compiling)}
parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
parser.add_argument("--only", choices=CHECKS)
parser.add_argument("--mnist", type=Path, help="folder with the IDX files (default: download them)")
options = parser.parse_args()
torch.manual_seed(0)
compiled(networks.tabular()).fit((torch.randn(8, 30), torch.arange(8) % 4), verbose=0)
for name in [options.only] if options.only else CHECKS:
    CHECKS[name]()
