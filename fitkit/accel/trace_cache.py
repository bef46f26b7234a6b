"""Running a function of a batch from its recording, where that is safe and pays."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fitkit.accel.codegen import as_function
from fitkit.accel.cuda_graph import CudaGraph, can_be_graph
from fitkit.accel.masks import Masks
from fitkit.accel.passes import optimize
from fitkit.accel.purity import Guards
from fitkit.accel.recorder import Recorder
from fitkit.accel.recording import values_in
from fitkit.accel.rewrites import Rewrites
from fitkit.data.batch import Batch, leaves, map_leaves, map_tensors, with_leaves
from fitkit.engine.setup import TrainSetup

FREE_RECORDINGS = 6
CALLS_PER_RECORDING = 100  # one costs about ten plain calls, so changing shapes or settings lose little
MOST_RECORDINGS = 32
FEWEST_CALLS = 24


class TraceCache:
    """A recording is only a cache: with or without one, a call gives the same bits.

    With `masks` the function is a training step, and returns `(result, gradients)`. The next call may
    overwrite those gradients, but never a result.
    """

    def __init__(
        self,
        function: Callable[[Batch], Any],
        module: nn.Module,
        device: torch.device,
        *,
        allowed: bool,
        loss: Any = None,
        watched: Iterable[dict[str, Any]] = (),
        masks: Masks | None = None,
    ) -> None:
        self.function, self.module, self.device = function, module, device
        self.loss, self.watched, self.masks = loss, watched, masks
        is_debugged = torch.is_anomaly_enabled() or torch.is_inference_mode_enabled()
        is_tried = device.type in ("cpu", "cuda")
        self.allowed = allowed and is_tried and not is_debugged and not torch.is_autocast_enabled(device.type)
        self.is_safe = self._can_record = False
        self.guards: Guards | None = None
        self._calls = self._recordings_made = 0

    @classmethod
    def for_loss(
        cls, function: Callable[[Batch], Any], setup: TrainSetup, *, allowed: bool, **options: Any
    ) -> "TraceCache":
        return cls(
            function,
            setup.module,
            setup.device,
            allowed=allowed and setup.options.fast and setup.own_compute_loss is None,
            loss=setup.loss.function,
            watched=(vars(setup.loss), setup.settings.rules),
            **options,
        )

    def refresh(self) -> bool:
        """Call this whenever the user's code may have changed the module. Says whether it had."""
        if not self.allowed or (self.guards and self.guards.is_current()):
            return False
        self.guards = guards = Guards(self.module, self.loss, self.watched)
        self.is_safe = self._can_record = guards.is_pure
        self._recordings: dict[Hashable, Callable[..., Any]] = {}
        self._seen: set[Hashable] = set()

        def has(kind: Any) -> bool:
            return any(isinstance(layer, kind) for layer in guards.layers)

        if self.masks:
            gains = has((nn.Conv2d, nn.Dropout)) or guards.mentions("dropout")
        else:  # in eval mode, attention has a path of its own, which it leaves when it sees a rewrite
            gains = has(nn.Conv2d) and not has(nn.MultiheadAttention)
        self._is_rewritten = gains and self.device.type == "cpu"
        return True

    def expect(self, calls: int | None) -> None:
        """Say how many calls are to come in all, since a recording needs some to earn its cost."""
        self._can_record &= calls is None or calls >= FEWEST_CALLS

    def __call__(self, batch: Batch) -> Any:
        if not self.is_safe:
            return self.function(batch)
        self._calls += 1
        x, y, weight = batch
        if type(x) is Tensor and type(y) is Tensor and weight is None:
            inputs = [x, y]
            key: Hashable = x.shape, x.stride(), x.dtype, y.shape, y.stride(), y.dtype, x.requires_grad
        else:
            inputs = leaves(batch)
            if not all(type(leaf) is Tensor for leaf in inputs):
                return self.function(batch)
            key = (
                _describe(x)
                if y is None and weight is None and type(x) is Tensor
                else repr(map_leaves(_describe, batch))
            )
        if replay := self._recordings.get(key):
            return replay(*inputs)
        if self._is_worth_recording(key) and not any(tensor.requires_grad for tensor in inputs):
            return self._record(key, batch, inputs)
        return self._run(batch, lambda supply: supply())

    def _run(self, batch: Batch, obtain: Callable[[Callable[[], Tensor]], Tensor]) -> Any:
        if not self._is_rewritten:
            return self.function(batch)
        with Rewrites(self.masks, obtain) as rewrites:
            result = self.function(batch)
        return map_tensors(rewrites.as_seen, result)

    def _is_worth_recording(self, key: Hashable) -> bool:
        is_repeat = key in self._seen
        if len(self._seen) < 10 * MOST_RECORDINGS:
            self._seen.add(key)
        is_earned = self._recordings_made < FREE_RECORDINGS + self._calls // CALLS_PER_RECORDING
        return self._can_record and is_repeat and is_earned and len(self._recordings) < MOST_RECORDINGS

    def _record(self, key: Hashable, batch: Batch, inputs: list[Tensor]) -> Any:
        assert self.guards is not None
        self._recordings_made += 1
        inputs = [tensor.detach() for tensor in inputs]  # x and y may be one object now, and two later
        recorder = Recorder(inputs, self.guards.tensors)
        with recorder:
            result = self._run(with_leaves(batch, inputs), recorder.call_each_time)
        recording = recorder.finish(result)
        if recording is None or not self.guards.is_current():
            self._can_record = False
            return result
        optimize(recording, values_in(recording.output[0] if self.masks else recording.output))
        replay = as_function(recording)
        if self.device.type == "cuda" and can_be_graph(recording, self.device):
            replay = CudaGraph(replay, self.device, has_gradients=self.masks is not None)
        self._recordings[key] = replay
        return result


def _describe(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
