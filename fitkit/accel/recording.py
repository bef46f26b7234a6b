"""Writing down the operators of one real call as a Python function that repeats them.

The function skips the layers' Python and autograd's bookkeeping, which is most of a small step. Its
backward half is what autograd itself ran. torch's own `make_fx` does this job too, but takes longer to
start than a small fit takes to finish.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fitkit._utils import private
from fitkit.data.batch import leaves

aten = torch.ops.aten
_LITERALS = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
# The same operators by a quicker door. The first group can also write into a tensor that exists.
_WRITING_BINDINGS: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: torch.addmm,
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.mul.Tensor: torch.mul,
    aten.add.Tensor: torch.add,
    aten.sum.dim_IntList: torch.sum,
    **private.SOFTMAX_BINDINGS,
}
_BINDINGS: dict[Any, Callable[..., Any]] = {
    **_WRITING_BINDINGS,
    aten.relu.default: torch.relu,
    aten.t.default: torch.t,
    aten.view.default: Tensor.view,
    aten.transpose.int: torch.transpose,
    aten.native_layer_norm.default: torch.native_layer_norm,
    aten.native_batch_norm.default: torch.native_batch_norm,
}
_WRITING_OVERLOADS = {aten.threshold_backward.default: aten.threshold_backward.grad_input}
BUFFER_BYTES = 2 << 20  # of results that keep their memory from call to call, so that views of them are fixed


class Line(NamedTuple):
    results: list[str]
    source: str
    reads: set[str]
    is_removable: bool


class Unrecordable(Exception):
    pass


class Recorder(private.DispatchMode):
    """`fixed` are the tensors that outlive a call, such as parameters. They are read where they lie."""

    def __init__(self, inputs: list[Tensor], fixed: Iterable[Tensor]) -> None:
        super().__init__()
        self.is_usable = True
        self.bytes_made = 0
        self.operators: set[Any] = set()
        self.devices = {tensor.device.type for tensor in inputs}
        self._arguments = [f"x{index}" for index in range(len(inputs))]
        self._names = WeakIdKeyDictionary(dict(zip(inputs, self._arguments, strict=True)))
        self._fixed = {tensor.untyped_storage().data_ptr() for tensor in fixed}
        self._buffers: set[int] = set()
        self._buffer_room = BUFFER_BYTES if self.devices == {"cpu"} else 0
        self._scope: dict[str, Any] = {}
        self._aliased: set[str] = set(self._arguments)
        self._lines: list[Line] = []
        self._is_paused = False

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if self.is_usable and not self._is_paused:
            try:
                self._note(operator, args, kwargs, result)
            except Unrecordable:
                self.is_usable = False
        return result

    def call_each_time(self, supply: Callable[[], Tensor]) -> Tensor:
        """A tensor that the recording gets by calling `supply`, not by repeating what it did."""
        with self._paused():
            tensor = supply()
        self._write(tensor, f"{self._constant(supply)}()", set(), False)
        return tensor

    def own_copy(self, tensor: Tensor) -> Tensor:
        """A tensor that the next call will not overwrite."""
        return tensor.clone() if self._lies_in(tensor, self._buffers) else tensor

    def function(self, result: Any) -> Callable[..., Any] | None:
        """The recording as a function of the inputs, or `None` if a repeat might differ from a call."""
        needed: set[str] = set()
        try:
            with self._paused():
                body = [f"return {self._render(result, needed)}"]
        except Unrecordable:
            return None
        for line in reversed(self._lines):
            if line.is_removable and needed.isdisjoint(line.results):
                continue
            if finished := sorted((line.reads | set(line.results)) - needed):
                body.append(f"del {', '.join(finished)}")  # frees memory as early as autograd would
            body.append(line.source)
            needed |= line.reads
        source = "\n    ".join([f"def replay({', '.join(self._arguments)}):", *reversed(body)])
        exec(compile(source, "<fitkit recording>", "exec"), self._scope)
        return self._scope.pop("replay") if self.is_usable else None

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _note(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.operators.add(operator)
        if operator is aten.lift_fresh.default:  # a literal, which the code may go on to write to
            self.devices.add(result.device.type)
            return self._write(result, f"{self._constant(result.clone())}.clone()", set(), True)
        if depends_on_values(operator, args):
            raise Unrecordable
        reads: set[str] = set()
        rendered = [self._render(value, reads) for value in args]
        rendered += [f"{name}={self._render(value, reads)}" for name, value in kwargs.items()]
        if torch.Tag.inplace_view in operator.tags and (not reads or rendered[0] in self._aliased):
            raise Unrecordable  # reshaping in place would show through a name that stands for two tensors
        if operator.is_view and not reads and isinstance(result, Tensor):
            return None  # a view of a fixed tensor is itself fixed
        if operator is aten.detach.default:
            self._names[result] = rendered[0]
            return self._aliased.add(rendered[0])
        is_bindable = operator in _BINDINGS and isinstance(args[0], Tensor)
        function = _BINDINGS[operator] if is_bindable else private.entry_point(operator)
        can_write = (is_bindable and operator in _WRITING_BINDINGS) or operator in _WRITING_OVERLOADS
        if can_write and 0 < result.nbytes <= self._buffer_room:
            self._buffer_room -= result.nbytes
            self._buffers.add(result.untyped_storage().data_ptr())
            function = function if is_bindable else private.entry_point(_WRITING_OVERLOADS[operator])
            rendered.append(f"{'out' if is_bindable else 'grad_input'}={self._render(result, reads)}")
            result = None
        is_removable = operator.is_view or operator is aten.relu.default
        return self._write(
            result,
            f"{self._constant(function)}({', '.join(rendered)})",
            reads,
            is_removable,
            private.is_in_place(operator),
        )

    def _write(self, result: Any, expression: str, reads: set[str], is_removable: bool, in_place: bool = False) -> None:
        results: list[str] = []
        targets = self._name(result, results, reads, in_place)
        if not is_removable:
            self.bytes_made += sum(leaf.nbytes for leaf in leaves(result))
        source = f"{targets} = {expression}" if results else expression
        self._lines.append(Line(results, source, reads, is_removable))

    def _name(self, value: Any, results: list[str], reads: set[str], in_place: bool) -> str:
        """The left side of an assignment, with a new name in `results` for each new tensor."""
        if isinstance(value, tuple | list):
            return f"[{', '.join(self._name(item, results, reads, in_place) for item in value)}]"
        if value is None:
            return "_"
        if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_nested:
            raise Unrecordable
        if self._names.get(value) in reads or (in_place and self._is_fixed(value)):
            return "_"
        results.append(name := f"v{len(self._lines)}_{len(results)}")
        self._names[value] = name
        self.devices |= {value.device.type} if value.numel() > 1 else set()
        return name

    def _render(self, value: Any, reads: set[str]) -> str:
        if isinstance(value, Tensor):
            if value in self._names:
                reads.add(self._names[value])
                return str(self._names[value])
            if not self._is_fixed(value):
                raise Unrecordable  # it was made where no operator could be seen
            return self._constant(value.detach())
        if type(value) is dict:
            items = (f"{self._constant(key)}: {self._render(item, reads)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        if type(value) is list and value and all(item is None or self._is_fixed(item) for item in value):
            return self._constant([item if item is None else item.detach() for item in value])
        if type(value) in (list, tuple):
            joined = "".join(f"{self._render(item, reads)}, " for item in value)
            return f"[{joined}]" if type(value) is list else f"({joined})"
        if not isinstance(value, _LITERALS):
            raise Unrecordable
        return repr(value) if type(value) in (int, bool, type(None)) else self._constant(value)

    def _is_fixed(self, value: Any) -> bool:
        is_unnamed = isinstance(value, Tensor) and value not in self._names
        if is_unnamed and (self._lies_in(value, self._fixed) or self._lies_in(value, self._buffers)):
            self.devices.add(value.device.type)
            return True
        return False

    def _lies_in(self, tensor: Tensor, storages: set[int]) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() in storages

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._scope)}"
        self._scope[name] = value
        return name


def depends_on_values(operator: Any, args: tuple[Any, ...]) -> bool:
    """Whether Python learns something about the data here, on which it might branch."""
    if operator is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags
