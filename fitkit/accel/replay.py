"""Replaying a recording, and checking that against real calls."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fitkit._utils import private
from fitkit._utils.rng import RNGState
from fitkit.accel.codegen import as_function
from fitkit.accel.cuda_graph import WARM_UP_CALLS, CudaGraph, can_be_graph
from fitkit.accel.passes import optimize
from fitkit.accel.recording import Expectation, OtherBranch, Recording, values_in
from fitkit.data.batch import leaves

CHECK_INTERVAL_GROWTH = 16  # replays 1, 16, 256 and so on are checked
MOST_MISSES = 0.4  # the share of calls that may take another branch before the replay is dropped
ROUNDING = 1e-3  # relative to a tensor's largest value; a GPU's sums vary by less than this between calls


class Replay:
    """Repeats one recording, for as long as it agrees with real calls.

    It is checked on its first call, at growing intervals, and whenever an input first differs from the
    recorded one. So no replay is trusted on new values of an input before a check has seen that input change.

    Args:
        recording: What to repeat. With `has_gradients`, its output is `(result, gradients)`.
        recorded_inputs: Copies of the inputs of the recorded call.
        fixed: The tensors that outlive a call.
        may_catch: Whether the real code may go on after an operator has failed, which is then another branch.
    """

    def __init__(
        self,
        recording: Recording,
        recorded_inputs: list[Tensor],
        fixed: Iterable[Tensor],
        device: torch.device,
        has_gradients: bool,
        may_catch: bool,
    ) -> None:
        self.is_sound = True
        self.input_bytes = sum(value.nbytes for value in recording.inputs)
        self._device = device
        self._unvaried = dict(enumerate(recorded_inputs))
        self._calls = self._checks = self._misses = 0
        self._next_check = self._first_checks = 1
        written, written_memory = recording.written(), recording.written_memory()
        self._written_inputs = [value in written for value in recording.inputs]
        self.changes_state = bool(written_memory) or any(self._written_inputs)
        # All buffers are included, in case an operator writes to one without declaring it.
        self._state = [
            t.detach() for t in fixed if type(t) is not nn.Parameter or private.storage_id(t) in written_memory
        ]

        branches = [node for node in recording.nodes if isinstance(node.operator, Expectation)]
        self.is_inert = not (self.changes_state or recording.draws_random_numbers() or branches)
        self.first_branch = branches[0].operator.place if branches else None  # type: ignore[attr-defined]
        last = len(recording.nodes) if may_catch else recording.nodes.index(branches[-1]) if branches else 0
        early = Recording(recording.inputs, recording.nodes[:last], None)
        undo = _Undo(early, self._state, device) if last else None  # before the passes add writes of their own

        optimize(recording, kept_outputs=values_in(recording.output[0] if has_gradients else recording.output))
        self.run: Callable[..., Any] = as_function(recording)
        if undo and (undo.is_needed or may_catch):
            self.run = partial(undo.on_other_branch, self.run)
        elif device.type == "cuda" and can_be_graph(recording, device):
            self.run = CudaGraph(self.run, device, has_gradients)
            self._first_checks += WARM_UP_CALLS  # up to the first call of the graph itself

    def needs_check(self, inputs: list[Tensor]) -> bool:
        """Count a call, and say whether it must go through `check` in place of `run`."""
        self._calls += 1
        return self._calls >= self._next_check or (bool(self._unvaried) and bool(self._varied(inputs)))

    def survives_a_miss(self) -> bool:
        """Count a call that took another branch, and say whether the replay is still worth keeping."""
        self._misses += 1
        return self._misses <= 4 + self._calls * MOST_MISSES

    def check(self, inputs: list[Tensor], real_call: Callable[[], Any]) -> Any:
        """Make a replay that leaves no trace, then the real call, whose result is returned. Sets `is_sound`."""
        rng = RNGState(self._device, torch_only=True)
        with rng.kept():
            replayed = self._trial(inputs, rng)  # on another branch this raises, and the check is still due
        for place in self._varied(inputs):
            del self._unvaried[place]
        self._checks += 1
        if self._calls >= self._next_check:
            is_early = self._calls < self._first_checks
            self._next_check = self._calls + 1 if is_early else self._calls * CHECK_INTERVAL_GROWTH
        result = real_call()
        real = leaves((result, inputs, self._state, rng.state_dict()))
        if not _all_alike(replayed, real, 0.0):
            is_rounding = _all_alike(replayed, real, ROUNDING)
            # On the CPU a replay must give the same bits, or a resumed run would not.
            self.is_sound = is_rounding and self._device.type != "cpu"
            # The generator belongs to the process, so another thread's draw looks like a difference.
            is_disturbed = threading.active_count() > 1 and not _all_alike(replayed[-1:], real[-1:], 0.0)
            if not (is_rounding or is_disturbed) and self._calls > self._checks + self._misses:
                warnings.warn(
                    f"A replay of the module differed from a real call after {self._calls:,} calls, so some of "
                    "those may have been wrong. The module now runs the ordinary way. To rule this out from the "
                    "start, use compile(..., fast=False), and please report the module as a bug in fitkit.",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return result

    def _trial(self, inputs: list[Tensor], rng: RNGState) -> list[object]:
        """Run one replay, and return its results and everything that it changed. The changes are then undone."""
        copies = [t.clone() if is_written else t for t, is_written in zip(inputs, self._written_inputs, strict=True)]
        try:
            with values_kept(self._state):
                result = self.run(*copies)
                return leaves((result, copies, [tensor.clone() for tensor in self._state], rng.state_dict()))
        except (RuntimeError, IndexError):
            return []  # if the batch is at fault, the real call says so

    def _varied(self, inputs: list[Tensor]) -> list[int]:
        return [place for place, recorded in self._unvaried.items() if not torch.equal(inputs[place], recorded)]


class _Undo:
    """Takes back what the nodes before a branch did to inputs, buffers and the random generators."""

    def __init__(self, early: Recording, state: list[Tensor], device: torch.device) -> None:
        written, memory, draws = early.written(), early.written_memory(), early.draws_random_numbers()
        self._state = [tensor for tensor in state if private.storage_id(tensor) in memory]
        self._inputs = [place for place, value in enumerate(early.inputs) if value in written]
        self._rng = RNGState(device, torch_only=True) if draws else None
        self.is_needed = bool(self._state or self._inputs or draws)

    def on_other_branch(self, run: Callable[..., Any], *inputs: Tensor) -> Any:
        tensors = [*self._state, *(inputs[place] for place in self._inputs)]
        before, drawn = [tensor.clone() for tensor in tensors], self._rng and self._rng.state_dict()
        try:
            return run(*inputs)
        except (OtherBranch, RuntimeError, IndexError):
            for tensor, saved in zip(tensors, before, strict=True):
                tensor.copy_(saved)
            if self._rng and drawn:
                self._rng.load_state_dict(drawn)
            raise OtherBranch from None


@contextmanager
def values_kept(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Put back the values of these tensors afterwards. One that has not changed is not written to."""
    before = [(tensor, tensor.clone()) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, saved in before:
            if not _are_alike(tensor, saved, 0.0):
                tensor.copy_(saved)


def _all_alike(replayed: list[object], real: list[object], tolerance: float) -> bool:
    return len(replayed) == len(real) and all(_are_alike(a, b, tolerance) for a, b in zip(replayed, real, strict=True))


def _are_alike(first: object, second: object, tolerance: float) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return type(first) is type(second) and first == second
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first is second or torch.equal(first, second):
        return True
    if not (first.is_floating_point() or first.is_complex()):
        return False
    margin = tolerance * float(second.detach().abs().nan_to_num(0, 0).max())
    return torch.allclose(first, second, rtol=0, atol=margin, equal_nan=True)
