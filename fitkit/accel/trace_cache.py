"""Running a pure function of a batch from its recordings, where that is safe and pays."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from fitkit.accel.guards import Change, is_dense_tensor
from fitkit.accel.masks import Masks
from fitkit.accel.purity import PureCode
from fitkit.accel.reasons import Refusal
from fitkit.accel.recorder import Recorder
from fitkit.accel.recording import OtherBranch
from fitkit.accel.replay import Replay
from fitkit.accel.rewrites import Rewrites
from fitkit.accel.threads import ThreadLimit
from fitkit.accel.unseen_reads import UnseenReads
from fitkit.accel.watch import UserCodeWatch
from fitkit.data.batch import Batch, leaves, map_leaves, map_tensors, with_leaves

FREE_RECORDINGS = 6
CALLS_PER_RECORDING = 100  # a recording costs about ten plain calls, so this bounds the time that they can waste
MOST_RECORDINGS = 32
MOST_DROPPED = 3  # recordings of a branch that turned out to be rarely taken
# Checking a replay costs a whole call, and a large call saves little, so it is recorded only after many repeats.
BYTES_PER_EARLIER_CALL = 1 << 20
# With a larger batch or set of gradients, Python's overhead is negligible, and a check would double the memory.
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
        replayed: The number of calls that a replay has served.
        refusal: The latest reason for which a call could not be replayed.
    """

    def __init__(
        self,
        function: Callable[[Batch], Any],
        inspect: Callable[[], PureCode],
        watch: UserCodeWatch,
        device: torch.device,
        masks: Masks | None = None,
        threads: ThreadLimit | None = None,
    ) -> None:
        self.function, self.inspect, self.watch, self.device, self.masks = function, inspect, watch, device, masks
        self.code: PureCode | None = None
        self.refusal: str | None = None
        self.threads = threads if device.type == "cpu" else None
        self.version = self.parameter_bytes = self.replayed = 0
        self._checked_at: int | None = None
        self._replays: dict[Hashable, Replay] = {}
        self._seen: dict[Hashable, int] = {}
        self._calls = self._recordings_made = self._dropped = 0
        self._can_record = self._is_rewritten = self._has_failed_check = False

    def is_pure(self) -> bool:
        """Whether the code is pure. The guards are checked first, if anything may have changed."""
        if self._checked_at != self.watch.runs or (self.code is not None and self.code.guards.has_drifted()):
            self._checked_at = self.watch.runs
            change = self.code.guards.check() if self.code else Change.CODE
            if change is Change.CODE:
                self._inspect()
            if change is not Change.NOTHING:
                self._forget()
        return self.code is not None

    def accepts(self, batch: Batch) -> bool:
        """Whether the cache may be called on this batch now. If not, the user's code must run the ordinary way."""
        is_known = self._checked_at == self.watch.runs and self.code is not None and not self.code.guards.close
        if (is_known or self.is_pure()) and not _holds_only_data(batch):
            self.refusal = "a batch holds something other than plain tensors"
            return False
        return self.code is not None

    def has_only_inert_replays(self) -> bool:
        """Whether every shape seen has a replay, and none of those changes state, branches or draws random numbers."""
        return len(self._replays) == len(self._seen) > 0 and all(replay.is_inert for replay in self._replays.values())

    def __call__(self, batch: Batch) -> Any:
        assert self._checked_at == self.watch.runs and self.code, "accepts must follow the user's code"
        self._calls += 1
        inputs, key = _inputs_and_key(batch)
        replay = self._replays.get(key)
        if self.threads and self.code.is_certain:
            self.threads.choose(self.parameter_bytes * (replay.input_bytes if replay else sum(map(_BYTES, inputs))))
        if replay:
            try:
                if replay.needs_check(inputs):
                    return self._check(replay, batch, inputs)
                result = replay.run(*inputs)
                self.replayed += 1
                return result
            except OtherBranch:
                if not replay.survives_a_miss():
                    self._drop(key, replay)
            except (RuntimeError, IndexError):
                if self.masks or replay.changes_state:  # otherwise the real call can say what is wrong with the batch
                    raise
            return self.real_call(batch)
        return self._record(key, batch, inputs) if self._is_worth_recording(key, inputs) else self.real_call(batch)

    def _inspect(self) -> None:
        try:
            if self.device.type not in ("cpu", "cuda"):
                raise Refusal("replays need the CPU or CUDA")
            self.code = code = self.inspect()
        except Refusal as refusal:
            self.code, self.refusal = None, str(refusal)
            return
        tensors = code.guards.tensors.values()
        self.parameter_bytes = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, nn.Parameter))
        if not code.is_certain or self.device.type != "cpu":
            self._is_rewritten = False
        elif self.masks:
            self._is_rewritten = code.has_layer(nn.Conv2d, nn.Dropout) or "dropout" in code.attributes
        else:
            self._is_rewritten = code.has_layer(nn.Conv2d) and not self._has_own_path(code)

    def _has_own_path(self, code: PureCode) -> bool:
        """Whether attention may take its fast path for eval mode, which any TorchFunctionMode would switch off."""
        return self.masks is None and code.has_layer(nn.MultiheadAttention)

    def _forget(self) -> None:
        if self._seen and self.code:
            self.refusal = "something that it reads keeps changing"
        self.version += 1
        self._replays, self._seen, self._can_record = {}, {}, not self._has_failed_check
        if self.code and self.code.reads_values and self._has_own_path(self.code):
            self._can_record = False

    def _check(self, replay: Replay, batch: Batch, inputs: list[Tensor]) -> Any:
        result = replay.check(inputs, lambda: self.real_call(batch))
        if not replay.is_sound:
            self._has_failed_check = True
            self._forget()
            self.refusal = "a replay differed from a real call"
        return result

    def _drop(self, key: Hashable, replay: Replay) -> None:
        del self._replays[key]
        self._dropped += 1
        self._can_record &= self._dropped < MOST_DROPPED
        self.refusal = str(Refusal("it branches on a value of a tensor that keeps changing", replay.first_branch))

    def real_call(
        self, batch: Batch, recorder: Recorder | None = None, function: Callable[[Batch], Any] | None = None
    ) -> Any:
        """Run the Python code itself. A `function` must call the cache's own, and add nothing but pure work."""
        code, function = self.code, function or self.function
        assert code is not None
        if not code.is_certain:
            self.watch.before_user_code()
        with ExitStack() as stack:
            refusals = [] if code.is_certain else stack.enter_context(code.watched())
            if recorder:
                stack.enter_context(recorder)
                if code.reads_values:
                    stack.enter_context(UnseenReads(recorder))
            if self._is_rewritten:
                with Rewrites(self.masks, recorder.call_each_time if recorder else lambda get: get()) as rewrites:
                    result = function(batch)
                result = map_tensors(rewrites.in_usual_layout, result)
            else:
                result = function(batch)
        if refusals:
            self.code, self.refusal = None, str(refusals[0])
        return result

    def _is_worth_recording(self, key: Hashable, inputs: list[Tensor]) -> bool:
        if key not in self._seen:
            if len(self._seen) < 10 * MOST_RECORDINGS:
                self._seen[key] = 0
            if len(self._seen) > FREE_RECORDINGS:
                self.refusal = "its batches have many different shapes"
            return False
        self._seen[key] += 1
        is_earned = self._recordings_made < FREE_RECORDINGS + self._calls // CALLS_PER_RECORDING
        has_room = len(self._replays) < MOST_RECORDINGS
        if not (self.code and self._can_record and is_earned and has_room):
            return False
        trained = [tensor for tensor in self.code.guards.tensors.values() if self.masks and tensor.requires_grad]
        if sum(tensor.nbytes for tensor in (*inputs, *trained)) > MOST_BYTES:
            self.refusal = "it is so large that a replay would save nothing"
            return False
        if self._seen[key] * BYTES_PER_EARLIER_CALL < self.parameter_bytes + sum(map(_BYTES, inputs)):
            self.refusal = "the fit is too short for a recording of this size to save time"
            return False
        return True

    def _record(self, key: Hashable, batch: Batch, inputs: list[Tensor]) -> Any:
        code = self.code
        assert code is not None
        self._recordings_made += 1
        inputs = [tensor.detach() for tensor in inputs]  # x and y may be one object now, and two later
        copies, fixed = [tensor.clone() for tensor in inputs], list(code.guards.tensors.values())
        result = self.real_call(with_leaves(batch, inputs), recorder := Recorder(inputs, fixed))
        recording = recorder.finish(result)
        if recording and self.code and code.guards.check() is Change.NOTHING:
            self._replays[key] = Replay(recording, copies, fixed, self.device, self.masks is not None, code.may_catch)
        elif self.code:
            self._can_record, self.refusal = False, recorder.refusal or "it changes a layer that outlives the call"
        return result


def _holds_only_data(tree: Any) -> bool:
    """Whether a batch is tensors that need no gradient, in containers that run no code of the user's."""
    if type(tree) is Batch and type(x := tree[0]) is Tensor and tree[2] is None:
        y = x if tree[1] is None else tree[1]
        if type(y) is Tensor:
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
    if type(x) is type(y) is type(weight) is Tensor:
        return [x, y, weight], tuple(map(_describe, batch))
    return leaves(batch), repr(map_leaves(_describe, batch))


def _describe(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype
