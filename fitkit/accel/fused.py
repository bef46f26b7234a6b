"""Calling torch's fused Adam, AdamW and SGD kernels on the optimizer's own state, without its Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from fitkit._utils import private
from fitkit.accel.purity import is_patch
from fitkit.accel.subnormals import FLUSH_EVERY, flush_subnormals
from fitkit.accel.watch import UserCodeWatch
from fitkit.optim.optimizers import Optimizers, held_by

Kernel = Callable[[list[Any]], None]
_FIXED_OPTIONS = ("amsgrad", "decoupled_weight_decay", "differentiable", "foreach")  # these choose the kernel


class FusedOptimizers(Optimizers):
    """The same optimizers, stepped by a fused kernel where there is one.

    The step of any optimizer but torch's own, or of one with hooks, is the user's code.
    """

    def __init__(self, plain: Optimizers, watch: UserCodeWatch) -> None:
        super().__init__(plain.by_glob, plain.names, plain.scaler)
        self.watch = watch
        self.updates = 0
        self._fused = [FusedUpdate(optimizer, watch, allowed=not plain.scaler) for optimizer in plain]

    def zero_grad(self) -> None:
        for fused in self._fused:
            if not fused.zero_grad():
                self.watch.before_user_code()
                fused.optimizer.zero_grad()

    def step(self, closure: Callable[[], Tensor] | None) -> None:
        if closure or self.scaler:
            self.watch.before_user_code()
            super().step(closure)
        else:
            for fused in self._fused:
                if not fused.step():
                    if not fused.is_torchs_own():
                        self.watch.before_user_code()
                    fused.optimizer.step()
        self.updates += 1
        if self.updates % FLUSH_EVERY == 0:
            for optimizer in self:
                flush_subnormals(optimizer)


class FusedUpdate:
    """One optimizer's kernels. Options are read from its groups at every step, so an edit takes effect at once."""

    def __init__(self, optimizer: Optimizer, watch: UserCodeWatch, allowed: bool) -> None:
        self.optimizer, self.watch = optimizer, watch
        self.allowed = allowed and type(optimizer) in (Adam, AdamW, SGD)
        self._is_torchs_class = type(optimizer) in vars(torch.optim).values() and not is_patch(type(optimizer).step)
        self._is_torchs_own = False
        self._checked_at: int | None = None
        self._parameters: list[nn.Parameter] = []
        self._held: list[object] = []  # so that no other object can take one of their ids
        self._prepared_as: list[object] = []
        self._kernels: list[tuple[Kernel, list[nn.Parameter]]] = []
        self._prepared_for: list[bool] | None = None  # which gradients and momenta are absent

    def zero_grad(self) -> bool:
        """Clear the gradients, or return False where `optimizer.zero_grad` has to."""
        if not self.is_torchs_own():
            return False
        for parameter in self._parameters:
            parameter.grad = None
        return True

    def step(self) -> bool:
        """Update the parameters, or return False where `optimizer.step` has to."""
        if not (self.allowed and self.is_torchs_own()):
            return False
        which = [parameter.grad is None for parameter in self._parameters]
        if type(self.optimizer) is SGD:
            which += [not group["momentum"] for group in self.optimizer.param_groups]
        if which != self._prepared_for and not self._prepare(which):
            return False
        private.set_grad_enabled(False)  # torch.no_grad() takes a tenth of a small update
        try:
            for kernel, parameters in self._kernels:
                kernel([parameter.grad for parameter in parameters])
        finally:
            private.set_grad_enabled(True)
        return True

    def is_torchs_own(self) -> bool:
        """Whether a step runs nothing but torch's code. This is found anew after the user's code has run."""
        if self._is_torchs_class and self._checked_at != self.watch.runs:
            self._checked_at = self.watch.runs
            self._parameters = held_by(self.optimizer)
            has_hooks = any(map(private.has_tensor_hooks, self._parameters))
            self._is_torchs_own = not (has_hooks or private.is_step_observed(self.optimizer))
            if self.allowed and self._fingerprint(self._parts()) != self._prepared_as:
                self._prepared_for = None
        return self._is_torchs_own

    def _prepare(self, which: list[bool]) -> bool:
        self._kernels, self._prepared_for = [], None
        for group in self.optimizer.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            if group["differentiable"] or group["foreach"] is not None or not _are_fusable(parameters):
                self.allowed = False
                return False
            states = [self.optimizer.state.get(parameter, {}) for parameter in parameters]
            kernel = (_sgd if type(self.optimizer) is SGD else _adam)(self.optimizer, group, parameters, states)
            if kernel is None:  # the optimizer has yet to make its state
                return False
            self._kernels.append((kernel, parameters))
        self._prepared_for, self._held = which, self._parts()
        self._prepared_as = self._fingerprint(self._held)
        return True

    def _fingerprint(self, parts: list[object]) -> list[object]:
        options = [group.get(name) for group in self.optimizer.param_groups for name in _FIXED_OPTIONS]
        layouts = [(p.data_ptr(), p.stride(), p.dtype) for _, parameters in self._kernels for p in parameters]
        return [*map(id, parts), *layouts, *options]

    def _parts(self) -> list[object]:
        """The objects that the kernels hold, any of which a callback might replace."""
        states = [value for state in self.optimizer.state.values() for value in state.values()]
        return [*self.optimizer.param_groups, *self._parameters, *states]


