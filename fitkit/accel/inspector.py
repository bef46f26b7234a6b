"""Walking all that some code can reach, guarding it, and noting each line that is in doubt."""

import builtins
import enum
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fitkit._utils import private
from fitkit.accel import known
from fitkit.accel.bytecode import Use, strings_in, uses_of
from fitkit.accel.guards import CONSTANTS, Guards, attributes_of, is_dense_tensor
from fitkit.accel.known import Trust, is_patch, is_torch_class, reached_by_torch
from fitkit.accel.reasons import Place, Refusal
from fitkit.data.batch import Batch

MOST_FUNCTIONS = 300
MOST_ITEMS = 1000  # in a list, dict or array, since every item is compared whenever the user's code has run
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__", "__setattr__")
_NOT_CALLED = (
    *(*_CONSTRUCTORS, "__repr__", "__getstate__", "__setstate__", "__deepcopy__", "__init_subclass__", "__delattr__"),
    *("__annotate_func__", "__replace__", "__getnewargs__", "__reduce__", "__class_getitem__"),
)
_OF_DATACLASSES = ("__init__", "__setattr__", "__eq__", "__hash__", "__lt__", "__le__", "__gt__", "__ge__")
_MISSING = object()


class Inspector:
    """Python's bytecode does not say whose attribute it loads, so each name must be safe on every known owner.

    An object that is not known to be harmless raises `Refusal`. If particular lines load that object, the refusal
    is kept as a doubt about those lines. Otherwise every call reaches the object, and the refusal propagates.

    Attributes:
        doubts: Why each line must not run in a call that is to be replayed.
        writes: The lines that may change a guarded object, each with the reason to give if one has.
        may_catch: Whether the code has a `try`, and so may go on after an operator has failed.
        trusts: The `Trust` level of everything that the code uses.
        foreign: Tensors that take gradients, but are not among those that are `trained`.
    """

    def __init__(self, trained: Collection[Tensor] | None) -> None:
        self.guards = Guards()
        self.layers: list[nn.Module] = []
        self.functions: list[FunctionType] = []
        self.doubts: dict[Place, str] = {}
        self.writes: dict[Place, str] = {}
        self.may_catch = False
        self.trusts: set[Trust] = set()
        self.foreign: list[Tensor] = []
        self.names: dict[str, list[Place]] = defaultdict(list)
        self._trained = None if trained is None else set(map(id, trained))
        self._verdicts: dict[object, tuple[object, Refusal | None]] = {}
        self._tables: list[tuple[Mapping[str, Any], bool]] = []  # attributes, and whether all of them are guarded
        self._unsafe_names: dict[str, str] = {}
        self._waiting: list[tuple[FunctionType, bool]] = []
        self._strings: set[str] = set()
        self._lookups: list[Place] = []  # where a name may be computed, as for getattr
        self._has_edit = self._has_mutable = False

    def run(self, *roots: object) -> None:
        self._value(roots)
        while self._waiting or self._take_computed_names():
            if self._waiting:
                self._read(*self._waiting.pop())
        self.doubts |= {place: why for name, why in self._unsafe_names.items() for place in self.names[name]}
        for name in known.EDITING_METHODS & self.names.keys() if self._has_mutable else ():
            self.writes |= dict.fromkeys(self.names[name], f"it calls {name} on an object that outlives the call")
        if self.writes or self.may_catch or (self._has_mutable and self._has_edit):
            self.trusts.add(Trust.WATCHED)
        for layer in self.layers if self.functions else ():  # the user's code may ask for a member by name
            self.guards.watch_keys(vars(layer), *private.members(layer))

    def _value(self, value: Any) -> None:
        if type(value) is str:
            self._strings.add(value)
        elif type(value) not in CONSTANTS:
            if id(value) not in self._verdicts:
                self._verdicts[id(value)] = value, None
                try:
                    self._new_value(value)
                except Refusal as refusal:
                    self._verdicts[id(value)] = value, Refusal(refusal.reason, refusal.place)
            if (verdict := self._verdicts[id(value)][1]) is not None:
                raise Refusal(verdict.reason, verdict.place)

    def _new_value(self, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._layer(value)
        elif isinstance(value, Tensor):
            self._tensor(value)
        elif (trust := known.trust_in(value)) is not None:
            self._trust(trust, value)
            if isinstance(value, type) and issubclass(value, nn.Module):
                self._class(value)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType):
            self._value((value.__self__, value.__func__))
        elif isinstance(value, property | staticmethod | classmethod):
            self._value(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, partial):
            self.guards.watch_items(value.keywords)
            self._value((value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, ModuleType) and value in known.NAMESPACES:
            self._table(vars(value))
        elif isinstance(value, type):
            self._constructor(value)
        elif isinstance(value, enum.Enum):
            self._value((type(value), value.value))
        elif type(value) is np.ndarray and value.dtype.kind in "biuf":
            if value.size > MOST_ITEMS:
                raise Refusal(f"it uses a NumPy array of more than {MOST_ITEMS:,} items. Make that array a buffer")
            self.guards.watch_array(value)
            self.trusts.add(Trust.WATCHED)
        elif not isinstance(value, CONSTANTS) and type(value) not in (private.TupleField, MemberDescriptorType):
            self._object(value)

    def _tensor(self, tensor: Tensor) -> None:
        if not is_dense_tensor(tensor):
            raise Refusal("it has a tensor that is lazy, sparse, of a subclass or watched by a hook")
        if not tensor.is_leaf:
            raise Refusal("it keeps a tensor that is part of a graph")
        if tensor.requires_grad and self._trained is not None and id(tensor) not in self._trained:
            self.foreign.append(tensor)
            self.trusts.add(Trust.WATCHED)
        self.guards.watch_tensor(tensor)
        if vars(tensor):
            self._table(vars(tensor))

    def _layer(self, layer: nn.Module) -> None:
        kind: type = type(layer)
        if hooks := [hook for table in private.module_hooks(layer) for hook in table.values()]:
            raise Refusal(f"a {kind.__name__} has a hook", _start_of(hooks[0]))
        if private.is_compiled(layer):
            raise Refusal(f"a {kind.__name__} is compiled")
        if isinstance(layer, nn.RNNBase) and not all(parameter.is_cpu for parameter in layer.parameters()):
            raise Refusal("cuDNN keeps a state of its own for recurrent layers")
        self._class(kind)
        self.layers.append(layer)
        self.guards.watch_layer(layer)
        self._table(vars(layer), is_guarded=True)
        for table in private.members(layer):
            for member in table.values():
                self._value(member)
        # torch's own code uses what a layer was given, such as an activation or a list of sizes.
        for name in reached_by_torch(kind) & vars(layer).keys():
            if callable(value := vars(layer)[name]) or isinstance(value, Tensor):
                self._value(value)
            elif isinstance(value, list):
                self.guards.watch_items(value)

    def _object(self, value: Any) -> None:
        """Inspect a container, or an object such as a config, which holds nothing but its attributes."""
        if type(value) not in known.CONTAINERS:
            self._class(type(value), value)
            self._table(attributes_of(value))
            self.guards.watch_type(value)
            self.guards.watch_if_record(value)
        if isinstance(value, known.CONTAINERS):
            if len(value) > MOST_ITEMS:
                raise Refusal(f"it uses a {type(value).__name__} of more than {MOST_ITEMS:,} items")
            if not isinstance(value, tuple | frozenset):
                self.guards.watch_container(value)
                self._has_mutable = True
            if isinstance(value, defaultdict):
                self._has_edit = True
                self._value(value.default_factory)
            for item in (*value, *dict.values(value)) if isinstance(value, dict) else value:
                self._value(item)

    def _class(self, of: type, instance: object = None) -> None:
        """Inspect a class's attributes, and the methods that Python or torch's own `forward` calls implicitly."""
        reached = reached_by_torch(of) if nn.Module in of.__mro__ else frozenset()
        for kind in of.__mro__:
            if kind.__module__ == "fitkit.model" and instance is not None:
                self._model(kind, instance)
            elif not (kind in known.PLAIN_BASES or is_torch_class(kind)) and known.is_opaque(kind):
                if nn.Module in of.__mro__:
                    raise Refusal(f"the code of {of.__name__} belongs to a library, and is not inspected")
                raise Refusal(f"it uses {_described(of if instance is None else instance)}")
        if self._verdicts.get(("class", of)):
            return
        for kind in (
            kind for kind in of.__mro__ if kind not in known.PLAIN_BASES and kind.__module__ != "fitkit.model"
        ):
            members = vars(kind)
            for name in reached & members.keys():
                if not is_torch_class(kind) or is_patch(members[name]):
                    self._value(members[name])
            if kind is not nn.Module:
                self.guards.watch_items(members, kind)
            if not is_torch_class(kind):
                self._users_class(kind)
        for name in reached:
            self._torch_function(name)
        self._verdicts["class", of] = of, None

    def _users_class(self, kind: type) -> None:
        self._table(vars(kind), is_guarded=True)
        for name, member in vars(kind).items():
            if name.startswith("__") and callable(member) and name not in _NOT_CALLED and not _is_generated(kind, name):
                self._value(member)
                if name in ("__getattr__", "__getattribute__") and isinstance(member, FunctionType):
                    self._lookups.append(Place(member.__code__, 0))

    def _model(self, base: type, model: object) -> None:
        """Allow `model.epoch`, which changes without a signal. Doubt the model's methods, which reach the whole fit."""
        self.guards.watch_closely(vars(model), "epoch")
        for name in vars(base).keys() - {"compute_loss"} | {"history", "stop_training"}:
            if not name.startswith("__"):
                self._unsafe_names[name] = f"it uses the model's {name}"

    def _constructor(self, kind: type) -> None:
        if issubclass(kind, enum.Enum):
            self._value(tuple(member.value for member in kind))
            self._table({name: each for name, each in vars(kind).items() if type(each) in (FunctionType, property)})
        elif issubclass(kind, torch.autograd.Function):
            self._autograd_function(kind)
        elif kind is not Batch:
            self._class(kind)
            for base in (base for base in kind.__mro__ if base not in known.PLAIN_BASES and not is_torch_class(base)):
                for name in vars(base).keys() & _CONSTRUCTORS:
                    if not _is_generated(base, name):
                        self._method(vars(base)[name], has_fresh_self=name != "__setattr__")
            for each in fields(kind) if is_dataclass(kind) else ():
                self._value(each.default_factory if callable(each.default_factory) else None)

    def _autograd_function(self, kind: type) -> None:
        self.trusts.add(Trust.WATCHED)
        for base in kind.__mro__[: kind.__mro__.index(torch.autograd.Function)]:
            self.guards.watch_items(vars(base), base)
            self._table(vars(base), is_guarded=True)
            for name in vars(base).keys() & {"forward", "setup_context", "backward", "vjp"}:
                self._method(vars(base)[name], has_fresh_self=True)
                # On a GPU, autograd calls it from a thread where no line can be watched.
                if name != "forward" and torch.cuda.is_initialized():
                    raise Refusal(f"it uses the autograd function {kind.__name__}", _start_of(kind))

    def _method(self, member: Any, has_fresh_self: bool) -> None:
        function = getattr(member, "__func__", member)
        if not isinstance(function, FunctionType) or known.is_opaque(function):
            self._value(function)
        else:
            self._waiting.append((function, has_fresh_self))

    def _function(self, function: FunctionType) -> None:
        if private.is_grad_mode_wrapper(function):  # such as @torch.no_grad()
            self._value(function.__wrapped__)  # type: ignore[attr-defined]
        elif not known.is_opaque(function):
            self._waiting.append((function, False))
        elif function.__globals__["__name__"] != "collections":  # a namedtuple's `_replace`
            raise Refusal(f"it uses {_described(function)}")

    def _read(self, function: FunctionType, has_fresh_self: bool) -> None:
        code = function.__code__
        self.functions.append(function)
        if len(self.functions) > MOST_FUNCTIONS:
            raise Refusal(f"it can reach more than {MOST_FUNCTIONS} functions")
        self.guards.watch_function(function)
        self.guards.watch_items(keyword_defaults := function.__kwdefaults__ or {})
        self._strings.update(strings_in(code))
        if vars(function):
            self._table(vars(function))
        with self._doubting(Place(code, 0)):
            self._value((*(function.__defaults__ or ()), *keyword_defaults.values()))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for use in uses_of(code):
            with self._doubting(use.place):
                if use.kind == "global":
                    self.guards.watch_entry(function.__globals__, use.name)
                    self._named(function.__globals__.get(use.name, getattr(builtins, use.name, _MISSING)), use)
                elif use.kind == "cell" and use.name != "__class__":
                    self._named(_MISSING if cells[use.name] == CellType() else cells[use.name].cell_contents, use)
                elif use.kind == "attribute":
                    self._attribute(use.name, use.place)
                elif use.kind == "store" or (use.kind == "store on argument" and hasattr(Tensor, use.name)):
                    if not (has_fresh_self and use.kind != "store"):
                        raise Refusal(f"it sets {use.name}")
                elif use.kind == "store on argument" and not has_fresh_self:
                    self._attribute(use.name, use.place)  # its guard shows whether the store has changed anything
                    self.writes[use.place] = f"it sets {use.name}"
                elif use.kind == "other":
                    raise Refusal(f"it {use.name}")
                self.may_catch |= use.kind == "catch"
                self._has_edit |= use.kind == "edit"

    def _named(self, value: Any, use: Use) -> None:
        """Inspect a global or a closure variable. If it is a Python module, inspect only the member that is named."""
        path = list(use.path)
        while path and isinstance(value, ModuleType):
            self.guards.watch_entry(vars(value), path[0])
            value = vars(value).get(path.pop(0), _MISSING)
        if value is _MISSING:
            raise Refusal(f"it uses {'.'.join([use.name, *use.path])}")
        if (value is getattr or value is hasattr) and not path:
            self._lookups.append(use.place)
        for name in path:
            self._attribute(name, use.place)
        self._value(value)

    def _attribute(self, name: str, place: Place) -> None:
        is_new = not self.names[name]
        self.names[name].append(place)
        if is_new:
            with self._doubting(name):
                self._trust(known.trust_in_name(name), f".{name}")
                self._torch_function(name, vars(Tensor))
            for table, is_guarded in list(self._tables):
                self._entry(table, name, is_guarded)

    def _table(self, table: Mapping[str, Any], is_guarded: bool = False) -> None:
        self._tables.append((table, is_guarded))
        for name in list(self.names):
            self._entry(table, name, is_guarded)

    def _entry(self, table: Mapping[str, Any], name: str, is_guarded: bool) -> None:
        if not is_guarded:
            self.guards.watch_entry(table, name)
        if name in table and name != "__init__":
            with self._doubting(name):
                self._value(table[name])

    def _take_computed_names(self) -> bool:
        """Inspect every name that `getattr` might get: any known string, or any attribute of the user's objects."""
        if not self._lookups:
            return False
        names = set(filter(str.isidentifier, self._strings))
        for table, is_guarded in self._tables:
            if "__spec__" not in table:  # not a Python module
                names.update(name for name in table if not name.startswith("_"))
                if not is_guarded:
                    self.guards.watch_items(table)
        new = [(name, place) for name in sorted(names) for place in self._lookups if place not in self.names[name]]
        for name, place in new:
            self._attribute(name, place)
        self._has_edit = True
        return bool(new)

    def _torch_function(self, name: str, *tables: Mapping[str, Any]) -> None:
        """Guard one of torch's functions, such as `functional.relu`, and inspect it if it has been monkey-patched."""
        for members in tables or (vars(torch), vars(functional)):
            if tables or callable(members.get(name)):
                self.guards.watch_entry(members, name)
                if is_patch(members.get(name)):
                    self._value(members[name])

    def _trust(self, trust: Trust, value: object) -> None:
        if trust is Trust.NONE:
            raise Refusal(f"it uses {_described(value)}")
        self.trusts.add(trust)

    @contextmanager
    def _doubting(self, where: Place | str) -> Iterator[None]:
        """Blame a refusal on one line, or on all that load an attribute."""
        try:
            yield
        except Refusal as refusal:
            if isinstance(where, str):
                self._unsafe_names.setdefault(where, refusal.reason)
            else:
                self.doubts.setdefault(where, refusal.reason)


def _is_generated(kind: type, name: str) -> bool:
    """Whether `dataclass` or `namedtuple` wrote this method, which then only moves or compares the fields."""
    if hasattr(kind, "_fields"):
        return name == "__new__" and "_fields" in vars(kind)
    file = getattr(getattr(vars(kind)[name], "__code__", None), "co_filename", "")
    return is_dataclass(kind) and file == "<string>" and name in _OF_DATACLASSES


def _start_of(value: Any) -> Place | None:
    function = getattr(value, "forward", value)
    return Place(function.__code__, 0) if hasattr(function, "__code__") else None


def _described(value: Any) -> str:
    if isinstance(value, str):
        return value
    kind = type(value)
    if not hasattr(value, "__name__"):
        return f"an object of the class {kind.__module__}.{kind.__name__}"
    return str(getattr(value, "__qualname__", value.__name__)) + ", which has a cache" * hasattr(value, "cache_info")
