"""Deciding whether a forward pass is nothing but tensor operations, and noticing when that may have changed.

A recording repeats the operators of one call, and none of its Python. That is right only if the Python
can reach nothing but tensors, layers, constants and torch's functions, and stores nothing. This is read
from the bytecode, and whatever is not recognised counts as impure.
"""

import builtins
import dis
import math
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache, partial
from itertools import chain
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fitkit._utils import private

_CONSTANTS = (bool, int, float, complex, str, type(None), slice, range, torch.dtype, torch.device, torch.Size)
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


class Impure(Exception):
    pass


class Guards:
    """The verdict on a module and a loss function, valid for as long as `is_current`."""

    def __init__(self, module: nn.Module, function: Any, also_watched: Iterable[dict[str, Any]]) -> None:
        self.layers = [*module.modules(), *(function.modules() if isinstance(function, nn.Module) else ())]
        self.tensors: list[Tensor] = []
        self._tables = [*private.GLOBAL_HOOKS, *also_watched]
        self._entries: list[tuple[Mapping[str, Any], str]] = []
        self._cells: list[CellType] = []
        self._visited: set[Any] = set()
        try:
            for layer in self.layers:
                self._layer(layer)
            self._require(not any(private.GLOBAL_HOOKS))
            self._attribute("forward")
            self._value(function)
            self.is_pure = True
        except Impure:
            self.is_pure = False
        self._held = self._watched()  # held, so that no other object can take one of their ids
        self._fingerprint = self._take_fingerprint()

    def is_current(self) -> bool:
        return self._take_fingerprint() == self._fingerprint

    def mentions(self, name: str) -> bool:
        """Whether the user's code loads an attribute of this name."""
        return name in self._visited

    def _watched(self) -> list[Any]:
        values = list(chain.from_iterable([table.values() for table in self._tables if table]))
        values += [table.get(name) for table, name in self._entries]
        return values + [cell.cell_contents for cell in self._cells]

    def _take_fingerprint(self) -> tuple[list[int], list[Any]]:
        tensors = [(t.data_ptr(), t.requires_grad, private.has_tensor_hooks(t)) for t in self.tensors]
        return list(map(id, self._watched())), tensors

    def _require(self, condition: bool) -> None:
        if not condition:
            raise Impure

    def _layer(self, layer: nn.Module) -> None:
        self._visited.add(id(layer))
        self._tables += [vars(layer), *private.members(layer), *private.module_hooks(layer)]
        self._require(not any(private.module_hooks(layer)) and not private.is_compiled(layer))
        for kind in type(layer).__mro__:
            if not _is_torchs(kind):
                methods = (name for name, value in vars(kind).items() if isinstance(value, FunctionType))
                self._require(all(not name.startswith("__") or name in _HARMLESS_DUNDERS for name in methods))
                self._require(not kind.__module__.startswith("torch."))  # scripted, parametrized, quantized
        for table in private.members(layer)[:2]:
            for tensor in table.values():
                self._value(tensor)
        if isinstance(layer, nn.RNNBase):  # cuDNN keeps buffers and dropout state of its own
            self._require(all(parameter.is_cpu for parameter in layer.parameters()))
        for name, value in vars(layer).items():
            # torch's own layers call what they were given, such as an activation.
            if callable(value) and (_is_torchs(type(layer)) or hasattr(type(layer), name)):
                self._value(value)
        if not _is_torchs(type(layer)):
            inherited = (kind for kind in type(layer).__mro__ if _is_torchs(kind) and kind is not nn.Module)
            for name in {name for kind in inherited for name in vars(kind) if name not in vars(nn.Module)}:
                if isinstance(vars(type(layer)).get(name), FunctionType):
                    self._attribute(name)  # an overridden helper of the inherited forward

    def _value(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._require(type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided)
            self.tensors.append(value)
            self._require(not private.has_tensor_hooks(value))
            self._require(isinstance(value, nn.Parameter) or not value.requires_grad)
        elif type(value) is tuple:
            for item in value:
                self._value(item)
        elif isinstance(value, nn.Module):
            if id(value) not in self._visited and not any(value is layer for layer in self.layers):
                # A loss function may call one of torch's own, such as a global `criterion`.
                self._require(type(value).__module__ == "torch.nn.modules.loss")
                self._layer(value)
        elif isinstance(value, ModuleType):
            self._require(value in _NAMESPACES)
        elif isinstance(value, partial):
            self._value((value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, property | staticmethod):
            self._value(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, FunctionType | BuiltinFunctionType) and _is_operation(value):
            pass
        elif isinstance(value, FunctionType):
            self._function(value)
        else:
            self._require(isinstance(value, (*_CONSTANTS, np.number)) or any(value is known for known in _BUILTINS))

    def _function(self, function: FunctionType) -> None:
        if function in self._visited:
            return
        self._visited.add(function)
        code = function.__code__
        stores, global_names, attributes = _read(code)
        self._require(not stores)
        self._value((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._require(cell != CellType())
                self._cells.append(cell)
                self._value(cell.cell_contents)
        for name in global_names:
            self._entries.append((function.__globals__, name))
            self._value(function.__globals__.get(name, getattr(builtins, name, object)))
        for name in attributes:
            self._attribute(name)

    def _attribute(self, name: str) -> None:
        """Whose attribute it is cannot be told from the bytecode, so it must be safe on every owner."""
        if name in self._visited:
            return
        self._visited.add(name)
        self._require(name not in _ESCAPES)
        is_known = name in _operation_names() or name == "forward"
        for layer in self.layers:
            is_known |= any(name in table for table in private.members(layer))
            classes = [vars(kind) for kind in type(layer).__mro__ if not _is_torchs(kind)]
            for table in (vars(layer), *classes):
                if name in table:
                    is_known = True
                    self._entries.append((table, name))
                    self._value(table[name])
        if name == "forward":  # someone may have replaced one of torch's own
            for method in {type(layer).forward for layer in self.layers}:
                self._value(None if _is_torchs(method) and not hasattr(method, "__wrapped__") else method)
        self._require(is_known)


def _is_torchs(definition: Any) -> bool:
    return definition is object or str(getattr(definition, "__module__", "")).startswith("torch.nn.modules.")


def _is_operation(function: Any) -> bool:
    name = function.__name__
    if function in _BUILTINS:
        return True
    is_torchs = any(vars(namespace).get(name) is function for namespace in _NAMESPACES)
    return is_torchs and name in _operation_names() and name not in _ESCAPES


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
