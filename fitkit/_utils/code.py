"""A function as a short text that changes with what it computes, but not with its comments or its file."""

import dis
import inspect
import sys
import sysconfig
import zlib
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"  # each version has its own bytecode
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = (bool, int, float, str, np.number)
_MOST_DEPTH = 4
_READING_MEMBERS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")


def describe_code(function: object, *, with_values: bool = True) -> str:
    """Its name, a checksum of its code and of the user's functions that it calls, and the numbers that it reads."""
    parts: list[object] = []
    values: dict[str, object] = {}
    _visit(function, parts, values, _MOST_DEPTH)
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    shown = f" with {', '.join(f'{key}={value}' for key, value in sorted(values.items()))}" if values else ""
    return f"{name} [code {zlib.crc32(repr(parts).encode()):08x}]{shown * with_values}"


def plain_options(options: Mapping[str, object]) -> dict[str, object]:
    """The public attributes that are numbers or words, tuples of them, or a few numbers in a tensor."""
    found: dict[str, object] = {}
    for name, value in options.items():
        if name.startswith("_") or name == "training":
            continue
        if isinstance(value, _PLAIN) or (type(value) is tuple and all(isinstance(each, _PLAIN) for each in value)):
            found[name] = value.item() if isinstance(value, np.number) else value
        elif type(value) is Tensor and value.numel() <= 100 and not value.requires_grad:
            found[name] = value.tolist()
    return found


def is_users(function: object) -> bool:
    return isinstance(function, FunctionType) and not function.__code__.co_filename.startswith(_LIBRARIES)


def _visit(value: Any, parts: list[object], values: dict[str, object], depth: int) -> None:
    if not depth:
        return
    if isinstance(value, partial):
        values |= _numbers({**{f"argument {n}": each for n, each in enumerate(value.args, 1)}, **value.keywords})
        _visit(value.func, parts, values, depth)
    elif isinstance(value, MethodType):
        _visit(value.__func__, parts, values, depth)
    elif isinstance(value, FunctionType):
        _visit_function(value, parts, values, depth)
    elif callable(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
        parts.append(type(value).__name__)
        buffers = dict(value.named_buffers()) if isinstance(value, nn.modules.loss.CrossEntropyLoss) else {}
        values |= _numbers(vars(value) | buffers)
        _visit(type(value).forward if isinstance(value, nn.Module) else type(value).__call__, parts, values, depth)
    else:
        parts.append(getattr(value, "__name__", None))


def _visit_function(function: FunctionType, parts: list[object], values: dict[str, object], depth: int) -> None:
    if not is_users(function):
        parts.append(function.__name__)  # a library's code changes with its version
        return
    code = function.__code__
    steps, names = _read(code)
    parts.append(steps)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    reached = {name: cell.cell_contents for name, cell in cells if name in names and "empty" not in repr(cell)[:40]}
    reached |= {
        name: function.__globals__[name] for name in sorted(names - reached.keys()) if name in function.__globals__
    }
    reached |= dict(
        zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    )
    reached |= function.__kwdefaults__ or {}
    values |= _numbers(reached | dict(_entries(reached, members_read(code))))
    for inner in reached.values():
        is_loss = isinstance(inner, nn.Module) and type(inner).__name__.endswith("Loss")
        if inner is not function and (isinstance(inner, FunctionType | partial) or is_loss):
            _visit(inner, parts, values, depth - 1)


def _entries(owners: Mapping[str, object], members: frozenset[str], depth: int = 2) -> Iterator[tuple[str, object]]:
    """What the code may read from a config: a dict, or an object that is neither a library's nor trains."""
    for name, owner in owners.items() if depth else ():
        is_config = not (callable(owner) or isinstance(owner, ModuleType | Tensor) or _is_ours(type(owner)))
        table = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {}) if is_config else {}
        found = {f"{name}.{key}": table[key] for key in sorted(members) if key in table}
        yield from found.items()
        yield from _entries(found, members, depth - 1)


def _is_ours(kind: type) -> bool:
    return any(base.__module__.startswith("fitkit.") for base in kind.__mro__)


@lru_cache(maxsize=256)
def members_read(code: CodeType) -> frozenset[str]:
    """The attributes and keys that some code names, less the attributes that it assigns."""
    steps = list(dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname in _READING_MEMBERS and isinstance(step.argval, str)}
    names = names.union(*(members_read(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
    return frozenset(names - {step.argval for step in steps if step.opname == "STORE_ATTR"})


def options_read(layer: nn.Module) -> dict[str, object]:
    """The numbers and functions among a layer's attributes that its `forward` names."""
    read = {name: value for name, value in vars(layer).items() if name in members_read(type(layer).forward.__code__)}
    functions = {name: value.__name__ for name, value in read.items() if inspect.isroutine(value)}
    return _numbers(read | dict(_entries(read, members_read(type(layer).forward.__code__)))) | functions


def _numbers(options: Mapping[str, object]) -> dict[str, object]:
    """The plain options without strings, which are more often a path or a device than a part of the formula."""
    return {
        name: value
        for name, value in plain_options(options).items()
        if not isinstance(value, str) or name == "reduction"
    }


@lru_cache(maxsize=256)
def _read(code: CodeType) -> tuple[list[object], frozenset[str]]:
    """The instructions, and the outer names that they read and never assign. An assigned name is mutable state."""
    steps: list[object] = []
    loaded, stored = set[str](), set[str]()
    order = {name: place for place, name in enumerate(code.co_varnames[: code.co_argcount])}
    for step in dis.get_instructions(code):
        value = step.argval
        if isinstance(value, CodeType):
            value, inner = _read(value)
            loaded |= inner
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            loaded.add(value)
        elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            stored.add(value)
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        if step.opcode in dis.hasjrel or step.opname in ("MAKE_CELL", "LOAD_CLOSURE"):
            value = None
        elif "FAST" in step.opname or "DEREF" in step.opname:  # a variable counts by its first use, not by its name
            names = value if isinstance(value, tuple) else (value,)
            value = [
                None if name in code.co_cellvars and "FAST" in step.opname else order.setdefault(name, len(order))
                for name in names
            ]
        if step.opname not in ("NOP", "EXTENDED_ARG"):
            steps.append((step.opname, value))
    return steps, frozenset(loaded - stored)
