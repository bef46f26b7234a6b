"""Choosing the device."""

import os

import torch
from torch import nn


def choose_device(module: nn.Module, device: str | torch.device) -> torch.device:
    if device == "auto":
        placed = (tensor.device for tensor in (*module.parameters(), *module.buffers()) if not tensor.is_cpu)
        return next(placed, None) or _best(module)
    try:
        return torch.empty(0, device=device).device  # with its index filled in
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"device={device!r} is not available here: {error}. Use 'auto' or 'cpu'.") from error


def _best(module: nn.Module) -> torch.device:
    if torch.cuda.is_available():
        local_rank = os.environ.get("LOCAL_RANK")
        return torch.device("cuda", torch.cuda.current_device() if local_rank is None else int(local_rank))
    if torch.backends.mps.is_available() and all(p.dtype != torch.float64 for p in module.parameters()):
        return torch.device("mps", 0)
    return torch.device("xpu", 0) if torch.xpu.is_available() else torch.device("cpu")
