"""Train and eval flags."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from fitkit._utils import private


class Modes:
    """Switches a module between training and evaluation, and back to exactly what it was."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.frozen: list[str] = []
        self._children: list[list[nn.Module | None]] = []
        self._tables: list[dict[str, nn.Module | None]] = []
        self._survey()

    def flags(self) -> list[bool]:
        if [list(table.values()) for table in self._tables] != self._children:
            self._survey()
        return [layer.training for layer in self.layers.values()]

    def restore(self, flags: list[bool]) -> None:
        if not self._is_plain:
            self.module.train(flags[0])  # an overridden `train` may do more than set flags
        for layer, flag in zip(self.layers.values(), flags, strict=False):
            if self._is_plain:
                vars(layer)["training"] = flag  # Module.__setattr__ would cost more than a small step
            elif layer.training != flag:
                layer.training = flag

    def train(self) -> None:
        """As `module.train()`, except that a BatchNorm in eval mode inside a training module stays so."""
        flags = self.flags()
        if flags[0] or not self.frozen:  # after a callback's `module.eval()`, keep the earlier choice
            self.frozen = [name for name in self.batch_norms if self._is_held_in_eval(name)]
        self._switch(True, flags)
        for name in self.frozen:
            self.layers[name].training = False

    @contextmanager
    def kept(self) -> Iterator[None]:
        self.flags()
        before = {layer: layer.training for layer in self.layers.values()}
        try:
            yield
        finally:
            self.flags()
            self.restore([before.get(layer, before[self.module]) for layer in self.layers.values()])

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        flags = self.flags()
        try:
            self._switch(False, flags)
            yield
        finally:
            self.restore(flags)

    def _switch(self, training: bool, flags: list[bool]) -> None:
        if not self._is_plain:
            self.module.train(training)
        elif (not training) in flags:
            self.restore([training] * len(flags))

    def _is_held_in_eval(self, name: str) -> bool:
        if self.layers[name].training:
            return False
        parts = name.split(".")
        return any(self.layers[".".join(parts[:depth])].training for depth in range(len(parts)))

    def _survey(self) -> None:
        self.layers = dict(self.module.named_modules())
        self.batch_norms = [name for name, layer in self.layers.items() if isinstance(layer, private.BatchNorm)]
        self._tables = [private.members(layer)[2] for layer in self.layers.values()]
        self._children = [list(table.values()) for table in self._tables]
        self._is_plain = all(
            type(layer).train is nn.Module.train and "training" in vars(layer) and "train" not in vars(layer)
            for layer in self.layers.values()
        )
