"""Deciding whether a forward pass is nothing but tensor operations.

A recording repeats the operators of one call, and none of its Python. That is right only if the Python
can reach nothing but tensors, layers, constants and torch's functions, and stores nothing. This is read
from the bytecode, and whatever is not recognised counts as impure.
"""

import builtins
import dis
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache, partial, partialmethod
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType

import torch
from torch import Tensor, nn
from torch.nn import functional

from fitkit._utils import private
from fitkit.accel.guards import CONSTANTS, Guards, has_special_mode, is_dense_tensor
from fitkit.config.train_setup import TrainSetup

_NAMESPACES = (torch, nn, functional, torch.linalg, torch.special, torch.fft, math)
_BUILTINS = (
    *(abs, all, any, bool, dict, enumerate, float, int, isinstance, len, list, max, min, range, reversed),
    *(map, next, round, sum, super, tuple, zip),
    *(AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError),
)
# These reach a tensor's values, identity or gradient without passing through an operator.
_ESCAPES = frozenset(
    "tolist numpy data data_ptr storage untyped_storage set_ apply_ map_ map2_ tensor as_tensor asarray "  # noqa: SIM905
    "new new_tensor from_numpy frombuffer from_file tensor_split backward grad grad_fn retain_grad "
    "requires_grad_ register_hook register_post_accumulate_grad_hook share_memory_ cpu cuda".split()
)
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME", "LOAD_BUILD_CLASS")
_HARMLESS_DUNDERS = ("__init__", "__repr__", "__str__", "__getstate__", "__setstate__", "__annotate_func__")
# What nn.Module calls on the way to `forward`, and what torch's layers read from the layers inside them.
_ALWAYS_REACHED = ("forward", *private.CALL_PATH, "weight", "bias")
_TENSOR_METHODS = vars(Tensor)


class Impure(Exception):
    """The code can reach something that is not known to be harmless."""


@dataclass(frozen=True)
class PureCode:
    """What the inspection of a pure module found. It holds for as long as its guards see no change of code."""

    guards: Guards
    layers: list[nn.Module]
    attributes: set[str]  # the names that the user's code loads
    has_user_code: bool  # False for torch's own layers and losses alone

    def has_layer(self, *kinds: type[nn.Module]) -> bool:
        return any(isinstance(layer, kinds) for layer in self.layers)


def inspect_loss(setup: TrainSetup, trained: Collection[Tensor] | None = None) -> PureCode | None:
    """Inspect all that goes into a batch's loss."""
    objective = setup.objective
    if objective.custom_loss:
        return None
    tables = (*map(vars, objective.heads.losses.values()), setup.settings.rules)
    flags = [(vars(head), "has_ignored") for head in objective.heads.by_name.values()]
    return inspect_code(setup.module, tuple(objective.functions.values()), tables, flags, trained)


def inspect_code(
    module: nn.Module,
    losses: tuple[object, ...] = (),
    tables: Iterable[Mapping[str, object]] = (),
    entries: Iterable[tuple[Mapping[str, object], str]] = (),
    trained: Collection[Tensor] | None = None,
) -> PureCode | None:
    """Inspect a module and its loss. `None` means that they may do more than tensor operations.

    Args:
        module: The network.
        losses: The loss functions or modules.
        tables: Further dicts that the computation reads, to be guarded too.
        entries: Likewise, single entries of dicts.
        trained: In training, the parameters whose gradients a replay hands back. No other tensor may need one.
    """
    inspector = _Inspector(module, losses, trained)
    try:
        inspector.run(losses)
    except Impure:
        return None
    for table in (*private.GLOBAL_HOOKS, *tables):
        inspector.guards.watch_items(table)
    for table, name in entries:
        inspector.guards.watch_entry(table, name)
    inspector.guards.remember()
    return PureCode(inspector.guards, inspector.layers, inspector.attributes, inspector.has_user_code)


