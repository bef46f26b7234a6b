"""Turning one member's recording into a function of its weights, and running that for many members with vmap."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fitkit._utils import private
from fitkit.accel.codegen import as_function
from fitkit.accel.masks import Supplier
from fitkit.accel.passes import drop_aliases, drop_unused, optimize
from fitkit.accel.reasons import Refusal
from fitkit.accel.recorder import Recorder
from fitkit.accel.recording import Expectation, Node, Recording, Value, replace_values, values_in
from fitkit.accel.stacking.admission import TOO_LARGE
from fitkit.accel.stacking.operators import adapt_to_vmap

aten = torch.ops.aten
MOST_BYTES = 1 << 20  # allocated by one member's call
SHARED_MEMORY = "some of its tensors share their memory"
# The factors of these may differ between members, as those of l1 and label_smoothing do.
_SCALING = (aten.mul.Tensor, aten.mul.Scalar)


class Template:
    """A recording whose inputs are the batch, the dropout masks, and then the member's `tensors`.

    Attributes:
        bytes: The memory that one call allocates.
        kept_bytes: The part of that which is kept for the means and metrics.
        factors: The constant factor of each node that multiplies by a number, by the node's index.
        signature: Equal for templates that differ only in their factors and dropout rates.
    """

    def __init__(self, recording: Recording, tensors: list[Tensor]) -> None:
        drop_aliases(recording)
        drop_unused(recording)
        adapt_to_vmap(recording)
        self.bytes = recording.allocated_bytes()
        self.kept_bytes = sum(value.nbytes for value in values_in(recording.output[0]))
        _check(recording.nodes, self.bytes)
        own = {private.storage_id(tensor): (tensor, Value(tensor)) for tensor in tensors}
        if len(own) < len(tensors):
            raise Refusal(SHARED_MEMORY)

        def as_input(value: Value) -> Value:
            if value.constant is None or value.base is value:  # a literal is its own base
                return value
            tensor, given = own.get(private.storage_id(value.constant), (None, value))
            if tensor is None or not value.constant.is_set_to(tensor):
                raise Refusal(SHARED_MEMORY)
            return given

        masks = [node for node in recording.nodes if isinstance(node.operator, Supplier)]
        self.suppliers: list[Any] = [node.operator for node in masks]
        self.inputs = [*recording.inputs, *(node.results for node in masks), *(value for _, value in own.values())]
        self.nodes = [node for node in recording.nodes if node not in masks]
        for node in self.nodes:
            node.args, node.kwargs = replace_values((node.args, node.kwargs), as_input)
        self.output = replace_values(recording.output, as_input)
        written = Recording([], self.nodes, None).written()
        self.written = [tensor for tensor, value in own.values() if value in written]
        self.factors = {place: node.args[1] for place, node in enumerate(self.nodes) if _is_scaling(node)}
        self.signature = self._signature()

    def _signature(self) -> str:
        names: dict[Value, object] = {}

        def name(value: Value) -> object:
            literal = None if value.constant is None else value.constant.tolist()
            return names.setdefault(value, (len(names), value.shape, value.dtype, literal))

        calls = [
            (str(node.operator), node.args[:1] if place in self.factors else node.args, node.kwargs, node.results)
            for place, node in enumerate(self.nodes)
        ]
        return repr(replace_values((self.inputs, calls, self.output), name))


def stacked(
    templates: Sequence[Template],
    inputs: list[Tensor],
    tensors: list[Tensor],
    outs: list[Tensor],
    finish: Callable[[Any], Any],
) -> Callable[..., Any]:
    """Record the templates under vmap, and return a function of the members' batches and masks.

    Recording makes one call on `inputs`, which may change them and `tensors` as a real call would.

    Args:
        templates: One for each member.
        inputs: Each has the members along its first axis, as all results do.
        tensors: The members' weights and buffers, stacked likewise. The function reads them in place.
        outs: The tensors that `finish` writes to.
        finish: A function of the template's output, whose operators are recorded too.
    """
    first = templates[0]
    if any(each.signature != first.signature for each in templates):
        raise Refusal("its operations differ from those of the other fits")
    nodes, lifted, tensors = list(first.nodes), [], list(tensors)
    for place in first.factors:
        if len(set(factors := [each.factors[place] for each in templates])) > 1:
            tensors.append(torch.tensor(factors, dtype=nodes[place].results.dtype))
            lifted.append(Value(tensors[-1][0]))
            node = nodes[place]
            nodes[place] = replace(node, operator=aten.mul.Tensor, args=(node.args[0], lifted[-1]))
    outputs = values_in(first.output)
    # Below autograd, the recorder would see `reshape` whole, and take it for a view even where it copies.
    of_one = as_function(Recording([*first.inputs, *lifted], nodes, tuple(outputs)), torch.no_grad)

    def of_all() -> Any:
        found = dict(zip(outputs, torch.vmap(of_one)(*inputs, *tensors), strict=True))
        return finish(replace_values(first.output, found.__getitem__))

    return replay_of(of_all, inputs, [*tensors, *outs])


def replay_of(vmapped: Callable[[], Any], inputs: list[Tensor], fixed: list[Tensor]) -> Callable[..., Any]:
    """Record one call of a function that uses vmap. Each replay may overwrite the results of the last."""
    try:
        with private.quiet_vmap(), torch.no_grad(), Recorder(inputs, fixed) as recorder:
            result = vmapped()
    except RuntimeError as error:
        cause = str(error).splitlines()[0].partition(". ")[0]  # the rest is advice for those who call vmap themselves
        raise Refusal(f"torch.vmap cannot take one of its operators: {cause}") from error
    if (recording := recorder.finish(result)) is None:
        raise Refusal("torch.vmap cannot take one of its operators, such as a change to its input")
    optimize(recording, kept_outputs=())
    return as_function(recording)


def _is_scaling(node: Node) -> bool:
    return node.operator in _SCALING and type(node.args[1]) is float and node.results.dtype.is_floating_point


def _attention_dropout(node: Node) -> float:
    return private.named_arguments(node.operator, node.args, node.kwargs).get("dropout_p") or 0.0


def _check(nodes: list[Node], made: int) -> None:
    for node in nodes:
        if isinstance(node.operator, Expectation):
            raise Refusal("it branches on a value of a tensor", node.operator.place)
        is_seeded = node.has_tag(torch.Tag.nondeterministic_seeded)
        if is_seeded and ("attention" not in str(node.operator) or _attention_dropout(node)):
            raise Refusal("it draws other random numbers than the masks of ordinary dropout")
        if node.operator is aten.convolution.default:
            raise Refusal("convolutions run slower in a stack")
    if made > MOST_BYTES:
        raise Refusal(TOO_LARGE)
