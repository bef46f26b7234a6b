"""Time and memory of one call."""

import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch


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
