"""Noticing that something has changed which a pure forward pass can read."""

import operator
from argparse import Namespace
from collections import ChainMap, OrderedDict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum, auto
from itertools import chain
from types import CellType, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fitkit._utils import private

CONSTANTS: tuple[type, ...]
CONSTANTS = (bool, int, float, complex, str, type(None), slice, range, torch.dtype, torch.device, torch.Size, np.number)
CONSTANTS += (bytes, type(...), np.bool_, np.dtype, torch.memory_format, torch.layout, torch.finfo)


class Change(Enum):
    """What `Guards.check` found."""

    NOTHING = auto()
    DATA = auto()  # other numbers or tensors: the code is still pure, but its recordings are stale
    CODE = auto()  # anything else: the code must be inspected again


class Guards:
    """The objects that some code can reach, as they were when it was inspected.

    Attributes:
        close: The entries that are checked on every step, such as `model.epoch`, with their remembered values.
    """

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._collections: dict[int, Collection[object]] = {}
        self._entries: dict[tuple[int, str], tuple[Mapping[str, object], str]] = {}
        self._cells: list[CellType] = []
        self._functions: list[FunctionType] = []
        self._empty: list[Collection[object]] = []
        self._typed: list[object] = []
        self._containers: list[Collection[object]] = []
        self._arrays: list[np.ndarray[Any, Any]] = []
        self.close: list[tuple[Mapping[str, object], str, object]] = []
        self._objects: list[object] = []
        self._flags: list[object] = []
        self._aliases: list[Tensor] = []

    def watch_items(self, items: Mapping[str, object] | list[object], owner: object = None) -> None:
        """Watch all that a dict or list holds. `owner` identifies one that is made anew on each access."""
        if items:
            self._collections[id(owner or items)] = items.values() if isinstance(items, Mapping) else items
        else:
            self._empty.append(items)  # most are empty, and need only be checked for staying so

    def watch_entry(self, table: Mapping[str, object], name: str) -> None:
        self._entries[id(table), name] = table, name

    def watch_closely(self, table: Mapping[str, object], name: str) -> None:
        """Check an entry on every step, since fitkit itself changes it. This applies only if the code reads it."""
        self.close.append((table, name, None))

    def watch_container(self, container: Collection[object]) -> None:
        """Watch the length and the items of the user's own list, set or dict, and a dict's keys."""
        self._containers.append(container)
        if isinstance(container, dict):
            self._collections[id(container)] = dict.values(container)

    def watch_keys(self, *tables: Mapping[str, object]) -> None:
        self._collections |= {-id(table): table.keys() for table in tables if table}

    def watch_if_record(self, value: object, depth: int = 4) -> None:
        """Watch all fields of a dataclass or namespace, since `==`, `in` and `repr` read them without naming them."""
        if (
            depth
            and not isinstance(value, type)
            and (is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace))
        ):
            self._watch_all(attributes_of(value), depth)

    def _watch_all(self, items: Any, depth: int) -> None:
        if isinstance(items, Mapping):
            self.watch_items(items)
        self._containers.append(items)
        for item in items.values() if isinstance(items, Mapping) else items:
            if type(item) in (list, tuple, dict, set) and depth > 1:
                self._watch_all(item, depth - 1)
            self.watch_if_record(item, depth - 1)

    def watch_array(self, array: np.ndarray[Any, Any]) -> None:
        self._arrays.append(array)

    def watch_type(self, value: object) -> None:
        self._typed.append(value)

    def watch_function(self, function: FunctionType) -> None:
        self._functions.append(function)
        self._cells += function.__closure__ or ()

    def watch_layer(self, layer: nn.Module) -> None:
        self.watch_type(layer)
        self.watch_items(vars(layer))
        for table in (*private.members(layer), *private.module_hooks(layer)):
            self.watch_items(table)

    def watch_tensor(self, tensor: Tensor) -> None:
        self.tensors[id(tensor)] = tensor

    def remember(self) -> None:
        """Take the present state as the one to compare with."""
        self._objects, self._flags = self._present_objects(), self._present_flags()
        self._aliases = [tensor.detach() for tensor in self.tensors.values()]
        self.close = [(table, key, table[key]) for table, key, _ in self.close if (id(table), key) in self._entries]

    def has_drifted(self) -> bool:
        """Whether an entry that is watched closely has changed. This is quick enough for every step."""
        return bool(self.close) and any(table[name] is not value for table, name, value in self.close)

    def check(self) -> Change:
        """Compare with the remembered state. After a change of data, the new state is the remembered one."""
        objects = self._present_objects()
        if any(self._empty) or len(objects) != len(self._objects) or self._present_flags() != self._flags:
            return Change.CODE
        # Assigning to `.data` leaves the same object, with other memory.
        are_in_place = all(map(Tensor.is_set_to, self.tensors.values(), self._aliases))
        if are_in_place and all(map(operator.is_, objects, self._objects)):
            return Change.NOTHING
        changes = [(old, new) for old, new in zip(self._objects, objects, strict=True) if not _is_same(old, new)]
        if not all(map(_is_data, chain.from_iterable(changes))):
            return Change.CODE
        for gone in {id(old) for old, _ in changes} - set(map(id, objects)):
            self.tensors.pop(gone, None)
        self.tensors |= {id(new): new for _, new in changes if isinstance(new, Tensor)}
        self.remember()
        return Change.NOTHING if are_in_place and not changes else Change.DATA

    def outline(self) -> Hashable:
        """A key that is equal for two sets of guards whose code does the same work, each on its own `tensors`."""
        places: dict[int, int] = {}

        def token(value: Any) -> Any:
            if isinstance(value, Tensor):
                return places.setdefault(id(value), len(places)), value.shape, value.stride(), value.dtype
            if isinstance(value, nn.Module) or type(value) in (dict, OrderedDict, list, set):
                is_whole = id(value) not in places and not isinstance(value, nn.Module)  # a layer's parts are watched
                place = places.setdefault(id(value), len(places))
                return (
                    place,
                    type(value),
                    is_whole and token(tuple(value.items() if isinstance(value, dict) else value)),
                )
            if type(value) is tuple:
                return tuple(map(token, value))
            if type(value) is FunctionType and value in self._functions:
                return value.__code__
            return (type(value), value) if type(value) in CONSTANTS and type(value) is not slice else id(value)

        return tuple(map(token, [*self._objects, *self.tensors.values()])), repr(self._flags)

    def _present_objects(self) -> list[object]:
        objects: list[object] = [*map(type, self._typed)]
        for items in chain(self._collections.values(), self._containers):
            objects += items
        objects += [table.get(name) for table, name in self._entries.values()]
        for function in self._functions:
            objects += function.__code__, function.__defaults__
        if self._cells:
            objects += [cell.cell_contents for cell in self._cells if cell != _EMPTY_CELL]
        return objects

    def _present_flags(self) -> list[object]:
        tensors = self.tensors.values()
        flags: list[object] = [*map(_FLAGS, tensors), private.have_hooks(tensors)]
        if self._containers or self._arrays:
            flags += [*map(len, self._containers), *((array.shape, array.tobytes()) for array in self._arrays)]
        return [*flags, private.is_caching_parametrizations(), torch.get_default_dtype(), has_special_mode()]


