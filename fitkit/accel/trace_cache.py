"""Running a pure function of a batch from its recordings, where that is safe and pays."""

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from fitkit.accel.guards import Change, is_dense_tensor
from fitkit.accel.masks import Masks
from fitkit.accel.purity import PureCode
from fitkit.accel.recorder import Recorder
from fitkit.accel.replay import Replay
from fitkit.accel.rewrites import Rewrites
from fitkit.accel.threads import ThreadLimit
from fitkit.accel.watch import UserCodeWatch
from fitkit.data.batch import Batch, leaves, map_leaves, map_tensors, with_leaves

FREE_RECORDINGS = 6
CALLS_PER_RECORDING = 100  # one costs about ten plain calls, so changing shapes or settings lose little
MOST_RECORDINGS = 32
FEWEST_CALLS = 24
# With a larger batch or set of gradients, Python is no cost worth saving, and a check would hold two of each.
MOST_BYTES = 64 << 20
_BYTES = attrgetter("nbytes")


class TraceCache:
    """Keeps a replay for each shape of batch. With or without one, a call gives the same bits.

    Args:
        function: The function of a batch.
        inspect: Inspects the code that `function` runs.
        masks: Given for a training step, which returns `(result, gradients)`. The next call may overwrite
            those gradients, but never a result.
        threads: Given where a tiny call may run on one thread.

    Attributes:
        code: The latest inspection, or `None` if the code is not pure.
        version: Rises whenever the guards find a change.
    """

    def __init__(
        self,
        function: Callable[[Batch], Any],
        inspect: Callable[[], PureCode | None],
        watch: UserCodeWatch,
        device: torch.device,
        masks: Masks | None = None,
        threads: ThreadLimit | None = None,
    ) -> None:
        self.function, self.inspect, self.watch, self.device, self.masks = function, inspect, watch, device, masks
        self.code: PureCode | None = None
        self.threads = threads if device.type == "cpu" else None
        self.version = self.parameter_bytes = 0
        self._checked_at: int | None = None
        self._replays: dict[Hashable, Replay] = {}
        self._seen: set[Hashable] = set()
        self._calls = self._recordings_made = 0
        self._can_record = self._is_rewritten = self._has_failed_check = False

    def is_pure(self) -> bool:
        """Whether the code is pure. The guards are checked first, if the user's code has run."""
        if self._checked_at != self.watch.runs:
            self._checked_at = self.watch.runs
            change = self.code.guards.check() if self.code else Change.CODE
            if change is Change.CODE:
                self._inspect()
            if change is not Change.NOTHING:
                self._forget()
        return self.code is not None

    def accepts(self, batch: Batch) -> bool:
        """Whether the cache may be called on this batch now. If not, the user's code must run the ordinary way."""
        return self.is_pure() and _holds_only_data(batch)

    def expect(self, calls: int | None) -> None:
        """Say how many calls are to come in all, since a recording needs some to earn its cost."""
        self._can_record &= calls is None or calls >= FEWEST_CALLS

    def __call__(self, batch: Batch) -> Any:
        assert self._checked_at == self.watch.runs, "accepts must follow the user's code"
        self._calls += 1
        inputs, key = _inputs_and_key(batch)
        if self.threads:
            self.threads.choose(self.parameter_bytes * sum(map(_BYTES, inputs)))
        if replay := self._replays.get(key):
            if not replay.needs_check(inputs):
                return replay.run(*inputs)
            result = replay.check(inputs, lambda: self._real_call(batch))
            if not replay.is_sound:
                self._has_failed_check = True
                self._forget()
            return result
        return self._record(key, batch, inputs) if self._is_worth_recording(key, inputs) else self._real_call(batch)

    def _inspect(self) -> None:
        self.code = code = self.inspect() if self.device.type in ("cpu", "cuda") else None
        tensors = code.guards.tensors.values() if code else ()
        self.parameter_bytes = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, nn.Parameter))
        if code is None or self.device.type != "cpu":
            self._is_rewritten = False
        elif self.masks:
            self._is_rewritten = code.has_layer(nn.Conv2d, nn.Dropout) or "dropout" in code.attributes
        else:  # in eval mode, attention has a path of its own, which it leaves when it sees a rewrite
            self._is_rewritten = code.has_layer(nn.Conv2d) and not code.has_layer(nn.MultiheadAttention)

    def _forget(self) -> None:
        self.version += 1
        self._replays, self._seen, self._can_record = {}, set(), not self._has_failed_check

    def _real_call(self, batch: Batch, obtain: Callable[[Callable[[], Tensor]], Tensor] = lambda get: get()) -> Any:
        if not self._is_rewritten:
            return self.function(batch)
        with Rewrites(self.masks, obtain) as rewrites:
            result = self.function(batch)
        return map_tensors(rewrites.in_usual_layout, result)

    def _is_worth_recording(self, key: Hashable, inputs: list[Tensor]) -> bool:
        is_repeat = key in self._seen
        if len(self._seen) < 10 * MOST_RECORDINGS:
            self._seen.add(key)
        is_earned = self._recordings_made < FREE_RECORDINGS + self._calls // CALLS_PER_RECORDING
        if not (self.code and self._can_record and is_repeat and is_earned and len(self._replays) < MOST_RECORDINGS):
            return False
        trained = [tensor for tensor in self.code.guards.tensors.values() if self.masks and tensor.requires_grad]
        return sum(tensor.nbytes for tensor in (*inputs, *trained)) <= MOST_BYTES

    def _record(self, key: Hashable, batch: Batch, inputs: list[Tensor]) -> Any:
        assert self.code is not None
        self._recordings_made += 1
        inputs = [tensor.detach() for tensor in inputs]  # x and y may be one object now, and two later
        copies, fixed = [tensor.clone() for tensor in inputs], list(self.code.guards.tensors.values())
        with Recorder(inputs, fixed) as recorder:
            result = self._real_call(with_leaves(batch, inputs), recorder.call_each_time)
        recording = recorder.finish(result)
        if recording is None or self.code.guards.check() is not Change.NOTHING:
            self._can_record = False
        else:
            self._replays[key] = Replay(recording, copies, fixed, self.device, has_gradients=self.masks is not None)
        return result


def _holds_only_data(tree: Any) -> bool:
    """Whether a batch is tensors that need no gradient, in containers that run no code of the user's."""
    if type(tree) is Batch and type(x := tree[0]) is type(y := tree[1]) is Tensor and tree[2] is None:
        return not (x.requires_grad or y.requires_grad or x.is_nested) and x.layout is y.layout is torch.strided
    if type(tree) in (Batch, tuple, list, dict):
        return all(map(_holds_only_data, tree.values() if type(tree) is dict else tree))
    return tree is None or (is_dense_tensor(tree) and not tree.requires_grad)


def _inputs_and_key(batch: Batch) -> tuple[list[Tensor], Hashable]:
    """The tensors of a batch, and all about them but their values."""
    x, y, weight = batch
    if type(x) is Tensor and type(y) is Tensor and weight is None:
        return [x, y], (x.shape, x.stride(), x.dtype, y.shape, y.stride(), y.dtype)  # the usual case, on every step
    if type(x) is Tensor and y is None and weight is None:
        return [x], _describe(x)
    return leaves(batch), repr(map_leaves(_describe, batch))


def _describe(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype
