"""Which functions, classes and attribute names of Python and its libraries a pure forward pass may use."""

import abc
import argparse
import builtins
import collections
import contextlib
import enum
import functools
import itertools
import math
import operator
import sys
import typing
from functools import cache, lru_cache, partial, partialmethod
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fitkit._utils import private


class Trust(enum.Enum):
    """How far something that code uses is known to be harmless."""

    FULL = enum.auto()
    READS_VALUES = enum.auto()  # harmless, unless it is handed a tensor, whose values it would read unseen
    WATCHED = enum.auto()  # replayable, but real calls must be checked for side effects, and are not rewritten
    NONE = enum.auto()


NAMESPACES = (torch, nn, functional, torch.linalg, torch.special, torch.fft, math)
CONTAINERS = (tuple, frozenset, list, set, dict, collections.OrderedDict, collections.defaultdict)
# An instance of a class that has no other bases than these and the user's own holds nothing but its attributes.
PLAIN_BASES = frozenset([*CONTAINERS, *argparse.Namespace.__mro__, SimpleNamespace, abc.ABC, typing.Generic])
EDITING_METHODS = frozenset(
    "append extend insert pop remove clear reverse sort update setdefault popitem add discard move_to_end "  # noqa: SIM905
    "difference_update intersection_update symmetric_difference_update fill put resize partition".split()
)
# These reach a tensor's values, identity or gradient without passing through an operator.
_ESCAPES = (
    "tolist numpy data_ptr const_data_ptr storage untyped_storage set_ apply_ map_ map2_ frombuffer from_file "
    "tensor_split backward grad grad_fn retain_grad register_hook register_post_accumulate_grad_hook share_memory_"
)
_READING = "tensor as_tensor asarray from_numpy new new_tensor one_hot"
_WATCHED = "data requires_grad_ cpu cuda train eval apply"
_OF_MODULES = (
    "forward training parameters named_parameters buffers named_buffers children named_children modules "
    "named_modules get_submodule get_parameter get_buffer __init__ __call__ __getattr__ __getitem__ __name__ __class__"
)
_BY_NAME = {
    name: trust
    for names, trust in [
        (_ESCAPES, Trust.NONE),
        (_READING, Trust.READS_VALUES),
        (_WATCHED, Trust.WATCHED),
        (_OF_MODULES, Trust.FULL),
    ]
    for name in names.split()
}
_STATELESS_LAYERS = ("activation", "loss", "pooling", "dropout", "flatten", "padding", "upsampling", "distance")
_TORCH_LAYERS = ("torch.nn.modules.", "torch.nn.utils.parametriz", "einops.layers.")
# These libraries are not inspected. They are too large, and their models log or keep state in every call.
_OPAQUE = frozenset(["torch", "numpy", "fitkit", "transformers", "peft", "torch_geometric", "torchmetrics", "pandas"])


def trust_in_name(name: str) -> Trust:
    """The trust in an attribute name. The bytecode does not show the owner, so it may be a tensor or any layer."""
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name.startswith("__") or (hasattr(Tensor, name) and name.startswith("_")):
        return Trust.NONE
    return Trust.NONE if callable(vars(nn.Module).get(name)) and not hasattr(Tensor, name) else Trust.FULL


def trust_in(value: object) -> Trust | None:
    """The trust in a library's function or class, or `None` if it is not listed here."""
    if (entry := _listed().get(id(value))) is not None:
        return entry[1]
    if isinstance(value, np.ufunc) or (isinstance(value, type) and issubclass(value, np.number)):
        return Trust.READS_VALUES
    if isinstance(value, type) and issubclass(value, BaseException) and value.__module__ == "builtins":
        return Trust.FULL
    module = _module_of(value) if isinstance(value, type | FunctionType) else ""
    if isinstance(value, type) and issubclass(value, nn.Module) and is_torch_class(value):
        return Trust.FULL if module.rpartition(".")[2] in _STATELESS_LAYERS else Trust.WATCHED
    if module.startswith(("torch.distributions.", "einops.")):
        return Trust.FULL
    return Trust.WATCHED if module == "torch.nn.init" else None