_EMPTY_CELL = CellType()
_FLAGS = operator.attrgetter("requires_grad", "device")


class _Slots(Mapping[str, Any]):
    """A live view of the attributes of an object that has `__slots__`."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        members = (vars(kind).items() for kind in type(owner).__mro__ if "__slots__" in vars(kind))
        self._slots = {name: each for name, each in chain(*members) if type(each) is MemberDescriptorType}

    def __getitem__(self, name: str) -> Any:
        try:
            return self._slots[name].__get__(self._owner)
        except AttributeError:
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._slots if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def attributes_of(value: object) -> Mapping[str, Any]:
    slots, own = _Slots(value), getattr(value, "__dict__", None)
    return slots if own is None else ChainMap(slots, own) if slots._slots else own  # type: ignore[arg-type]


def has_special_mode() -> bool:
    """Whether one of torch's global modes is on, whose work a replay would skip or freeze."""
    is_autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    return is_autocast or torch.is_anomaly_enabled() or torch.is_inference_mode_enabled()


def is_dense_tensor(value: object) -> bool:
    """Whether a value is an ordinary tensor, on which no hook of the user's runs."""
    if type(value) not in (Tensor, nn.Parameter) or not isinstance(value, Tensor):
        return False
    return value.layout == torch.strided and not value.is_nested and not private.has_tensor_hooks(value)


def _is_data(value: object) -> bool:
    if isinstance(value, Tensor):
        return is_dense_tensor(value) and not value.requires_grad and not vars(value)
    return (type(value) in CONSTANTS and type(value) is not str) or isinstance(
        value, np.number
    )  # getattr may use a str


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)
