"""Time and memory of one call, and tables of paired timings."""

import argparse
import threading
import time
from collections.abc import Callable, Iterable
from statistics import median
from typing import Any

import psutil
import torch

Job = Callable[[], Any]
Case = tuple[str, Job, Job]  # a name, the reference, and fitkit


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def with_peak_memory(function: Callable[[], Any]) -> tuple[float, Any]:
    """The most that the process held during the call, in MB, sampled twenty times a second."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.05):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        result = function()
    finally:
        done.set()
        sampler.join()
    return max(*samples, process.memory_info().rss) / 1e6, result


def case_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("only", nargs="*", help="run the cases whose names contain one of these")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def run_cases(cases: Iterable[Case], options: argparse.Namespace) -> None:
    """The two take turns, and the speed-up is the median of the paired ratios."""
    print("| case | reference, s | fitkit, s | speed-up |\n| --- | ---: | ---: | ---: |")
    for name, reference, ours in cases:
        if not options.only or any(part in name for part in options.only):
            pairs = [(timed(reference)[0], timed(ours)[0]) for _ in range(options.rounds)]
            theirs, mine = map(median, zip(*pairs, strict=True))
            print(f"| {name} | {theirs:.3g} | {mine:.3g} | {median(a / b for a, b in pairs):.2f} |", flush=True)