def is_opaque(value: type | FunctionType) -> bool:
    """Whether it belongs to a library whose code is not inspected."""
    package = _module_of(value).partition(".")[0]
    is_python = isinstance(value, FunctionType) or "__module__" in vars(value)
    return package in _OPAQUE or not is_python or (package in sys.stdlib_module_names and _is_installed(package))


def is_torch_class(kind: type) -> bool:
    return kind.__module__.startswith(_TORCH_LAYERS)


def is_patch(member: object) -> bool:
    """Whether a member of one of torch's classes or modules is a function that torch did not put there."""
    if isinstance(member, FunctionType):
        is_torchs = _module_of(member).partition(".")[0] in ("torch", "einops")
        return not is_torchs or is_patch(getattr(member, "__wrapped__", None))
    return isinstance(member, partial | partialmethod | MethodType)


@lru_cache(maxsize=256)
def reached_by_torch(layer_class: type) -> frozenset[str]:
    """The names that torch's own code may use when a layer of this class is called."""
    bases = [kind for kind in layer_class.__mro__ if is_torch_class(kind) and kind is not nn.Module]
    # What nn.Module calls on the way to `forward`, and what torch's layers read from the layers inside them.
    reached, waiting = set(), {"forward", *private.CALL_PATH, "weight", "bias"}
    while waiting:
        reached.add(name := waiting.pop())
        for kind in bases:
            member = vars(kind).get(name)
            if isinstance(function := getattr(member, "fget", member), FunctionType):
                waiting |= set(function.__code__.co_names) - reached
    return frozenset(name for name in reached if not name.startswith("__") or name == "__call__")


def _module_of(value: type | FunctionType) -> str:
    return str(value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__)


def _is_installed(package: str) -> bool:
    """A script's own `types.py` or `code.py` is not the standard library's."""
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith(sys.base_prefix)


@cache
def _listed() -> dict[int, tuple[object, Trust]]:
    """The known objects by id, since some cannot be hashed. Each entry holds its object, so the id stays unique."""

    def of(owner: object, names: str) -> list[object]:
        return [getattr(owner, name) for name in names.split() if hasattr(owner, name)]

    full = [
        *of(builtins, "abs all any bool dict divmod enumerate filter float frozenset int isinstance issubclass iter"),
        *of(builtins, "callable getattr hasattr len list map max min next pow range reversed round set slice sorted"),
        *of(builtins, "complex sum super tuple type zip"),
        *of(operator, "add sub mul truediv floordiv matmul neg pow getitem itemgetter"),
        *of(itertools, "accumulate chain combinations islice pairwise product repeat zip_longest"),
        *of(torch, "no_grad enable_grad is_grad_enabled is_tensor finfo iinfo Size device get_default_dtype"),
        *of(torch.jit, "is_scripting is_tracing"),
        *of(nn.utils.rnn, "pad_sequence"),
        *(dict.__getitem__, dict.get, contextlib.nullcontext, nn.utils.parameters_to_vector),
        *(functools.reduce, partial, collections.OrderedDict, collections.defaultdict, typing.cast),
        *(torch.cuda.is_available, torch.compiler.is_compiling),
    ]
    reading = [
        str,
        *of(np, "array asarray arange linspace zeros ones eye full prod sum mean max min cumsum cumprod round clip"),
        *of(np, "triu tril stack concatenate"),
        *of(torch, "Tensor FloatTensor DoubleTensor LongTensor BoolTensor"),
    ]
    watched = [torch.autograd.Variable, torch.autograd.grad, torch.autocast, torch.set_grad_enabled, SimpleNamespace]
    trusts = [(full, Trust.FULL), (reading, Trust.READS_VALUES), (watched, Trust.WATCHED)]
    listed = {id(value): (value, trust) for values, trust in trusts for value in values}
    operations = {*dir(Tensor), *dir(private.operators)}
    for namespace in NAMESPACES:
        for name, value in vars(namespace).items():
            is_operation = isinstance(value, FunctionType | BuiltinFunctionType) and not is_patch(value)
            if is_operation and name[0] != "_" and (namespace not in (torch, nn) or name in operations):
                listed[id(value)] = value, _BY_NAME.get(name, Trust.FULL)
    return listed
