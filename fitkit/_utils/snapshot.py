"""Copies of a module's weights and buffers, to go back to."""

import math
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
        # Norms are cheap, but can overflow: only a suspect gets the full test.
        suspect = floats and not math.isfinite(torch.stack(private.norm_each(floats)).sum())
        return not suspect or all(bool(tensor.isfinite().all()) for tensor in floats)


class FiniteGuard:
    """Keeps the weights from the start of the epoch, in case they stop being finite."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._tables: list[dict[str, Tensor | None]] = []
        self._live: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._are_same = False

    def save(self, layers: Iterable[nn.Module], are_same: bool) -> None:
        """`are_same` promises that the module holds the tensors that it held last time, and will keep them."""
        self._are_same = are_same
        if not are_same:
            self._tables = [table for layer in layers for table in private.members(layer)[:2] if table]
        live = self._changeable()
        with torch.no_grad():
            if list(map(id, live)) != list(map(id, self._live)):
                self._live, self._copies = live, [tensor.clone() for tensor in live]
                self._names = {id(tensor): name for name, tensor in tensors_of(self.module).items()}
            elif live:
                private.copy_each(self._copies, live)

    def is_intact(self) -> bool:
        live = self._changeable()
        if are_finite(live):
            return True
        # An attention mask may hold -inf from the start.
        never_finite = {id(t) for t, copy in zip(self._live, self._copies, strict=True) if not are_finite([copy])}
        return are_finite(tensor for tensor in live if id(tensor) not in never_finite)

    def restore(self) -> None:
        pairs = zip(self._live, self._copies, strict=True)
        restore_snapshot(self.module, {self._names[id(tensor)]: copy for tensor, copy in pairs})

    def _changeable(self) -> list[Tensor]:
        if self._are_same:
            return self._live
        return [
            tensor
            for table in self._tables
            for tensor in table.values()
            if tensor is not None
            and not nn.parameter.is_lazy(tensor)
            and (tensor.requires_grad or type(tensor) is not nn.Parameter)
            and not tensor.is_sparse
        ]
