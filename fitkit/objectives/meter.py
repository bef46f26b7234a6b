"""The running state of all metrics over one pass."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor

from fitkit._utils.names import abridged
from fitkit._utils.types import StateDict, Stateful
from fitkit.data.batch import map_tensors, outline, parts_of
from fitkit.data.dist import DistContext
from fitkit.data.preprocessing.scaling import Scaler
from fitkit.objectives.head import Head
from fitkit.objectives.heads import SOLE_OUTPUT, Heads
from fitkit.objectives.joining import Pair
from fitkit.objectives.losses import Loss
from fitkit.objectives.metric_functions import FunctionTracker, PerBatch
from fitkit.objectives.metric_objects import ObjectTracker, is_torchmetric
from fitkit.objectives.metrics import Metrics
from fitkit.objectives.scores import NamedTracker


class Tracker(Stateful, Protocol):
    """One metric of one output, over a pass."""

    def reset(self) -> None:
        """Begin a new pass."""

    def update(self, output: Any, target: Any) -> None:
        """Add some rows."""

    def compute(self, dist: DistContext) -> object:
        """Return the value over the rows of all processes: a number, or a list or dict of numbers."""


class Meter:
    """Hands each metric the output that it scores.

    Attributes:
        has_own_targets: Whether `compute_loss` returns the targets. They are then used without an implied shift.
        encoders: The encoders that convert outputs and targets back to the user's units.
    """

    def __init__(self, metrics: Metrics, heads: Heads, device: torch.device) -> None:
        self.metrics, self.heads, self.encoders = metrics, heads, heads.encoders
        self._leaves_device = device.type == "mps"  # sums over many rows need float64, which Apple's GPUs lack
        self.device = torch.device("cpu") if self._leaves_device else device
        self.has_own_targets = False
        self._per_batch = [name for name, metric in metrics.items() if isinstance(metric, PerBatch)]
        self._of_any_rows = [name for name in metrics if name not in self._per_batch]
        self._trackers: dict[tuple[str, str], Tracker] = {}
        self._heads: dict[str, Head] = {}

    def reset(self) -> None:
        for tracker in self._trackers.values():
            tracker.reset()

    def update(self, batches: list[Pair], joined: list[Pair]) -> None:
        """Add some batches. `per_batch` metrics get `batches`, and the others get the same rows as `joined`."""
        for names, pairs in ((self._of_any_rows, joined), (self._per_batch, batches)):
            for pair in pairs if names else ():
                self._update(names, *(map_tensors(Tensor.cpu, pair) if self._leaves_device else pair))

    def try_out(self, pass_rows: int | None) -> None:
        """Raise if a metric function fails on the rows so far, or if `pass_rows` rows would be too large to keep."""
        for tracker in self._trackers.values():
            if isinstance(tracker, FunctionTracker):
                tracker.try_out(pass_rows)

    def compute(self, dist: DistContext) -> dict[str, float]:
        places = list(self._trackers)
        if dist.size > 1:  # a process that has had no rows must still take part
            places = list(dict.fromkeys(chain(*dist.gather(places))))
        values: dict[str, float] = {}
        for name, tracker in self.trackers(places).items():
            values |= _flattened(name, tracker.compute(dist))
        return values

    def trackers(self, places: list[tuple[str, str]] | None = None) -> dict[str, Any]:
        """Return trackers by logged name: those of the (metric, output) pairs in `places`, or else all in use."""
        return {
            self.metrics.logged_name(name, output): self._tracker(name, output)
            for name in self.metrics
            for other, output in places or self._trackers
            if other == name
        }

    def state_dict(self) -> StateDict:
        trackers = {place: tracker.state_dict() for place, tracker in self._trackers.items()}
        return {"has_own_targets": self.has_own_targets, "trackers": trackers}

    def load_state_dict(self, state: StateDict) -> None:
        self.has_own_targets = state["has_own_targets"]
        for place, saved in state["trackers"].items():
            self._tracker(*place).load_state_dict(saved)

    def _update(self, names: list[str], output: Any, target: Any) -> None:
        is_one_pair = isinstance(output, Tensor) and isinstance(target, Tensor)
        targets = {} if is_one_pair else self.heads.targets_for_metrics(target)
        scored = [name for name in targets if self.heads.sole or name in self.heads.losses]
        for name in names:
            for key in self.metrics.outputs_of(name, scored):
                pair = (output, target) if key == SOLE_OUTPUT else _part(key, output, targets or target)
                self._head(key).settle(*pair)
                if isinstance(scaler := self.encoders.get(key), Scaler):
                    pair = scaler.restore(pair[0]), scaler.restore(pair[1], are_targets=True)
                self._tracker(name, key).update(*pair)

    def _head(self, key: str) -> Head:
        if key not in self._heads:
            head = self.heads[key]
            if self.has_own_targets:
                head, declared = Head(Loss(), replace(head.declared, is_causal=False)), head.spec
                head.spec = replace(head.spec, outputs=declared.outputs, ignore_index=declared.ignore_index)
            self._heads[key] = head
        return self._heads[key]

    def _tracker(self, name: str, key: str) -> Tracker:
        if (name, key) not in self._trackers:
            metric, head, logged = self.metrics[name], self._head(key), self.metrics.logged_name(name, key)
            tracker: Tracker
            if isinstance(metric, str):
                tracker = NamedTracker(metric, head, self.device)
            elif is_torchmetric(metric):
                tracker = ObjectTracker(metric, head, self.device)
            else:
                tracker = FunctionTracker(logged, metric, head, self.device)
            self._trackers[name, key] = tracker
        return self._trackers[name, key]


def _part(key: str, output: Any, targets: Any) -> Pair:
    """Return one output with its targets, which may be a single tensor that all outputs share."""
    outputs = parts_of(output, [key])
    if key not in outputs or (isinstance(targets, Mapping) and key not in targets):
        known = abridged(targets) if isinstance(targets, Mapping) else outline(targets)
        raise ValueError(
            f"A metric scores the output {key!r}, but the module returned {outline(output)} for the targets {known}. "
            "In a dict of metrics, the key of a list names an output."
        )
    return outputs[key], targets[key] if isinstance(targets, Mapping) else targets


def _flattened(name: str, value: Any) -> dict[str, float]:
    """Flatten a list or dict of results into one logged name for each number."""
    if isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1):
        return {name: float(value)}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {column: number for key, part in parts for column, number in _flattened(f"{name}/{key}", part).items()}
