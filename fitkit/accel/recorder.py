"""Making a `Recording` by watching one real call, forward and backward.

torch's own `make_fx` does this job too, but takes longer to start than a small fit takes to finish.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fitkit._utils import private
from fitkit.accel.recording import Node, Recording, Value
from fitkit.data.batch import leaves

aten = torch.ops.aten
_LITERALS = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class Unrecordable(Exception):
    """Repeating the operators might not give what another real call would."""


class Recorder(private.DispatchMode):
    """Notes each operator that runs while it is entered. It holds no tensor, so memory is freed as usual.

    `fixed` are the tensors that outlive a call, such as parameters. A replay reads them where they lie.
    """

    def __init__(self, inputs: list[Tensor], fixed: Iterable[Tensor]) -> None:
        super().__init__()
        self._inputs = [Value(tensor) for tensor in inputs]
        self._values = WeakIdKeyDictionary(dict(zip(inputs, self._inputs, strict=True)))
        self._fixed = {private.storage_id(tensor): Value(tensor, constant=tensor) for tensor in fixed}
        self._nodes: list[Node] = []
        self._is_usable, self._is_paused = True, False

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if self._is_usable and not self._is_paused:
            try:
                self._note(operator, args, kwargs, result)
            except Unrecordable:
                self._is_usable = False
        return result

    def call_each_time(self, supply: Callable[[], Tensor]) -> Tensor:
        """A tensor that a replay gets by calling `supply`, not by repeating what `supply` did."""
        with self._paused():
            tensor = supply()
        self._nodes.append(Node(supply, results=self._new_values(tensor, {})))
        return tensor

    def finish(self, result: object) -> Recording | None:
        """The recording that returns `result`, or `None` if a replay might differ from a real call."""
        try:
            recording = Recording(self._inputs, self._nodes, self._as_values(result, {}))
        except Unrecordable:
            return None
        reshapes_what_lasts = any(base.constant is not None or base in self._inputs for base in recording.reshaped())
        return recording if self._is_usable and not reshapes_what_lasts else None

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _note(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if depends_on_values(operator, args):
            raise Unrecordable
        if isinstance(result, int | torch.dtype) and not any(isinstance(leaf, Tensor) for leaf in leaves(args)):
            return  # a question about types, such as `promote_types`
        bases: dict[int, Value] = {}
        if operator is aten.lift_fresh.default:
            if self._may_come_from_tensors(result):
                raise Unrecordable
            # Each replay gets a copy of the literal, since the code may go on to write to it.
            node = Node(aten.clone.default, (Value(result, constant=result.clone()),))
        else:
            node = Node(operator, self._as_values(args, bases), self._as_values(kwargs, bases))
        node.results = self._new_values(result, bases)
        self._nodes.append(node)

    def _may_come_from_tensors(self, literal: Tensor) -> bool:
        """torch reads a Python list of one-element tensors, as in `x[[n - 1 for n in lengths]]`, unseen.

        So a list counts as a literal only while there is no such tensor that it could have been made from.
        """
        candidates = [*self._values.values(), *self._fixed.values()]
        return literal.ndim > 0 and any(
            value.shape.numel() == 1 and (literal.is_floating_point() or not value.dtype.is_floating_point)
            for value in candidates
        )

    def _as_values(self, tree: Any, bases: dict[int, Value]) -> Any:
        """`tree` with the known value for each tensor, whose memory is noted in `bases`."""
        if type(tree) in (list, tuple):
            return type(tree)(self._as_values(item, bases) for item in tree)
        if type(tree) is dict:
            return {key: self._as_values(item, bases) for key, item in tree.items()}
        if isinstance(tree, _LITERALS):
            return tree
        storage = private.storage_id(_dense(tree))
        if (value := self._values.get(tree)) is None:
            if storage not in self._fixed:
                raise Unrecordable  # it was made where no operator could be seen
            value = self._values[tree] = Value(tree, base=self._fixed[storage], constant=tree.detach())
        bases[storage] = value.base
        return value

    def _new_values(self, result: Any, bases: dict[int, Value]) -> Any:
        """A new value for each tensor of `result`, or `None` where an operator returned its own argument."""
        if isinstance(result, list | tuple):
            return [self._new_values(item, bases) for item in result]
        if result is None:
            return None
        base = bases.get(private.storage_id(_dense(result)))
        known = self._values.get(result)
        if known is not None and (known.shape, known.stride) == (result.shape, result.stride()):
            return None
        value = self._values[result] = Value(result, base=base)
        return value


def depends_on_values(operator: Any, args: tuple[Any, ...]) -> bool:
    """Whether Python learns something about the data here, on which it might branch."""
    if operator is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in leaves(args[1]))
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def _dense(tensor: object) -> Tensor:
    if type(tensor) not in (Tensor, nn.Parameter) or not isinstance(tensor, Tensor):
        raise Unrecordable
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unrecordable
    return tensor
