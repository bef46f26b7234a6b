"""Calling torch's fused Adam, AdamW and SGD kernels on the optimizer's own state, without its Python."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim import SGD, Adam, AdamW, Optimizer

from fitkit._utils import private
from fitkit.accel.known import is_patch
from fitkit.accel.subnormals import FLUSH_EVERY, flush_subnormals
from fitkit.accel.watch import UserCodeWatch
from fitkit.optim.optimizers import Optimizers, held_by

Kernel = Callable[[list[Any]], None]
_FIXED_OPTIONS = ("amsgrad", "decoupled_weight_decay", "differentiable", "foreach")  # these choose the kernel


class FusedOptimizers(Optimizers):
    """The same optimizers, stepped by a fused kernel where there is one.

    The step of any optimizer but torch's own, or of one with hooks, is the user's code.

    Attributes:
        static: A replay's list of gradients, while those are in `.grad`. The same list means the same tensors.
    """

    def __init__(self, plain: Optimizers, watch: UserCodeWatch) -> None:
        vars(self).update(vars(plain))
        self.watch = watch
        self.updates = 0
        self.static: list[Tensor | None] | None = None
        self._fused = [FusedUpdate(optimizer, watch, allowed=not plain.scaler) for optimizer in plain]

    @property
    def has_fused(self) -> bool:
        return any(fused.has_stepped for fused in self._fused)

    def zero_grad(self) -> None:
        for fused in self._fused:
            if not fused.zero_grad():
                self.watch.before_user_code()
                fused.optimizer.zero_grad()

    def step(self, chosen: list[Optimizer]) -> None:
        if self.scaler:
            self.watch.before_user_code()
            super().step(chosen)
        else:
            for fused in self._fused:
                if fused.optimizer in chosen and not fused.step(self.static):
                    if not fused.is_torchs_own():
                        self.watch.before_user_code()
                    super().step([fused.optimizer])
        self._count_update()

    def step_with_closure(self, loss: Tensor, recompute: Callable[[], Tensor]) -> None:
        self.watch.before_user_code()
        super().step_with_closure(loss, recompute)
        self._count_update()

    def _count_update(self) -> None:
        self.updates += 1
        if self.updates % FLUSH_EVERY == 0:
            for optimizer in self:
                flush_subnormals(optimizer)


class FusedUpdate:
    """One optimizer's kernels. Options are read from its groups at every step, so an edit takes effect at once."""

    def __init__(self, optimizer: Optimizer, watch: UserCodeWatch, allowed: bool) -> None:
        self.optimizer, self.watch = optimizer, watch
        self.allowed = allowed and type(optimizer) in (Adam, AdamW, SGD)
        self._is_torchs_class = type(optimizer) in vars(torch.optim).values()
        self._is_torchs_own = self.has_stepped = False
        self._hooks_checked_at: int | None = None
        self._kernels_checked_at: int | None = None
        self._parameters: list[nn.Parameter] = []
        self._count_updates = partial(_count_updates, self._parameters)
        self._kernels: list[tuple[Kernel, list[nn.Parameter]]] | None = None
        self._prepared_for: list[object] | None = None  # which gradients are absent or sparse, and which momenta
        self._static: list[Tensor | None] | None = None
        self._calls: list[tuple[Kernel, list[Any]]] | None = None  # the kernels with the static gradients
        self._prepared_momenta: list[bool] = []
        self._prepared_as: list[object] = []
        self._aliases: list[tuple[Tensor, Tensor]] = []
        self._count_copies: list[tuple[Tensor, Tensor]] = []  # pairs of a kernel's step counts and the optimizer's
        self._held: list[object] = []  # keeps the fingerprinted objects alive, so that their ids stay unique

    def is_torchs_own(self) -> bool:
        """Whether a step runs nothing but torch's code. This is checked again after the user's code has run."""
        if self._is_torchs_class and self._hooks_checked_at != self.watch.runs:
            self._hooks_checked_at, optimizer = self.watch.runs, self.optimizer
            self._parameters[:] = held_by(optimizer)
            has_hooks = private.have_hooks(self._parameters) or private.is_step_observed(optimizer)
            self._is_torchs_own = not (has_hooks or is_patch(type(optimizer).step))
        return self._is_torchs_own

    def zero_grad(self) -> bool:
        """Clear the gradients, or return False where `optimizer.zero_grad` has to."""
        if not self.is_torchs_own():
            return False
        for parameter in self._parameters:
            parameter.grad = None
        return True

    def step(self, static: list[Tensor | None] | None) -> bool:
        """Update the parameters, or return False where `optimizer.step` has to."""
        is_as_before = static and static is self._static and self._kernels_checked_at == self.watch.runs
        if is_as_before and (type(self.optimizer) is not SGD or self._momenta() == self._prepared_momenta):
            calls = self._calls
        elif (calls := self._prepared_calls()) is not None:
            self._static, self._calls = static, calls if static else None
            self.watch.undo_before_user_code(self._count_updates)
        if calls is None:
            return False
        private.set_grad_enabled(False)  # torch.no_grad() takes a tenth of a small update
        try:
            for kernel, gradients in calls:
                kernel(gradients)
        finally:
            private.set_grad_enabled(True)
        return True

    def _prepared_calls(self) -> list[tuple[Kernel, list[Any]]] | None:
        self._static = None
        if not (self.allowed and self.is_torchs_own()):
            return None
        which: list[object] = [(gradient := p.grad) is not None and gradient.layout for p in self._parameters]
        if type(self.optimizer) is SGD:
            self._prepared_momenta = self._momenta()
            which += self._prepared_momenta
        if which != self._prepared_for or self._has_changed():
            self._prepare(which)
        if self._kernels is None:
            return None
        return [(kernel, [parameter.grad for parameter in parameters]) for kernel, parameters in self._kernels]

    def _momenta(self) -> list[bool]:
        return [bool(group["momentum"]) for group in self.optimizer.param_groups]

    def _has_changed(self) -> bool:
        if self._kernels_checked_at == self.watch.runs:
            return False
        self._kernels_checked_at = self.watch.runs
        for on_device, counts in self._count_copies:
            on_device.copy_(counts, non_blocking=True)
        is_same = self._fingerprint(self._parts()) == self._prepared_as
        return not (is_same and all(starmap(Tensor.is_set_to, self._aliases)))  # `.data` may have been assigned

    def _prepare(self, which: list[object]) -> None:
        self._kernels = self._prepared_for = None
        self._count_copies.clear()
        groups = [(group, [p for p in group["params"] if p.grad is not None]) for group in self.optimizer.param_groups]
        groups = [(group, parameters) for group, parameters in groups if parameters]
        if all(not group["differentiable"] and group["foreach"] is None and _are_fusable(p) for group, p in groups):
            kernels, make = [], _sgd if type(self.optimizer) is SGD else partial(_adam, self._count_copies)
            for group, parameters in groups:
                if make is not _sgd:
                    _begin_adam_state(self.optimizer, group, parameters)
                states = [self.optimizer.state.get(parameter, {}) for parameter in parameters]
                if (kernel := make(self.optimizer, group, parameters, states)) is None:
                    return  # the optimizer has yet to make its state, so the next step tries again
                kernels.append((kernel, parameters))
            self._kernels, self.has_stepped = kernels, True
        self._prepared_for, self._kernels_checked_at, self._held = which, self.watch.runs, self._parts()
        self._prepared_as = self._fingerprint(self._held)
        self._aliases = [(tensor, tensor.detach()) for tensor in _strided(self._held)]

    def _fingerprint(self, parts: list[object]) -> list[object]:
        groups = self.optimizer.param_groups
        options = [(len(group["params"]), *map(group.get, _FIXED_OPTIONS)) for group in groups]
        gradients = _strided([parameter.grad for parameter in self._parameters])
        return [*map(id, parts), *options, *map(Tensor.stride, gradients)]

    def _parts(self) -> list[object]:
        """The objects that the kernels hold, any of which the user's code might replace."""
        states = [value for state in self.optimizer.state.values() for value in state.values()]
        return [*self.optimizer.param_groups, *self._parameters, *states]