class _Inspector:
    """Walks all that a forward pass can reach, guards it, and raises `Impure` at the first doubt."""

    def __init__(self, module: nn.Module, losses: tuple[object, ...], trained: Collection[Tensor] | None) -> None:
        self.layers = [layer for each in (module, *losses) if isinstance(each, nn.Module) for layer in each.modules()]
        self.guards = Guards()
        self.attributes: set[str] = set()
        self.has_user_code = False
        self._trained = None if trained is None else set(map(id, trained))
        self._visited: set[object] = set(map(id, self.layers))

    def run(self, losses: tuple[object, ...]) -> None:
        _require(not any(private.GLOBAL_HOOKS) and not has_special_mode())
        for layer in self.layers:
            self._layer(layer)
        self._value(losses)

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._visited
        self._visited.add(key)
        return is_new

    def _layer(self, layer: nn.Module) -> None:
        _require(not any(private.module_hooks(layer)) and not private.is_compiled(layer))
        self.guards.watch_layer(layer)
        kind: type = type(layer)
        if self._is_new(kind):
            self._class(kind)
        for table in private.members(layer)[:2]:
            self._value(tuple(table.values()))
        if isinstance(layer, nn.RNNBase):  # cuDNN keeps buffers and dropout state of its own
            _require(all(parameter.is_cpu for parameter in layer.parameters()))
        # torch's own code uses what a layer was given, such as an activation or a list of sizes.
        for name in _reached_by_torch(kind) & vars(layer).keys():
            value = vars(layer)[name]
            if callable(value) or isinstance(value, Tensor):
                self._value(value)
            elif isinstance(value, list):
                self.guards.watch_items(value)

    def _class(self, layer_class: type) -> None:
        """Whatever stands in for a name that torch's own `forward` uses, in any base class, is the user's code."""
        reached = _reached_by_torch(layer_class)
        for kind in layer_class.__mro__[:-1]:
            members = vars(kind)
            if not _is_torch_class(kind):
                _require(not kind.__module__.startswith("torch."))  # scripted, parametrized, quantized
                methods = (name for name, value in members.items() if callable(value) and name.startswith("__"))
                _require(all(name in _HARMLESS_DUNDERS for name in methods))
            for name in reached & members.keys():
                if not _is_torch_class(kind) or is_patch(members[name]):
                    self._value(members[name])
            if kind is not nn.Module:
                self.guards.watch_items(members, kind)
        for name in reached:
            self._torch_function(name)

    def _torch_function(self, name: str) -> None:
        """Someone may have replaced one of torch's functions, such as `functional.relu`."""
        for members in (vars(torch), vars(functional)):
            if callable(members.get(name)):
                self.guards.watch_entry(members, name)
                if is_patch(members[name]):
                    self._value(members[name])

    def _value(self, value: object) -> None:
        if isinstance(value, Tensor):
            _require(is_dense_tensor(value))
            _require(not value.requires_grad or self._trained is None or id(value) in self._trained)
            self.guards.watch_tensor(value)
            self._own_attributes(value)
        elif type(value) is tuple:
            for item in value:
                self._value(item)
        elif isinstance(value, nn.Module):
            if self._is_new(id(value)):
                # A loss function may call one of torch's own, such as a global `criterion`.
                _require(type(value).__module__ == "torch.nn.modules.loss" and not list(value.children()))
                self._layer(value)
        elif isinstance(value, ModuleType):
            _require(value in _NAMESPACES)
        elif isinstance(value, partial):
            self.guards.watch_items(value.keywords)
            self._value((value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, property | staticmethod):
            self._value(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, FunctionType | BuiltinFunctionType) and _is_operation(value):
            pass
        elif isinstance(value, FunctionType):
            self._function(value)
        else:
            _require(isinstance(value, CONSTANTS) or any(value is known for known in _BUILTINS))

    def _function(self, function: FunctionType) -> None:
        if not self._is_new(function):
            return
        code = function.__code__
        stores, global_names, attributes = _read(code)
        _require(not stores)
        self.has_user_code = True
        self.guards.watch_function(function)
        self._own_attributes(function)
        self.guards.watch_items(keyword_defaults := function.__kwdefaults__ or {})
        self._value((*(function.__defaults__ or ()), *keyword_defaults.values()))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                _require(cell != CellType())
                self._value(cell.cell_contents)
        for name in global_names:
            self.guards.watch_entry(function.__globals__, name)
            self._value(function.__globals__.get(name, getattr(builtins, name, object)))
        for name in attributes - self.attributes:
            self._attribute(name)

    def _own_attributes(self, owner: Tensor | FunctionType) -> None:
        """Attributes can be hung on tensors and functions too."""
        if (attributes := vars(owner)) and self._is_new(id(attributes)):
            self.guards.watch_items(attributes)
            self._value(tuple(attributes.values()))

    def _attribute(self, name: str) -> None:
        """Whose attribute it is cannot be told from the bytecode, so it must be safe on every owner."""
        _require(name not in _ESCAPES)
        self.attributes.add(name)
        self._torch_function(name)
        self.guards.watch_entry(_TENSOR_METHODS, name)
        if is_patch(_TENSOR_METHODS.get(name)):
            self._value(_TENSOR_METHODS[name])
        is_known = name in _operation_names() or name == "forward"
        for layer in self.layers:
            is_known |= any(name in table for table in private.members(layer))
            classes = [vars(kind) for kind in type(layer).__mro__[:-1] if not _is_torch_class(kind)]
            for table in (vars(layer), *classes):
                if name in table:
                    is_known = True
                    self._value(table[name])
        _require(is_known)


def _require(condition: bool) -> None:
    if not condition:
        raise Impure


def _is_torch_class(kind: type) -> bool:
    return kind.__module__.startswith("torch.nn.modules.")


def is_patch(member: object) -> bool:
    """Whether a member of one of torch's classes or modules is a function that torch did not put there."""
    if isinstance(member, FunctionType):
        is_torchs = member.__globals__.get("__name__", "").partition(".")[0] == "torch"
        return not is_torchs or is_patch(getattr(member, "__wrapped__", None))
    return isinstance(member, partial | partialmethod | MethodType)


@lru_cache(maxsize=256)
def _reached_by_torch(layer_class: type) -> frozenset[str]:
    """The names that torch's own code may use when a layer of this class is called."""
    bases = [kind for kind in layer_class.__mro__ if _is_torch_class(kind) and kind is not nn.Module]
    reached, waiting = set(), set(_ALWAYS_REACHED)
    while waiting:
        reached.add(name := waiting.pop())
        for kind in bases:
            member = vars(kind).get(name)
            if isinstance(function := getattr(member, "fget", member), FunctionType):
                waiting |= set(function.__code__.co_names) - reached
    return frozenset(name for name in reached if not name.startswith("__") or name == "__call__")


def _is_operation(function: FunctionType | BuiltinFunctionType) -> bool:
    name = function.__name__
    if function in _BUILTINS:
        return True
    is_torchs = any(vars(namespace).get(name) is function for namespace in _NAMESPACES)
    return is_torchs and not is_patch(function) and name in _operation_names() and name not in _ESCAPES


@cache
def _operation_names() -> frozenset[str]:
    names = {*dir(Tensor), *dir(private.operators), *dir(math)}
    for namespace in (functional, torch.linalg, torch.special, torch.fft):
        names |= {name for name, value in vars(namespace).items() if callable(value)}
    names |= {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    names |= {"nn", "functional", "linalg", "special", "fft", "no_grad", "finfo", "eps", "tiny"}
    names |= {"append", "extend", "insert", "pop", "get", "items", "keys", "children", "parameters"}
    names |= {"flatten_parameters"}
    return frozenset(name for name in names if not name.startswith("_"))


@lru_cache(maxsize=256)
def _read(code: CodeType) -> tuple[bool, frozenset[str], frozenset[str]]:
    """Whether code stores anything outside its own variables, and the globals and attributes it loads."""
    stores, global_names, attributes = False, set(), set()
    for step in dis.get_instructions(code):
        stores |= step.opname in _STORES
        stores |= step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names.add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            attributes.add(step.argval)
    for inner in (_read(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        stores, global_names, attributes = stores or inner[0], global_names | inner[1], attributes | inner[2]
    return stores, frozenset(global_names), frozenset(attributes)
