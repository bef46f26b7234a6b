"""Detecting weights that are no longer finite, and restoring earlier ones."""

from torch import Tensor, nn

from fitkit._utils.module_index import ModuleIndex
from fitkit._utils.snapshot import are_finite, copies_of, restore_snapshot


class FiniteGuard:
    """Keeps the weights from the start of the epoch, in case they stop being finite."""

    def __init__(self, module: nn.Module) -> None:
        self._index = ModuleIndex(module)
        self._copies: dict[str, Tensor] = {}

    def save(self) -> None:
        self._copies = copies_of(self._changeable(), self._copies)

    def add_new(self) -> None:
        """Also keep the weights that lazy layers have made since `save`."""
        self._copies |= copies_of({name: t for name, t in self._changeable().items() if name not in self._copies}, {})

    def is_intact(self) -> bool:
        live = self._changeable()
        if are_finite(live.values()):
            return True
        # An attention mask may hold -inf from the start.
        never_finite = {name for name, copy in self._copies.items() if not are_finite([copy])}
        return are_finite(tensor for name, tensor in live.items() if name not in never_finite)

    def has_moved(self) -> bool:
        parameters = self._index.parameters.items()
        return any(
            name not in self._copies or not p.equal(self._copies[name].to(p.device))
            for name, p in parameters
            if p.requires_grad
        )

    def restore(self) -> None:
        restore_snapshot(self._index.module, self._copies)

    def _changeable(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in self._index.tensors.items()
            if (tensor.requires_grad if type(tensor) is nn.Parameter else not nn.parameter.is_lazy(tensor))
            and not tensor.is_sparse
        }