def _strided(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided]


def _count_updates(parameters: list[nn.Parameter]) -> None:
    """The kernels do not raise a parameter's version, by which the user's code may tell that it has changed."""
    increment_version([parameter for parameter in parameters if parameter.requires_grad])


def _are_fusable(parameters: list[Any]) -> bool:
    """The kernels walk raw memory, and on the CPU they silently skip half precision."""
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


def _begin_adam_state(optimizer: Optimizer, group: dict[str, Any], parameters: list[Any]) -> None:
    """Create Adam's initial state, as its own first step would. That step is unfused, and slow on a large model."""
    for parameter in parameters:
        if not (state := optimizer.state[parameter]):
            is_on_device = group["fused"] or group["capturable"]
            dtype = (
                torch.float64 if torch.get_default_dtype() is torch.float64 and not group["fused"] else torch.float32
            )
            state["step"] = torch.zeros((), dtype=dtype, device=parameter.device if is_on_device else "cpu")
            state |= {key: torch.zeros_like(parameter) for key in _adam_keys(group)}


def _adam_keys(group: dict[str, Any]) -> list[str]:
    return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]


def _adam(
    count_copies: list[tuple[Tensor, Tensor]],
    optimizer: Optimizer,
    group: dict[str, Any],
    parameters: list[Any],
    states: list[Any],
) -> Kernel | None:
    if (lists := _state_lists(parameters, states, *_adam_keys(group))) is None:
        return None
    means, squares, maxima = [*lists, []][:3]
    # The step counts become views of one tensor, so that one addition advances them all. They stay where the optimizer
    # keeps them, usually the CPU, so the CUDA kernel gets a copy on the device.
    counts = torch.stack([state["step"] for state in states])
    for state, count in zip(states, counts.unbind(), strict=True):
        state["step"] = count
    on_device = counts.to(parameters[0].device, torch.float32, non_blocking=True)
    kernel_steps = on_device.unbind()
    counters: list[Any] = [(counts.numpy(), torch.ones_like(counts).numpy()) if counts.is_cpu else (counts, 1)]
    if on_device is not counts:
        counters.append((on_device, 1))
        count_copies.append((on_device, counts))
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
