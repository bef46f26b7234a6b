"""The weights and optimizer state of a stack's members, side by side, and their update."""

from collections.abc import Collection, Sequence
from itertools import chain, groupby
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fitkit.accel.fused import FusedOptimizers
from fitkit.accel.reasons import Refusal
from fitkit.accel.stacking.view import View
from fitkit.accel.watch import UserCodeWatch
from fitkit.optim.optimizers import ALL, Optimizers

T = TypeVar("T")
ALL_ROWS = slice(None)


def layout_of(view: View) -> str:
    """A key that is equal for fits whose tensors can be stacked, and updated by one optimizer."""
    optimizer, trained = view.optimizer, list(chain(*view.trained))
    if any(tensor.dtype is torch.bfloat16 for tensor in view.tensors):
        raise Refusal("it has bfloat16 tensors")
    if {(p.dtype, p.is_contiguous()) for p in trained} not in ({(torch.float32, True)}, {(torch.float64, True)}):
        raise Refusal("stacks need contiguous weights that are all float32 or all float64")
    states = {
        repr([(k, v.item() if k == "step" else v is None) for k, v in optimizer.state.get(p, {}).items()])
        for p in trained
    }
    if len(states) > 1:
        raise Refusal("its parameters have had different numbers of updates")
    return repr((type(optimizer), view.roles, states))


class Weights:
    """Matrices with a row for each member. Between `move_in` and `move_out`, a member's tensors are views of its row.

    Attributes:
        tensors: Those of `View.tensors`, each with the members along a new first axis.
        gradients: A matrix for each parameter group, with a row for each member.
    """

    def __init__(self, members: Sequence[View]) -> None:
        self.members, first = members, members[0]
        states = [each.optimizer.state for each in members]
        self._places: list[list[tuple[Tensor, Tensor, Tensor]]] = [[] for _ in members]  # (tensor, own memory, view)
        self._moved_in: set[int] = set()
        self._matrices: list[Tensor] = []
        self._groups: list[tuple[Tensor, dict[str, Tensor]]] = []
        stacked: dict[Tensor, Tensor] = {}
        for rows in zip(*(each.trained for each in members), strict=True):
            state = {
                key: self._joined([[own[p][key] for p in row] for own, row in zip(states, rows, strict=True)])
                for key, value in states[0].get(rows[0][0], {}).items()
                if value is not None
            }
            self._groups.append((matrix := self._joined(rows), state))
            stacked |= dict(zip(rows[0], _parts(matrix, rows[0]), strict=True))
        constants, self._checked = set(first.constants), [matrix for matrix, _ in self._groups]
        self.tensors, self.constants = list[Tensor](), list[Tensor]()
        for row in zip(*(each.tensors for each in members), strict=True):
            if row[0] in stacked:
                self.tensors.append(stacked[row[0]])
            elif row[0] in constants:
                self.constants.append(torch.stack(row).detach())
                self.tensors.append(self.constants[-1])
            else:  # a buffer
                matrix = self._joined([[tensor] for tensor in row])
                self.tensors.append(matrix.view(len(members), *row[0].shape))
                if matrix.sum(dim=1).isfinite().any():  # an attention mask may hold -inf from the start
                    self._checked.append(matrix)
        self.gradients = [torch.zeros_like(matrix) for matrix, _ in self._groups]
        self._steps = self._groups[0][1].get("step", torch.zeros(1, 1))[0, 0].clone()
        self._options: list[list[dict[str, Any]]] = [each.options() for each in members]
        self._optimizers = self._optimizers_for_options()

    def follow_options(self, rows: Collection[int]) -> None:
        """Read the options of these members again."""
        options = [self.members[row].options() if row in rows else own for row, own in enumerate(self._options)]
        if options != self._options:
            self._options = options
            self._optimizers = self._optimizers_for_options()

    def update(self) -> None:
        self._optimizers.step([self._optimizers.first])

    def count(self, steps: int) -> None:
        for _, state in self._groups:
            if "step" in state:
                state["step"] += steps
        self._steps += steps

    def show_gradients(self, row: int, copy: bool = False) -> None:
        """Put a member's row of the gradients in its parameters' `.grad`."""
        for group, matrix in zip(self.members[row].trained, self.gradients, strict=True):
            for parameter, part in zip(group, _views(matrix, row, group), strict=True):
                parameter.grad = part.clone() if copy else part

    def snapshot(self) -> list[Tensor]:
        return [matrix.clone() for matrix in self._matrices]

    def restore(self, snapshot: list[Tensor], rows: list[int] | slice = ALL_ROWS) -> None:
        for matrix, saved in zip(self._matrices, snapshot, strict=True):
            matrix[rows] = saved[rows]

    def diverged(self) -> set[int]:
        """The rows whose sum is not finite. If a sum has merely overflowed, the member carries on by itself."""
        sums = [matrix.sum(dim=1) for matrix in self._checked]
        return set(sum(sums[1:], sums[0]).isfinite().logical_not().nonzero().flatten().tolist())

    def move_in(self, row: int) -> None:
        if row not in self._moved_in:
            for tensor, own, view in self._places[row]:
                tensor.data = view.copy_(own)
            self._moved_in.add(row)

    def move_out(self, row: int) -> None:
        """Move a member's tensors back to their original memory, since the user's code may hold views of it."""
        if row in self._moved_in:
            for tensor, own, view in self._places[row]:
                tensor.data = own.copy_(view)
            self._moved_in.remove(row)
            self.show_gradients(row, copy=True)

    def _joined(self, rows: Sequence[Sequence[Tensor]]) -> Tensor:
        matrix = torch.cat([tensor.detach().reshape(-1) for row in rows for tensor in row]).view(len(rows), -1)
        for place, row in enumerate(rows):
            self._places[place] += zip(row, [each.data for each in row], _views(matrix, place, row), strict=True)
        self._matrices.append(matrix)
        return matrix

    def _optimizers_for_options(self) -> FusedOptimizers:
        """An ordinary optimizer, with one parameter for each run of members that have the same options."""
        groups, states = dict[str, Any](), dict[Tensor, Any]()
        by_group = zip(*self._options, strict=True)
        for (matrix, state), gradients, of_members in zip(self._groups, self.gradients, by_group, strict=True):
            for rows, options in runs_of(of_members):
                (parameter := nn.Parameter(matrix[rows])).grad = gradients[rows]
                states[parameter] = {k: self._steps.clone() if k == "step" else part[rows] for k, part in state.items()}
                groups.setdefault(repr(options), options | {"params": []})["params"].append(parameter)
        optimizer = type(self.members[0].optimizer)(groups.values())  # type: ignore[call-arg]
        optimizer.state.update(states)
        fused = FusedOptimizers(Optimizers({ALL: optimizer}, {}, None), UserCodeWatch())
        fused.static = [*self.gradients]
        return fused


def runs_of(values: Sequence[T]) -> list[tuple[slice, T]]:
    """Each run of equal values, with the rows that it covers."""
    runs = [(list(rows), value) for value, rows in groupby(range(len(values)), values.__getitem__)]
    return [(slice(rows[0], rows[-1] + 1), value) for rows, value in runs]


def _parts(matrix: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = matrix.split([tensor.numel() for tensor in like], dim=1)
    return [part.view(len(matrix), *tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def _views(matrix: Tensor, row: int, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of one row. Going through NumPy gives each its own storage, by which the recorder tells them apart."""
    array, start = matrix.numpy()[row], 0
    return [torch.from_numpy(array[start : (start := start + t.numel())].reshape(t.shape)) for t in like]