def _are_fusable(parameters: list[Any]) -> bool:
    """The kernels walk raw memory, and on the CPU skip half precision without a word."""
    first = parameters[0]
    return (
        len(set(parameters)) == len(parameters)
        and first.dtype in (torch.float32, torch.float64)
        and first.device.type in ("cpu", "cuda")
        and all(type(p) is nn.Parameter and (p.dtype, p.device) == (first.dtype, first.device) for p in parameters)
        and all(p.grad.layout == torch.strided and _is_laid_out_like(p, p.grad) for p in parameters)
    )


def _is_laid_out_like(parameter: Tensor, tensor: Tensor) -> bool:
    layouts = (torch.contiguous_format, torch.channels_last)
    return any(parameter.is_contiguous(memory_format=f) and tensor.is_contiguous(memory_format=f) for f in layouts)


def _state_lists(parameters: list[Any], states: list[dict[str, Any]], *keys: str) -> list[list[Tensor]] | None:
    lists: list[list[Any]] = [[state.get(key) for state in states] for key in keys]
    is_ready = all(
        t is not None and _is_laid_out_like(p, t) for each in lists for p, t in zip(parameters, each, strict=True)
    )
    return lists if is_ready else None


def _adam(optimizer: Optimizer, group: dict[str, Any], parameters: list[Any], states: list[Any]) -> Kernel | None:
    keys = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
    if (lists := _state_lists(parameters, states, *keys)) is None:
        return None
    means, squares, maxima = [*lists, []][:3]
    # The step counts become views of one tensor, which one addition moves on. They stay where the optimizer
    # keeps them, usually the CPU, so the CUDA kernel gets a twin.
    counts = torch.stack([state["step"] for state in states])
    for state, count in zip(states, counts.unbind(), strict=True):
        state["step"] = count
    twin = counts.to(parameters[0].device, torch.float32, non_blocking=True)
    kernel_steps = twin.unbind()
    counters: list[Any] = [(counts.numpy(), torch.ones_like(counts).numpy()) if counts.is_cpu else (counts, 1)]
    counters += [(twin, 1)] * (twin is not counts)
    is_decoupled = type(optimizer) is AdamW or group.get("decoupled_weight_decay", False)
    fused = private.fused_adamw if is_decoupled else private.fused_adam

    def kernel(gradients: list[Tensor]) -> None:
        for counter, one in counters:
            counter += one
        beta1, beta2 = group["betas"]
        fused(
            parameters,
            gradients,
            means,
            squares,
            maxima,
            kernel_steps,
            lr=float(group["lr"]),
            beta1=float(beta1),
            beta2=float(beta2),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=bool(maxima),
            maximize=group["maximize"],
        )

    return kernel


def _sgd(optimizer: Optimizer, group: dict[str, Any], parameters: list[Any], states: list[Any]) -> Kernel | None:
    lists = _state_lists(parameters, states, "momentum_buffer") if group["momentum"] else [[]]
    if lists is None:
        return None

    def kernel(gradients: list[Tensor]) -> None:
        private.fused_sgd(
            *(parameters, gradients, lists[0]),
            weight_decay=group["weight_decay"],
            momentum=group["momentum"],
            lr=float(group["lr"]),
            dampening=group["dampening"],
            nesterov=group["nesterov"],
            maximize=group["maximize"],
            is_first_step=False,
        )

    return kernel
