"""Copies of a module's weights and buffers, to go back to."""

import cmath
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fitkit._utils import private

Snapshot = dict[str, Tensor]


def tensors_of(module: nn.Module) -> Snapshot:
    """Parameters and buffers by name, leaving out lazy ones that have no value yet."""
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in named if not nn.parameter.is_lazy(tensor)}


def take_snapshot(module: nn.Module) -> Snapshot:
    return {name: tensor.detach().clone() for name, tensor in tensors_of(module).items()}


@torch.no_grad()
def restore_snapshot(module: nn.Module, snapshot: Snapshot) -> None:
    for name, tensor in tensors_of(module).items():
        if name in snapshot and tensor.shape == snapshot[name].shape:
            tensor.copy_(snapshot[name])
        elif name in snapshot:  # a buffer that grows
            tensor.data = snapshot[name].to(tensor.device, copy=True)


def are_finite(tensors: Iterable[Tensor]) -> bool:
    floats = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    with torch.no_grad():
        # Sums are cheap, but can overflow: only a suspect gets the full test. A GPU is best asked only once.
        is_on_cpu = all(tensor.is_cpu for tensor in floats)
        totals = [tensor.sum() for tensor in floats] if is_on_cpu else [torch.stack(private.norm_each(floats)).sum()]
        return cmath.isfinite(sum(total.item() for total in totals)) or all(t.isfinite().all() for t in floats)
