"""Choosing the device."""

import os

import torch
from torch import nn


def choose_device(module: nn.Module, device: str | torch.device) -> torch.device:
    if device == "auto":
        placed = next((t.device for t in (*module.parameters(), *module.buffers()) if not t.is_cpu), None)
        # `net.cuda()` puts every process's module on GPU 0, so move it to this process's own GPU.
        return _own_gpu() if placed == torch.device("cuda", 0) and _local_rank() else placed or _best(module)
    try:
        chosen = _own_gpu() if torch.device(device) == torch.device("cuda") else device
        return torch.empty(0, device=chosen).device  # with its index filled in
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"device={device!r} is not available here: {error}. Use 'auto' or 'cpu'.") from error


def _best(module: nn.Module) -> torch.device:
    if torch.cuda.is_available():
        return _own_gpu()
    # Apple's GPUs have no float64, and no back end that averages over processes.
    is_wide = any(t.dtype in (torch.float64, torch.complex128) for t in (*module.parameters(), *module.buffers()))
    if torch.backends.mps.is_available() and not is_wide and int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return torch.device("mps", 0)
    return torch.device("xpu", 0) if torch.xpu.is_available() else torch.device("cpu")


def _own_gpu() -> torch.device:
    """Return the GPU that the script selected, or else that of the local rank, which may see only one GPU."""
    return torch.device("cuda", torch.cuda.current_device() or _local_rank() % torch.cuda.device_count())


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))
