"""Every use of a torch name that is not public, in one place to check against a new torch."""

from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.utils import parametrize
from torch.optim import optimizer as _optimizer
from torch.utils._python_dispatch import TorchDispatchMode

BatchNorm = _BatchNorm
Dropout = _DropoutNd
Operator = torch._ops.OpOverload
TupleField = type(namedtuple("Example", "field").field)  # type: ignore[attr-defined]

fused_adam = torch._fused_adam_
fused_adamw = torch._fused_adamw_
fused_sgd = torch._fused_sgd_
copy_each = torch._foreach_copy_
flatten_each = torch._C._nn.flatten_dense_tensors
norm_each = torch._foreach_norm
operators = torch._C._VariableFunctions

_softmax, _softmax_backward = torch.ops.aten._log_softmax, torch.ops.aten._log_softmax_backward_data
WRITING_SOFTMAX: dict[object, Any] = {
    operator.default: (operator.out, "out") for operator in (_softmax, _softmax_backward)
}
SOFTMAX_BINDINGS: dict[object, Callable[..., Tensor]] = {
    **dict.fromkeys([_softmax.default, _softmax.out], torch._log_softmax),
    **dict.fromkeys([_softmax_backward.default, _softmax_backward.out], torch._log_softmax_backward_data),
}
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default  # a view, although its schema does not say so
LAYING_OUT = {getattr(torch.ops.aten, name).default for name in ("view", "_unsafe_view", "clone")}
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView  # where a DispatchMode sees the operators
set_grad_enabled = torch._C._set_grad_enabled

# A dispatch key below autograd that torch keeps for libraries outside it, and on which it registers nothing.
_OWN_KEY_NAME = "Fake"
_OWN_KEY: Any = torch._C._parse_dispatch_key(_OWN_KEY_NAME)
_libraries: list[object] = []  # a registration lasts as long as its library
with_own_kernels = partial(torch._C._IncludeDispatchKeyGuard, _OWN_KEY)
without_own_kernels = partial(torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(_OWN_KEY))
has_own_kernels = partial(torch._C._dispatch_tls_is_dispatch_key_included, _OWN_KEY)
has_dispatch_mode = torch._C._len_torch_dispatch_stack
onednn_linear: Any = None
if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
    onednn_linear = torch.ops.mkldnn._linear_pointwise.default._op

CALL_PATH = ("__call__", "_wrapped_call_impl", "_call_impl")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
GLOBAL_HOOKS: list[dict[Any, Any]] = [getattr(_module, f"_global{name}") for name in _HOOKS]


class DispatchMode(TorchDispatchMode):
    """Sees each operator that runs, below autograd, through `intercept`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C._SetExcludeDispatchKeyGuard(_OWN_KEY, False):  # a mode must not change which kernel runs
            return self.intercept(func, args, kwargs or {})


def register_own_kernels(kernels: Mapping[Any, Callable[..., Any]]) -> bool:
    """Put functions in the place of some operators, for the threads that are inside `with_own_kernels`.

    A dispatch mode could do that too, but would send every other operator through Python as well. Returns False if
    torch or another library has taken the key.
    """
    taken = torch._C._dispatch_get_registrations_for_dispatch_key(_OWN_KEY_NAME)
    if taken or torch._C._dispatch_has_backend_fallback(_OWN_KEY):
        return False
    _libraries.extend([everything := torch.library.Library("_", "IMPL"), aten := torch.library.Library("aten", "IMPL")])
    everything.fallback(torch.library.fallthrough_kernel, _OWN_KEY_NAME)
    for operator, kernel in kernels.items():
        aten.impl(operator, kernel, _OWN_KEY_NAME)
    return True


def is_ordinary_on_cpu(tensor: Tensor) -> bool:
    """Whether it dispatches straight to the CPU's kernel, so is not sparse, negated, wrapped or the like."""
    return type(tensor) in (Tensor, nn.Parameter) and torch._C._dispatch_keys(tensor).raw_repr() in _ordinary_keys()


