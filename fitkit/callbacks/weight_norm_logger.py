"""Logging the size of the weights."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fitkit._utils import private
from fitkit._utils.checks import number, whole_number
from fitkit._utils.names import select
from fitkit.engine.callback import Callback, Logs, Priority, read_only
from fitkit.optim.weight_rules import weights_of


class WeightNormLogger(Callback):
    """Log `weight_norm`, over all weights with two or more dimensions, and `weight_norm/<parameter>`.

    Args:
        layers: Module names, parameter names or globs to log one by one. `None` takes every weight.
            A bias is logged only when a pattern selects no weight.
        every: Log at the multiples of this epoch.
        p: The order of the norm.
        grads: Also log `grad_norm` and `grad_norm/<parameter>` of the epoch's last batch. Where
            clipping logs `grad_norm` already, that one stays.

    Example:
        ```python
        model.fit((X, y), epochs=20, callbacks=[fitkit.WeightNormLogger("0", every=10)])
        ```
    """

    priority: float = Priority.SETTINGS

    def __init__(
        self, layers: str | Iterable[str] | None = None, every: int = 1, p: float = 2, grads: bool = False
    ) -> None:
        if layers is None:
            layers = []
        self.layers = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
        self.every = whole_number("every", every)
        self.p = p if p == math.inf else number("p", p, positive=True)
        self.grads = grads

    def on_setup(self) -> None:
        parameters, self._weights = dict(self.model.module.named_parameters()), weights_of(self.model.module)
        self._chosen = {} if self.layers else dict(self._weights)
        for pattern in self.layers:
            names = select("layers", pattern, parameters)
            self._chosen |= {name: parameters[name] for name in [n for n in names if n in self._weights] or names}
        self.model.fit_state.expected_logs |= {"weight_norm", *(f"weight_norm/{name}" for name in self._chosen)}

    @read_only
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if epoch % self.every:
            return
        tensors = self._weights | self._chosen
        self._log("weight_norm", dict(tensors), logs)
        if self.grads:
            gradients = {name: p.grad for name, p in tensors.items() if p.grad is not None}
            self._log("grad_norm", {name: gradient.to_dense() for name, gradient in gradients.items()}, logs)

    def _log(self, quantity: str, tensors: dict[str, Tensor], logs: Logs) -> None:
        if not tensors:
            return
        with torch.no_grad():
            values = torch.stack(private.norm_each(list(tensors.values()), self.p)).tolist()
        norms = dict(zip(tensors, values, strict=True))
        of_weights = [norm for name, norm in norms.items() if name in self._weights]
        is_largest = self.p == math.inf
        total = max(of_weights, default=0.0) if is_largest else sum(n**self.p for n in of_weights) ** (1 / self.p)
        logs.setdefault(quantity, total)
        logs |= {f"{quantity}/{name}": norms[name] for name in self._chosen if name in norms}
