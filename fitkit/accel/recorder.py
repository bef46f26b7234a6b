"""Making a `Recording` by watching one real call, forward and backward.

torch's own `make_fx` does this job too, but takes longer to start than a small fit takes to finish.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from fitkit._utils import private
from fitkit.accel.reasons import Refusal, running_line
from fitkit.accel.recording import Expectation, Node, Recording, Value, is_sequence, rebuilt
from fitkit.accel.swaps import kernel_for
from fitkit.data.batch import leaves

aten = torch.ops.aten
_LITERALS = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class Recorder(private.DispatchMode):
    """Notes each operator that runs while it is entered. It holds no tensor, so memory is freed as usual.

    `fixed` are the tensors that outlive a call, such as parameters. A replay reads them in place.

    Attributes:
        refusal: Why a replay might differ from a real call, once that is known.
    """

    def __init__(self, inputs: list[Tensor], fixed: Iterable[Tensor]) -> None:
        super().__init__()
        self._inputs = [Value(tensor) for tensor in inputs]
        self._values = WeakIdKeyDictionary(dict(zip(inputs, self._inputs, strict=True)))
        self._fixed = {private.storage_id(tensor): Value(tensor, constant=tensor) for tensor in fixed}
        self._nodes: list[Node] = []
        self._is_swapping = private.has_own_kernels()
        self._is_paused = self._is_trusting = False
        self._borrowed: list[Value] = []  # literals that share the memory of a NumPy array
        self._by_layout = {
            _layout_of(tensor): (value, StorageWeakRef(tensor.untyped_storage()))
            for tensor, value in self._values.items()
        }
        self.refusal: str | None = None

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            result = operator(*args, **kwargs)
        except Exception:
            self.refuse("it catches the error of an operator")  # if it does not, the recording ends here anyway
            raise
        if self.refusal is None and not self._is_paused:
            try:
                self._note(operator, args, kwargs, result)
            except Refusal as refusal:
                self.refuse(refusal.reason)
        return result

    def refuse(self, reason: str) -> None:
        if not self._is_paused:
            self.refusal = self.refusal or str(Refusal(reason, running_line()))

    @contextmanager
    def trusting(self) -> Iterator[None]:
        """Trust the enclosed call: its literals are plain numbers, and it reads values only to validate them."""
        self._is_trusting = True
        try:
            yield
        finally:
            self._is_trusting = False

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
        except Refusal:
            self.refusal = self.refusal or "its result holds something other than tensors, tuples, lists and dicts"
            return None
        if any(base.constant is not None or base in self._inputs for base in recording.reshaped()):
            self.refusal = self.refusal or "it changes the shape of an input or a parameter in place"
        if not recording.written().isdisjoint(self._borrowed):
            self.refusal = self.refusal or "it writes to a NumPy array"
        return None if self.refusal else recording

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _note(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if depends_on_values(operator, args):
            if self._is_trusting:
                return
            if type(result) not in (bool, int):
                raise Refusal("it takes a number or a shape from the values of a tensor")
            self._nodes.append(Node(Expectation(operator, result, running_line()), self._as_values(args, {}), kwargs))
            return
        if isinstance(result, int | torch.dtype) and not any(isinstance(leaf, Tensor) for leaf in leaves(args)):
            return  # a question about types, such as `promote_types`
        bases: dict[int, Value] = {}
        if operator is aten.lift_fresh.default:
            if not self._is_trusting and self._may_come_from_tensors(result):
                raise Refusal("it indexes or makes a tensor with a list, which may hold the values of tensors")
            # Each replay gets a copy of the literal, since the code may go on to write to it.
            node = Node(aten.clone.default, (Value(result, constant=result.clone()),))
        else:
            node = Node(operator, self._as_values(args, bases), self._as_values(kwargs, bases))
            node.kernel = kernel_for(operator, args, kwargs) if self._is_swapping else None
        node.results = self._new_values(result, bases)
        if operator is aten.lift_fresh.default and node.results and not result.untyped_storage().resizable():
            self._borrowed.append(node.results)
        self._nodes.append(node)

    def _may_come_from_tensors(self, literal: Tensor) -> bool:
        """Whether a literal might hold values that were read from one-element tensors.

        torch converts a list of those, as in `x[[n - 1 for n in lengths]]`, without calling an operator.
        """
        candidates = [*self._values.values(), *self._fixed.values()]
        return literal.ndim > 0 and any(
            value.shape.numel() == 1 and (literal.is_floating_point() or not value.dtype.is_floating_point)
            for value in candidates
        )

    def _as_values(self, tree: Any, bases: dict[int, Value]) -> Any:
        """`tree` with the known value for each tensor, whose memory is noted in `bases`."""
        if is_sequence(tree):
            return rebuilt(tree, [self._as_values(item, bases) for item in tree])
        if type(tree) is dict:
            return {key: self._as_values(item, bases) for key, item in tree.items()}
        if isinstance(tree, _LITERALS):
            return tree
        storage = private.storage_id(_dense(tree))
        if (value := self._values.get(tree)) is None:
            if storage in self._fixed:
                value = self._values[tree] = Value(tree, base=self._fixed[storage], constant=tree.detach())
            elif _layout_of(tree) in self._by_layout:  # another object for the same tensor, as `.data` gives
                value = self._by_layout[_layout_of(tree)][0]
            else:
                raise Refusal("it uses a tensor that no operator was seen to make")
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
        # The weak reference keeps the id of the memory from being used again.
        self._by_layout[_layout_of(result)] = value, StorageWeakRef(result.untyped_storage())
        return value


def depends_on_values(operator: Any, args: tuple[Any, ...]) -> bool:
    """Whether Python learns something about the data here, on which it might branch."""
    if operator is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in leaves(args[1]))
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def _layout_of(tensor: Tensor) -> Hashable:
    return private.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _dense(tensor: object) -> Tensor:
    is_tensor = isinstance(tensor, Tensor) and type(tensor) in (Tensor, nn.Parameter)
    if not (isinstance(tensor, Tensor) and is_tensor and tensor.layout == torch.strided and not tensor.is_nested):
        raise Refusal("an operator works on something other than dense tensors")
    return tensor