@cache
def _ordinary_keys() -> set[int]:
    with torch.inference_mode():
        inferred = torch.empty(0, device="cpu")
    with torch.inference_mode(False):
        return {torch._C._dispatch_keys(tensor).raw_repr() for tensor in (inferred, torch.empty(0, device="cpu"))}


def entry_point(operator: Any) -> Callable[..., Any]:
    """An operator without the Python frame around it. A plain function is returned as it is."""
    return getattr(operator, "_op", operator)  # type: ignore[no-any-return]


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {formal.name: value for formal, value in zip(operator._schema.arguments, args, strict=False)} | kwargs


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator changes in place."""
    if not hasattr(operator, "_schema") or not (operator._schema.is_mutable or "batch_norm" in operator.__name__):
        return []
    named, formals = named_arguments(operator, args, kwargs), operator._schema.arguments
    declared = [formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write]
    undeclared = ["running_mean", "running_var"] if named.get("training", True) else []
    return [named.get(name) for name in (*declared, *undeclared)]


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory. Unlike an address, it also tells empty tensors apart."""
    return int(tensor.untyped_storage()._cdata)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def version(tensor: Tensor) -> int:
    """A counter that rises with each write in place."""
    return tensor._version


def members(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The live tables of a module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def module_hooks(module: nn.Module) -> list[dict[Any, Any]]:
    return [getattr(module, name) for name in _HOOKS]


def has_tensor_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def have_hooks(tensors: Iterable[Tensor]) -> bool:
    """Whether any of them `has_tensor_hooks`."""
    return any(map(any, map(_TENSOR_HOOKS, tensors)))


def is_step_observed(optimizer: Any) -> bool:
    """Whether anything but a torch scheduler would notice that `optimizer.step` was not called."""
    replaced = vars(optimizer).get("step")
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _optimizer._global_optimizer_pre_hooks
        or _optimizer._global_optimizer_post_hooks
        or "zero_grad" in vars(optimizer)
        or (replaced is not None and not hasattr(replaced, "_wrapped_by_lr_sched"))
    )


def mark_stepped(optimizer: Any) -> None:
    """Tell a scheduler that the optimizer steps first, which it cannot see of a fused kernel."""
    optimizer._opt_called = True


def inner_schedulers(scheduler: Any) -> Iterable[Any]:
    return getattr(scheduler, "_schedulers", ())


def milestones(scheduler: Any) -> list[int]:
    """Where a SequentialLR goes from one scheduler to the next."""
    return list(getattr(scheduler, "_milestones", ()))


def cycle_length(scheduler: Any) -> Mapping[str, Any]:
    """The part of a OneCycleLR's state that follows from the length of the run."""
    return {"total_steps": scheduler.total_steps, "_schedule_phases": scheduler._schedule_phases}


def layer_versions(weights: Mapping[str, Any]) -> dict[str, Any] | None:
    """What a `state_dict` notes about the version of each layer."""
    return getattr(weights, "_metadata", None)


def with_layer_versions(weights: Mapping[str, Any], versions: dict[str, Any] | None) -> dict[str, Any]:
    ordered = OrderedDict(weights)
    vars(ordered)["_metadata"] = versions
    return ordered


def is_compiled(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called, or this is what `torch.compile` returned."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def forget_dead_workers(loader: Any) -> None:
    """Make a DataLoader start new persistent workers, if a signal has killed those that it had."""
    if not all(worker.is_alive() for worker in getattr(getattr(loader, "_iterator", None), "_workers", ())):
        loader._iterator = None


def is_caching_parametrizations() -> bool:
    return bool(parametrize._cache_enabled)


def is_grad_mode_wrapper(function: Any) -> bool:
    """Whether this is what a decorator such as `torch.no_grad()` put around a function."""
    return function.__globals__.get("__name__") == "torch.utils._contextlib" and hasattr(function, "__wrapped__")


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Silence the warning that vmap prints when it has no batching rule for an operator, and loops instead."""
    switch = getattr(torch._C._functorch, "_set_vmap_fallback_warning_enabled", lambda is_on: None)
    switch(False)
    try:
        yield
    finally:
        switch(True)
