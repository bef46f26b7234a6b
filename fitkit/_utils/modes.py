"""Train and eval flags."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

from fitkit._utils import private
from fitkit._utils.module_index import ModuleIndex
from fitkit._utils.types import StateDict, do_nothing


class Modes:
    """Switches a module between training and evaluation, and back to exactly what it was.

    Attributes:
        frozen: The BatchNorm layers that the user put in eval mode inside a training module.
    """

    def __init__(self, module: nn.Module, before_user_code: Callable[[], None] = do_nothing) -> None:
        self.module, self.before_user_code = module, before_user_code
        self.frozen: list[str] = []
        self._index = ModuleIndex(module)

    def train(self) -> None:
        """As `module.train()`, except that frozen BatchNorm layers stay in eval mode."""
        layers = self._index.layers
        in_eval = [name for name, layer in layers.items() if not layer.training]
        if self.module.training or not self.frozen:  # after a callback's `module.eval()`, keep the earlier choice
            self.frozen = [name for name in in_eval if _is_frozen(name, layers)]
        if in_eval != self.frozen:
            self.before_user_code()  # undoing what the user's code did changes the module just as much
        self._switch(True, layers)
        for name in self.frozen:
            layers[name].training = False

    @contextmanager
    def kept(self, training: bool | None = None) -> Iterator[None]:
        """Put every flag back afterwards. Meanwhile the module is in the given mode, if there is one."""
        layers = self._index.layers
        before = {layer: layer.training for layer in layers.values()}
        try:
            if training is not None:
                self._switch(training, layers)
            yield
        finally:
            self._restore(before)

    def state_dict(self) -> StateDict:
        return {"training": [layer.training for layer in self._index.layers.values()]}

    def load_state_dict(self, state: StateDict) -> None:
        self._restore(dict(zip(self._index.layers.values(), state["training"], strict=False)))

    def _switch(self, training: bool, layers: dict[str, nn.Module]) -> None:
        tables = [vars(layer) for layer in layers.values() if type(layer).train is nn.Module.train]
        if len([table for table in tables if "training" in table and "train" not in table]) == len(layers):
            for table in tables:
                table["training"] = training  # Module.train would take longer than a small step
        else:
            self.before_user_code()
            self.module.train(training)

    def _restore(self, flags: dict[nn.Module, bool]) -> None:
        self._switch(flags[self.module], self._index.layers)  # an overridden `train` may do more than set flags
        for layer, training in flags.items():
            if layer.training != training:
                layer.training = training


def _is_frozen(name: str, layers: dict[str, nn.Module]) -> bool:
    parts = name.split(".")
    is_inside_training = any(layers[".".join(parts[:depth])].training for depth in range(len(parts)))
    return isinstance(layers[name], private.BatchNorm) and is_inside_training
