"""A recording: the operators of one real call, as a list that passes can read and rewrite."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fitkit._utils import private
from fitkit.accel.reasons import Place


class Value:
    """Stands for one tensor of a recording.

    Attributes:
        constant: The tensor itself, if it is the same object in every call, as a parameter is.
        base: The value whose memory this one shares. It is the value itself, unless this is a view.
    """

    def __init__(self, example: Tensor, *, base: "Value | None" = None, constant: Tensor | None = None) -> None:
        self.shape, self.stride, self.nbytes = example.shape, example.stride(), example.nbytes
        self.dtype, self.device = example.dtype, example.device
        self.constant = constant
        self._base = base

    @property
    def base(self) -> "Value":
        return self._base or self


class OtherBranch(Exception):
    """The real code would take another path than the recorded one."""


class Expectation:
    """An operator that returned a bool or an int to Python. Each replay checks that it returns the same one."""

    def __init__(self, operator: Callable[..., Any], expected: int, place: Place | None) -> None:
        self.operator, self.expected, self.place = private.entry_point(operator), expected, place

    def __call__(self, *args: object, **kwargs: object) -> None:
        if self.operator(*args, **kwargs) != self.expected:
            raise OtherBranch


@dataclass(eq=False)
class Node:
    """One call. Its arguments and results have a `Value` in the place of each tensor.

    The operator is one of `torch.ops`, or a plain function such as a supplier of dropout masks.
    A `kernel` is a swap that a replay calls in its place.
    """

    operator: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: Any = None
    kernel: Callable[..., Any] | None = None

    @property
    def reads(self) -> list[Value]:
        return values_in((self.args, self.kwargs))

    @property
    def writes(self) -> list[Value]:
        """The arguments that the operator changes in place."""
        return values_in(private.written_arguments(self.operator, self.args, self.kwargs))

    @property
    def is_view(self) -> bool:
        return self.operator is private.UNSAFE_VIEW or getattr(self.operator, "is_view", False)

    def has_tag(self, tag: torch.Tag) -> bool:
        return tag in getattr(self.operator, "tags", ())


@dataclass
class Recording:
    """The nodes, in the order in which they ran, that lead from `inputs` to `output`."""

    inputs: list[Value]
    nodes: list[Node]
    output: Any

    def written(self) -> set[Value]:
        """The bases of all values that change in place."""
        return {value.base for node in self.nodes for value in node.writes}

    def written_memory(self) -> set[int]:
        """The storage ids of the constants, such as buffers, that change in place."""
        return {private.storage_id(value.constant) for value in self.written() if value.constant is not None}

    def draws_random_numbers(self) -> bool:
        return any(node.has_tag(torch.Tag.nondeterministic_seeded) for node in self.nodes)

    def allocated_bytes(self) -> int:
        """The size of all results that are not views."""
        return sum(value.nbytes for node in self.nodes for value in values_in(node.results) if value.base is value)

    def reshaped(self) -> set[Value]:
        """The bases of all values whose shape changes in place, as by `squeeze_`. Passes leave these alone."""
        return {value.base for node in self.nodes if node.has_tag(torch.Tag.inplace_view) for value in node.writes}


def values_in(tree: Any) -> list[Value]:
    if type(tree) is Value:
        return [tree]
    found = []
    for item in tree.values() if type(tree) is dict else tree if is_sequence(tree) else ():
        if type(item) is Value:
            found.append(item)
        elif isinstance(item, (list, tuple, dict)):
            found += values_in(item)
    return found


def replace_values(tree: Any, function: Callable[[Value], object]) -> Any:
    """`tree` with `function` of each value in its place."""
    if type(tree) is Value:
        return function(tree)
    if type(tree) is dict:
        return {key: replace_values(item, function) for key, item in tree.items()}
    return rebuilt(tree, [replace_values(item, function) for item in tree]) if is_sequence(tree) else tree


def is_sequence(tree: object) -> bool:
    return type(tree) in (list, tuple) or (isinstance(tree, tuple) and hasattr(tree, "_make"))


def rebuilt(sequence: Any, items: list[Any]) -> Any:
    """A list, tuple or namedtuple like `sequence`, of other items."""
    return getattr(sequence, "_make", type(sequence))(items)
