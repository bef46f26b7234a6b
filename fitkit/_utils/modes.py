"""Train and eval flags."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from torch import nn

from fitkit._utils import private
from fitkit._utils.module_index import ModuleIndex
from fitkit._utils.types import StateDict, do_nothing


class Modes:
    """Switches a module between training and evaluation, and back to exactly what it was.

    Attributes:
        held: The layers that `freeze` keeps in eval mode.
        frozen: Those that the user put in eval mode inside a training module: BatchNorm, and parts that cannot train.
    """

    def __init__(
        self, module: nn.Module, before_user_code: Callable[[], None] = do_nothing, held: set[str] | None = None
    ) -> None:
        self.module, self.before_user_code = module, before_user_code
        self.held = set() if held is None else held
        self.frozen: list[str] = []
        self._index = ModuleIndex(module)

    @property
    def frozen_batch_norms(self) -> list[str]:
        return [name for name in self.frozen if isinstance(self._index.layers[name], private.BatchNorm)]

    def train(self) -> None:
        """As `module.train()`, except that held and frozen layers stay in eval mode."""
        layers = self._index.layers
        in_eval = {name for name, layer in layers.items() if not layer.training}
        if self.module.training or not self.frozen:  # after a callback's `module.eval()`, keep the earlier choice
            self.frozen = _frozen_among(in_eval - self.held, layers) if in_eval else []
        staying = {*self.frozen, *self.held} & layers.keys() - {""}
        if in_eval != staying:
            self.before_user_code()  # flags are about to change, so the shortcuts must check their guards again
        self._switch(True)
        for name in staying:
            layers[name].training = False

    @contextmanager
    def kept(self, training: bool | None = None) -> Iterator[None]:
        """Put every flag back afterwards. Meanwhile the module is in the given mode, if there is one."""
        layers = self._index.layers
        before = {layer: layer.training for layer in layers.values()}
        try:
            if training is not None:
                self._switch(training)
            yield
        finally:
            self._restore(before)

    def state_dict(self) -> StateDict:
        return {"training": [layer.training for layer in self._index.layers.values()], "held": sorted(self.held)}

    def load_state_dict(self, state: StateDict) -> None:
        self.held.clear()
        self.held.update(state["held"])
        self._restore(dict(zip(self._index.layers.values(), state["training"], strict=False)))

    def flag_tables(self) -> list[dict[str, Any]] | None:
        """The dicts that hold each layer's `training`, if setting those is all that `train` would do."""
        layers = self._index.layers
        tables = [vars(layer) for layer in layers.values() if type(layer).train is nn.Module.train]
        is_plain = len([table for table in tables if "training" in table and "train" not in table]) == len(layers)
        return tables if is_plain else None

    def _switch(self, training: bool) -> None:
        if tables := self.flag_tables():
            for table in tables:
                table["training"] = training  # Module.train would take longer than a small step
        else:
            self.before_user_code()
            self.module.train(training)

    def _restore(self, flags: dict[nn.Module, bool]) -> None:
        self._switch(flags[self.module])  # an overridden `train` may do more than set flags
        for layer, training in flags.items():
            if layer.training != training:
                layer.training = training


def _frozen_among(in_eval: set[str], layers: dict[str, nn.Module]) -> list[str]:
    frozen, cannot_train = [], {}
    for name in (name for name in layers if name in in_eval):
        parts = name.split(".")
        path = [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
        if not any(layers[step].training for step in path):
            continue
        # The whole part that is in eval mode decides. A trainable one may have frozen pieces, as under LoRA.
        root = next(step for outer, step in reversed(list(pairwise(path))) if layers[outer].training)
        if root not in cannot_train:
            flags = {parameter.requires_grad for parameter in layers[root].parameters()}
            cannot_train[root] = flags == {False}
        if cannot_train[root] or isinstance(layers[name], private.BatchNorm):
            frozen.append(name)
    return frozen
