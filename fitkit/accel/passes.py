"""Passes that make a recording quicker to replay. Each edits it in place, and changes no bit of its results."""

from collections import Counter
from collections.abc import Callable, Collection

import torch

from fitkit._utils import private
from fitkit.accel.recording import Node, Recording, Value, replace_values, values_in
from fitkit.data.batch import leaves

aten = torch.ops.aten
BUFFER_BYTES = 2 << 20  # in all, so that the buffers stay in the CPU's cache
# Operators that can write into a tensor that exists: the overload that does so, and its keyword for that tensor.
_WRITING: dict[object, tuple[Callable[..., object], str]] = {
    aten.addmm.default: (aten.addmm.out, "out"),
    aten.mm.default: (aten.mm.out, "out"),
    aten.bmm.default: (aten.bmm.out, "out"),
    aten.mul.Tensor: (aten.mul.out, "out"),
    aten.add.Tensor: (aten.add.out, "out"),
    aten.sum.dim_IntList: (aten.sum.IntList_out, "out"),
    aten.threshold_backward.default: (aten.threshold_backward.grad_input, "grad_input"),
    **private.WRITING_SOFTMAX,
}
_RESHAPING = (aten.view.default, aten.expand.default, private.UNSAFE_VIEW)
_FILLING = (aten.ones_like.default, aten.scalar_tensor.default)
FILLED_BYTES = 1024  # a larger result would hold its memory between replays
_OUT = {operator for operator, keyword in _WRITING.values() if keyword == "out"}


def optimize(recording: Recording, kept_outputs: Collection[Value]) -> None:
    """Run every pass. The next replay may overwrite any part of the output but `kept_outputs`."""
    drop_aliases(recording)
    drop_unused(recording)
    reuse_buffers(recording, kept_outputs)
    relu_in_place(recording, kept_outputs)
    fold_constants(recording)


def drop_aliases(recording: Recording) -> None:
    """Remove the views that change nothing. A replay runs without autograd, so `detach` is one of them."""
    reshaped = recording.reshaped()
    originals: dict[Value, Value] = {}

    def original(value: Value) -> Value:
        return originals.get(value, value)

    kept = []
    for node in recording.nodes:
        node.args, node.kwargs = replace_values((node.args, node.kwargs), original)
        if _is_alias(node) and node.args[0].base not in reshaped:
            originals[node.results] = node.args[0]
        else:
            kept.append(node)
    recording.nodes, recording.output = kept, replace_values(recording.output, original)


def _is_alias(node: Node) -> bool:
    if node.operator not in _RESHAPING:
        return node.operator is aten.detach.default
    return (node.results.shape, node.results.stride) == (node.args[0].shape, node.args[0].stride)


def drop_unused(recording: Recording) -> None:
    """Remove the nodes that have no effect but a result which nothing reads."""
    needed = set(values_in(recording.output))
    kept = []
    for node in reversed(recording.nodes):
        is_simple = node.is_view or node.has_tag(torch.Tag.pointwise) or node.operator is aten.empty.memory_format
        has_effect = not is_simple or node.writes or node.has_tag(torch.Tag.nondeterministic_seeded)
        if has_effect or not needed.isdisjoint(values_in(node.results)):
            needed.update(node.reads)
            kept.append(node)
    recording.nodes = kept[::-1]


def reuse_buffers(recording: Recording, kept_outputs: Collection[Value]) -> None:
    """Give small results the same memory in every replay, which turns them into constants."""
    must_be_fresh = {value.base for value in kept_outputs} | recording.reshaped()
    room = BUFFER_BYTES
    for node in recording.nodes:
        result = node.results
        can_write = node.operator in _WRITING and isinstance(node.args[0], Value) and result not in must_be_fresh
        if can_write and not node.kernel and result.device.type == "cpu" and 0 < result.nbytes <= room:
            room -= result.nbytes
            result.constant = _empty(result)
            node.operator, keyword = _WRITING[node.operator]
            node.kwargs, node.results = {**node.kwargs, keyword: result}, None


def relu_in_place(recording: Recording, kept_outputs: Collection[Value]) -> None:
    """A ReLU may overwrite a result that nothing else reads. That saves its memory, and a buffer stays a constant."""
    readers = Counter(value.base for node in recording.nodes for value in node.reads)
    readers.update(value.base for value in values_in(recording.output))
    made = {
        value
        for node in recording.nodes
        if isinstance(node.operator, private.Operator)
        for value in values_in(node.results)
    }
    buffers = {node.kwargs.get("out") for node in recording.nodes if node.operator in _OUT}
    must_be_fresh = {value.base for value in kept_outputs} | recording.reshaped()
    for node in recording.nodes:
        if node.operator is aten.relu.default and (result := node.results) not in must_be_fresh:
            source = node.args[0]
            is_own = source.base is source and (source in made or source in buffers) and source.stride == result.stride
            if is_own and readers[source] == 1 + (source in buffers):
                node.operator, result.constant = aten.relu_.default, source.constant
                node.results = result if result.constant is None else None


def fold_constants(recording: Recording) -> None:
    """Compute once what is the same in every replay: views of constants, and small tensors filled with one number."""
    may_change = recording.written() | {value.base for value in values_in(recording.output)}
    kept = []
    for node in recording.nodes:
        result = node.results
        if node.is_view and all(value.constant is not None for value in node.reads):
            _fold(node)
        elif node.operator in _FILLING and result.nbytes <= FILLED_BYTES and result not in may_change:
            result.constant = _empty(result).fill_(1 if node.operator is aten.ones_like.default else node.args[0])
        else:
            kept.append(node)
    recording.nodes = kept


def _empty(like: Value) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride, dtype=like.dtype, device=like.device)


def _fold(node: Node) -> None:
    args, kwargs = replace_values((node.args, node.kwargs), lambda value: value.constant)
    for value, tensor in zip(values_in(node.results), leaves(node.operator(*args, **kwargs)), strict=False):
        value.constant = tensor
