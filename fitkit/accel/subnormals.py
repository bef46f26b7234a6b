"""Keeping weight decay from slowing the CPU down.

Decay drives unused weights toward zero, and below 1e-38 many CPUs compute a hundred times as slowly.
The flush-to-zero flag would avoid that, but belongs to each thread and would outlive the fit.
"""

import torch
from torch import Tensor
from torch.optim import Optimizer

FLUSH_EVERY = 32
NEGLIGIBLE = 1e-30  # far enough from the slow range that nothing crosses between two flushes


@torch.no_grad()
def flush_subnormals(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is None or not parameter.is_cpu or parameter.grad.is_sparse:
                continue
            for tensor in (parameter, *optimizer.state.get(parameter, {}).values()):
                if isinstance(tensor, Tensor) and tensor.ndim and tensor.dtype == torch.float32:
                    torch.hardshrink(tensor, NEGLIGIBLE, out=tensor)
