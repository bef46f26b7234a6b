"""Means over a pass, worked out many batches at a time so that no step waits for the device."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor

from fitkit._utils.rng import RNGState
from fitkit._utils.types import StateDict
from fitkit.data.batch import Batch, leaves, map_tensors, target_of, with_leaves
from fitkit.data.dist import DistContext
from fitkit.objectives.forward import Result
from fitkit.objectives.losses import Count
from fitkit.objectives.metrics import Meter
from fitkit.objectives.objective import Objective
from fitkit.objectives.scores import quotient

MOST_BATCHES = 256
MOST_ELEMENTS = 1 << 19


class MetricAccumulator:
    """Collects each batch's loss and output, and gives the means of the loss and the metrics over a pass."""

    def __init__(
        self,
        objective: Objective,
        device: torch.device,
        dist: DistContext,
        before_user_code: Callable[[], None],
        with_metrics: bool = True,
    ) -> None:
        self.loss, self.device, self.dist, self.before_user_code = objective.loss, device, dist, before_user_code
        metrics = objective.metrics if with_metrics else {}
        self.meter = Meter(metrics, objective.loss, device)
        self._runs_user_code = not all(isinstance(metric, str) for metric in metrics.values())
        self._room = 0
        self.reset()

    def reset(self) -> None:
        self.meter.reset()
        self._pending: list[tuple[Result, Any, Count]] = []
        self._stacks: dict[str, list[tuple[Tensor, Any]]] = {}  # each batch's value, and its count

    def add(self, result: Result, batch: Batch) -> None:
        if len(self._pending) >= self._room:
            self._flush()
            elements = sum(leaf.numel() for leaf in leaves(result) if isinstance(leaf, Tensor))
            self._room = min(MOST_BATCHES, MOST_ELEMENTS // elements)
        target = target_of(batch) if self.meter.metrics else None
        self._pending.append((result, target, self.loss.count(batch)))

    def check_metrics(self, result: Result, batch: Batch) -> None:
        """Try the metrics on the first batch, so that one that does not fit fails before any update."""
        if (
            self.meter.metrics
            and target_of(batch) is None
            and any(isinstance(m, str) for m in self.meter.metrics.values())
        ):
            raise ValueError("Metrics need targets, but the data has inputs only. Pass (X, y).")
        self._update_metrics([(result.get("output"), target_of(batch))])
        self.meter.reset()

    def means(self) -> dict[str, float]:
        """The means so far, over every process."""
        self._flush()
        sums: dict[str, tuple[float, float]] = {}
        for part in self.dist.gather({name: self._sums(name) for name in self._stacks}):
            for name, (total, count) in part.items():
                so_far = sums.get(name, (0.0, 0.0))
                sums[name] = so_far[0] + total, so_far[1] + count
        if not sums or sums["loss"][1] == 0:
            raise ValueError("The data is empty: a pass gave no rows, or only ignored labels and zero weights.")
        means = {name: quotient(*pair) for name, pair in sums.items()}
        with self._calling_metrics():
            return {"loss": means.pop("loss"), **self.meter.compute(self.dist), **means}

    def state_dict(self) -> StateDict:
        if not (self._pending or self._stacks):
            return {"room": self._room}
        # Copies, because a view would be saved with all of its block.
        own = map_tensors(lambda t: t.to("cpu", copy=True), {"pending": self._pending, "stacks": self._stacks})
        return {**own, "room": self._room, "meter": self.meter.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self._room = state["room"]
        if "meter" in state:
            self._pending, self._stacks = map_tensors(lambda t: t.to(self.device), (state["pending"], state["stacks"]))
            self.meter.load_state_dict(state["meter"])

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        results, targets, counts = zip(*pending, strict=True)
        for name in dict.fromkeys(chain.from_iterable(results)):
            if name != "output":
                values = [result[name] for result in results if name in result]
                sizes = [count for result, count in zip(results, counts, strict=True) if name in result]
                stacked = torch.stack(sizes) if set(map(type, sizes)) == {Tensor} else sizes
                self._stacks.setdefault(name, []).append((torch.stack(values), stacked))
        self._update_metrics([(result.get("output"), target) for result, target in zip(results, targets, strict=True)])

    def _sums(self, name: str) -> tuple[float, float]:
        values: list[float] = []
        counts: list[float] = []
        for stack, sizes in self._stacks[name]:
            values += stack.tolist()
            counts += sizes.tolist() if isinstance(sizes, Tensor) else map(float, sizes)
        is_sum = name == "loss" and self.loss.reduction == "sum"
        return sum(values if is_sum else map(operator.mul, values, counts)), sum(counts)

    def _update_metrics(self, pairs: list[tuple[Any, Any]]) -> None:
        if not (self.meter.metrics and pairs):
            return
        with self._calling_metrics():
            for _, alike in groupby(pairs, key=_trailing_shapes):
                self.meter.update(*_joined(list(alike)))

    def _calling_metrics(self) -> AbstractContextManager[None]:
        """A metric of the user's may do anything, but must not change what training draws."""
        if not self._runs_user_code:
            return nullcontext()
        self.before_user_code()
        return RNGState(self.device).kept()


def _trailing_shapes(pair: tuple[Any, Any]) -> object:
    """Equal for the batches that can be joined row after row."""
    output, target = pair
    if type(output) is type(target) is Tensor and (shape := tuple(output.shape)) and (labels := tuple(target.shape)):
        return shape[1:], labels[1:], target.dtype
    parts = leaves(pair)
    if all(isinstance(part, Tensor) and part.ndim and len(part) == len(parts[0]) for part in parts):
        return [part.shape[1:] for part in parts]
    return object()


def _joined(pairs: list[tuple[Any, Any]]) -> Any:
    if type(pairs[0][0]) is type(pairs[0][1]) is Tensor:
        return [_widened(torch.cat(column) if len(pairs) > 1 else column[0]) for column in zip(*pairs, strict=True)]
    if len(pairs) == 1:
        return map_tensors(_widened, pairs[0])
    columns = zip(*map(leaves, pairs), strict=True)
    return with_leaves(pairs[0], [_widened(torch.cat(column)) for column in columns])


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values
