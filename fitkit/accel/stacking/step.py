"""One replay that computes a batch for each of many members, and its check against their real calls."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fitkit.accel.masks import Supplier
from fitkit.accel.reasons import Refusal
from fitkit.accel.recorder import Recorder
from fitkit.accel.recording import Value
from fitkit.accel.replay import ROUNDING, values_kept
from fitkit.accel.stacking.template import Template, stacked
from fitkit.accel.stacking.view import TRAINING, View
from fitkit.accel.stacking.weights import Weights
from fitkit.data.batch import Batch, leaves, map_leaves, target_of, with_leaves

CHECK_INTERVAL_GROWTH = 64
NUMBER = "one number"  # the form of a result that has no entry for each row
NEGLIGIBLE = 1e-6  # the gradient of a model that has converged is nothing but rounding


class Templates:
    """A cache with one template for each `View.recording_key`, split and shape of batch."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Template] = {}

    def of(self, member: View, split: int, inputs: list[Tensor]) -> Template:
        key = member.recording_key, split, tuple((part.shape, part.dtype) for part in inputs)
        if key not in self._made:
            inputs = [part.clone() for part in inputs]
            recorder = Recorder(inputs, member.tensors)
            if (recording := recorder.finish(real_call(member, split, inputs, 1, recorder))) is None:
                raise Refusal(str(recorder.refusal))
            template = Template(recording, member.tensors)
            if not {*template.written}.isdisjoint(member.constants):
                raise Refusal("it writes to a tensor that is neither a trained parameter nor a buffer")
            self._made[key] = template
        return self._made[key]


def real_call(member: View, split: int, inputs: list[Tensor], number: int, recorder: Recorder | None = None) -> Any:
    """Return one member's results and gradients for its `number`th step from now, leaving the member unchanged."""
    objective, step, is_training = member.objective, member.step, split == TRAINING
    cache = step.cache if is_training else member.val_pass.compute.cache

    def function(batch: Batch) -> Any:
        result = cache.function(batch)[0] if is_training else cache.function(batch)
        scored = result, target_of(batch) if objective.metrics else None, objective.count(batch, result)
        if is_training and {p for p in step.parameters if p.grad is not None} != set(chain(*member.trained)):
            raise Refusal("a parameter has a gradient in only some batches, or is not in the optimizer")
        return scored, [[p.grad for p in group] for group in member.trained] if is_training else []

    with _without_trace(member), torch.enable_grad() if is_training else member.val_pass.plain.evaluating():
        if not cache.is_pure():
            raise Refusal(str(cache.refusal))
        step.masks.step, step.masks.place = step.masks.step + number, 0
        return cache.real_call(with_leaves(member.layouts[split], inputs), recorder, function)


class StackedStep:
    """The forward and backward pass of a run of adjacent members, at one batch size.

    Attributes:
        layout: The structure of its results, with a description of each tensor's shape and dtype as the leaves.
    """

    def __init__(
        self,
        weights: Weights,
        live: Collection[int],
        templates: Templates,
        split: int,
        rows: slice,
        inputs: list[Tensor],
    ) -> None:
        self._weights, self._live, self.split, self.rows = weights, live, split, rows
        # A member that has left may have changed since, so any live one stands in for it.
        members = [weights.members[row if row in live else next(iter(live))] for row in range(rows.start, rows.stop)]
        examples = [part[0] for part in inputs]
        recorded = [templates.of(member, split, examples) for member in members]
        self.layout = map_leaves(partial(_form, inputs[0].shape[1]), recorded[0].output[0])
        dropouts = zip(*(template.suppliers for template in recorded), strict=False)
        self._masks = [_Masks(suppliers, weights.members[rows]) for suppliers in dropouts]
        self._calls, self._next_check = 0, 1

        def finish(output: Any) -> list[Any]:
            for group, matrix in zip(output[1], weights.gradients, strict=False):
                torch.cat([gradient.reshape(len(members), -1) for gradient in group], dim=1, out=matrix[rows])
            return leaves(output[0])

        before, masks = weights.snapshot(), [each.of_ones() for each in self._masks]
        tensors = [tensor[rows] for tensor in weights.tensors]
        self.run = stacked(recorded, [*map(Tensor.clone, inputs), *masks], tensors, weights.gradients, finish)
        weights.restore(before)

    def __call__(self, inputs: list[Tensor], step: int, number: int) -> list[Any]:
        """Compute the `number`th batch since the members paused. `step` counts the batches since the stack was made."""
        self._calls += 1
        masks = [each.of(step, number) for each in self._masks]
        if self._calls < self._next_check:
            return self.run(*inputs, *masks)  # type: ignore[no-any-return]
        self._next_check *= CHECK_INTERVAL_GROWTH
        start, members = self.rows.start, self._weights.members
        live = [row for row in self._live if start <= row < self.rows.stop]
        real = {
            row: real_call(members[row], self.split, [part[row - start].clone() for part in inputs], number)
            for row in (live if self._calls == 1 and self.split == TRAINING else live[-1:])
        }
        parts: list[Any] = self.run(*inputs, *masks)
        for row, (scored, gradients) in real.items():
            own = [part[row - start] if isinstance(part, Tensor) else part for part in parts]
            own += [matrix[row] for matrix in self._weights.gradients[: len(gradients)]]
            expected = [*leaves(scored), *(torch.cat([each.flatten() for each in group]) for group in gradients)]
            if not all(map(_is_close, own, expected)):
                raise Refusal("a stacked step differed from a real call")
        return parts


class _Masks:
    """The masks of one dropout layer for all members. Each gets the mask that it would get when training alone."""

    def __init__(self, suppliers: Sequence[Supplier], members: Sequence[View]) -> None:
        self.suppliers, self.masks, first = suppliers, [member.step.masks for member in members], suppliers[0]
        self._scales = torch.tensor([[each.scale] for each in self.suppliers], dtype=first.dtype)
        self._shape, self._first, self._block = (len(self.masks), *first.shape), 0, torch.empty(0)

    def of_ones(self) -> Tensor:
        return self._scales.new_ones(self._shape)

    def of(self, step: int, number: int) -> Tensor:
        if not 0 <= step - self._first < len(self._block):
            keys = [(m.key or 0, m.step + number, s.rate) for s, m in zip(self.suppliers, self.masks, strict=True)]
            distinct = dict(zip(keys, self.suppliers, strict=True))  # the fits of one seed have the same masks
            kept = {key: each.kept(*key[:2], each.block_steps) for key, each in distinct.items()}
            self._first, self._block = step, torch.stack([kept[key] for key in keys], dim=1)
        return self._block[step - self._first].to(self._scales.dtype).mul_(self._scales).view(self._shape)


@contextmanager
def _without_trace(member: View) -> Iterator[None]:
    module, masks = member.loop.setup.module, member.step.masks
    state, gradients = masks.state_dict(), {p: p.grad for p in member.step.parameters}
    try:
        with values_kept(module.buffers()):
            yield
    finally:
        masks.load_state_dict(state)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


def _form(size: int, part: Any) -> object:
    if not isinstance(part, Value) or not part.shape:
        return NUMBER
    if part.shape[0] != size:
        raise Refusal("an output does not have one entry for each row")
    return f"{part.shape[1:]} {part.dtype}"


def _is_close(found: Any, expected: Any) -> bool:
    found, expected = (torch.as_tensor(each).detach().double() for each in (found, expected))
    margin = ROUNDING * float(expected.abs().max()) + NEGLIGIBLE
    return not expected.isfinite().all() or torch.allclose(found, expected, rtol=0, atol=margin)
