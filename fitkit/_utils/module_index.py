"""A module's layers and tensors by name, without walking the module each time."""

import operator

from torch import Tensor, nn

from fitkit._utils import private


class ModuleIndex:
    """What `named_modules`, `named_parameters` and `named_buffers` would give now.

    Those walks take longer than a small step. Each access here only makes sure that no member was replaced.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._walk()

    @property
    def layers(self) -> dict[str, nn.Module]:
        self._update()
        return self._layers

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        self._update()
        return self._parameters

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The parameters and the buffers."""
        self._update()
        return self._tensors

    def _present_members(self) -> list[object]:
        return [member for table in filter(None, self._tables) for member in table.values()]

    def _update(self) -> None:
        members = self._present_members()
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            self._walk()

    def _walk(self) -> None:
        self._layers = dict(self.module.named_modules())
        self._parameters = dict(self.module.named_parameters())
        self._tensors = {**self._parameters, **dict(self.module.named_buffers())}
        self._tables = [table for layer in self._layers.values() for table in private.members(layer)]
        self._members = self._present_members()
