"""Copies of a module's weights and buffers, to go back to."""

import cmath
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fitkit._utils import private

Snapshot = dict[str, Tensor]
FEW_ELEMENTS = 1 << 13  # below this, joining the tensors is quicker than summing each
MOST_DEVICE_BYTES = 256 << 20


def tensors_of(module: nn.Module) -> Snapshot:
    """Parameters and buffers by name, leaving out lazy ones that have no value yet."""
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in named if not nn.parameter.is_lazy(tensor)}


def take_snapshot(module: nn.Module, into: Snapshot | None = None) -> Snapshot:
    return copies_of(tensors_of(module), into or {})


def copies_of(tensors: Snapshot, into: Snapshot) -> Snapshot:
    """Copy tensors, reusing the memory of `into` if the shapes match. Large copies are kept on the CPU."""
    originals, copies = list(tensors.values()), list(into.values())
    if tensors and list(tensors) == list(into) and all(map(Tensor.is_same_size, originals, copies)):
        with private.below_autograd():
            private.copy_each(copies, originals)
        return into
    is_large = sum(tensor.nbytes for tensor in originals if not tensor.is_sparse) > MOST_DEVICE_BYTES
    return {name: t.detach().to("cpu" if is_large else t.device, copy=True) for name, t in tensors.items()}


@torch.no_grad()
def restore_snapshot(module: nn.Module, snapshot: Snapshot) -> None:
    for name, tensor in tensors_of(module).items():
        if name in snapshot and tensor.shape == snapshot[name].shape:
            _copy_into(tensor, snapshot[name])
        elif name in snapshot:  # a buffer that grows
            tensor.data = snapshot[name].to(tensor.device, copy=True)


def is_expanded(tensor: Tensor) -> bool:
    """Whether several of its elements share one address, as after `expand`. torch refuses to copy into it then."""
    return tensor.layout is torch.strided and any(
        stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True)
    )


def _copy_into(tensor: Tensor, saved: Tensor) -> None:
    if is_expanded(tensor):
        distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor, saved = tensor[distinct], saved[distinct]
    tensor.copy_(saved)


def are_finite(tensors: Iterable[Tensor]) -> bool:
    floats = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    with private.below_autograd():
        # Sums are cheap, but can overflow: the full test runs only if one is not finite. A GPU syncs once.
        if not all(tensor.is_cpu for tensor in floats):
            totals = [torch.stack(private.norm_each(floats)).sum()]
        elif floats and sum(map(Tensor.numel, floats)) < FEW_ELEMENTS:
            totals = [private.flatten_each(floats).sum()]
        else:
            totals = [tensor.sum() for tensor in floats]
        return cmath.isfinite(sum(total.item() for total in totals)) or all(t.isfinite().all() for t in floats)
