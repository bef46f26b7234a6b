"""Keeping weight decay from slowing the CPU down.

Decay drives unused weights toward zero, and below 1e-38 many CPUs compute a hundred times as slowly.
The flush-to-zero flag would avoid that, but belongs to each thread and would outlive the fit.
"""

import torch
from torch import Tensor, optim

FLUSH_EVERY = 32
NEGLIGIBLE = 1e-30  # far enough from the slow range that nothing crosses between two flushes
# These turn their state into a step of `lr * state`, or of `lr * state / (sqrt(state) + eps)`.
_KNOWN = (optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop)
SMALLEST_EPS = 1e-8  # beside which the root of a flushed value is below float32's rounding
LARGEST_LR = 1e6


@torch.no_grad()
def flush_subnormals(optimizer: optim.Optimizer) -> None:
    """Set tiny weights and optimizer state to zero, wherever that cannot change a later step."""
    for group in optimizer.param_groups if type(optimizer) in _KNOWN else ():
        if group.get("eps", SMALLEST_EPS) < SMALLEST_EPS or group["lr"] > LARGEST_LR:
            continue  # such a group works on a scale where tiny values count
        for parameter in group["params"]:
            if parameter.grad is None or not parameter.is_cpu or parameter.grad.is_sparse:
                continue
            decayed = [parameter] if group["weight_decay"] else []
            for tensor in (*decayed, *optimizer.state.get(parameter, {}).values()):
                if isinstance(tensor, Tensor) and tensor.ndim and tensor.dtype == torch.float32:
                    torch.hardshrink(tensor, NEGLIGIBLE, out=tensor)
