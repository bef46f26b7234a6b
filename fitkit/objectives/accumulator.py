"""Averages the loss and metrics over a pass, many batches at a time, so that no step waits for the device."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fitkit._utils.rng import RNGState
from fitkit._utils.types import StateDict
from fitkit.data.batch import Batch, leaves, map_tensors, target_of
from fitkit.data.dist import DistContext
from fitkit.objectives.forward import NOT_LOGGED, Result
from fitkit.objectives.joining import Pair, joined_runs
from fitkit.objectives.meter import Meter
from fitkit.objectives.objective import Counts, Objective
from fitkit.objectives.scores import quotient

MOST_BATCHES = 256
MOST_ELEMENTS = 1 << 19
MANY_PARAMETERS = 1 << 19
_NO_CONTEXT = nullcontext()


class Totals(NamedTuple):
    """The results of a pass that ran elsewhere. It holds the metrics' `scores`, or a `pair` to compute them from."""

    values: dict[str, list[float]]  # one entry for each batch, as in `counts`
    counts: list[float] | dict[str, list[float]]
    pair: Pair | None
    scores: dict[str, float]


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
        self.objective, self.device, self.dist, self.before_user_code = objective, device, dist, before_user_code
        self.meter = Meter(objective.metrics, objective.heads, device) if with_metrics and objective.metrics else None
        self.runs_user_code = not all(isinstance(metric, str) for metric in objective.metrics.values())
        self._room, self._adds_heads = 0, False
        # Small tensors that outlive their step fragment the CPU's heap, so a large model keeps none pending.
        sizes = (parameter.numel() for parameter in objective.module.parameters() if not is_lazy(parameter))
        self._is_large_on_cpu = device.type == "cpu" and sum(sizes) > MANY_PARAMETERS
        self.reset()

    def reset(self) -> None:
        if self.meter:
            self.meter.reset()
        self._scores: dict[str, float] = {}
        self._pending: list[tuple[Result, Any, Counts]] = []
        self._stacks: dict[str, list[tuple[Any, Any]]] = {}  # each batch's value, and its count

    def add(self, result: Result, batch: Batch) -> None:
        if len(self._pending) >= self._room and not self._is_large_on_cpu:
            self._flush()
            elements = sum(leaf.numel() for leaf in leaves(result) if isinstance(leaf, Tensor))
            self._room = min(MOST_BATCHES, MOST_ELEMENTS // elements)
        self._pending.append((result, target_of(batch) if self.meter else None, self.objective.count(batch, result)))
        if self._is_large_on_cpu:
            self._flush()

    def add_totals(self, totals: Totals) -> None:
        """Add the remaining batches of a pass at once, instead of calling `add` for each."""
        self._flush()
        values, counts, pair, self._scores = totals
        for name, each in values.items():
            self._keep(name, each, counts)
        if self.meter and pair:
            with self._calling_metrics():
                self.meter.update([pair], joined_runs([pair]))

    def check_metrics(self, result: Result, batch: Batch, pass_rows: int | None) -> None:
        """Try the metrics on the first batch, so that one that does not fit fails before any work is done."""
        for name in result.keys() - {*NOT_LOGGED}:
            if name in self.objective.metrics or name.startswith("val_"):
                raise ValueError(f"compute_loss logs {name!r}, which is taken by a metric or by validation. Rename it.")
        if self.meter:
            self._update_metrics([result], [target_of(batch)])
            with self._calling_metrics():
                self.meter.try_out(pass_rows)
            self.meter.reset()

    def means(self) -> dict[str, float]:
        """Return the means so far, over all processes."""
        self._flush()
        sums = {name: self._sums(name) for name in self._stacks}
        if self.dist.size > 1:
            parts = self.dist.gather(sums)
            sums = {}
            for name, (total, count) in chain.from_iterable(part.items() for part in parts):
                so_far = sums.get(name, (0.0, 0.0))
                sums[name] = so_far[0] + total, so_far[1] + count
        if not sums or sums["loss"][1] == 0:
            raise ValueError("The data is empty: a pass gave no rows, or only ignored labels and zero weights.")
        means = {name: quotient(*pair) for name, pair in sums.items()}
        losses = {"loss": means.pop("loss")}
        if means:
            losses |= {name: means.pop(name) for name in sums if name.startswith("loss/")}
        if len(losses) > 1 and any(self.dist.gather(self._adds_heads)):
            counted = [name for name in losses if name != "loss" and sums[name][1]]
            losses["loss"] = sum(self.objective.weight_of(name) * losses[name] for name in counted)
        if self._scores or not self.meter:
            return losses | self._scores | means
        with self._calling_metrics():
            return losses | self.meter.compute(self.dist) | means

    def state_dict(self) -> StateDict:
        if not (self._pending or self._stacks):
            return {"room": self._room}
        # The tensors are copied, because saving a view would save its whole storage.
        own = {"pending": self._pending, "stacks": self._stacks, "meter": self.meter and self.meter.state_dict()}
        return {**map_tensors(lambda tensor: tensor.to("cpu", copy=True), own), "room": self._room}

    def load_state_dict(self, state: StateDict) -> None:
        self._room = state["room"]
        if "pending" in state:
            self._pending, self._stacks = map_tensors(lambda t: t.to(self.device), (state["pending"], state["stacks"]))
            if self.meter:
                self.meter.load_state_dict(state["meter"])

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        results, targets, counts = zip(*pending, strict=True)
        for name in dict.fromkeys(chain.from_iterable(results)):
            if name not in NOT_LOGGED:
                values = [result[name] for result in results if name in result]
                sizes: Any = [count for result, count in zip(results, counts, strict=True) if name in result]
                if isinstance(sizes[0], dict):
                    sizes = {head: [count.get(head, 0) for count in sizes] for head in dict.fromkeys(chain(*sizes))}
                stack = [values[0].item()] if len(values) == 1 and values[0].is_cpu else torch.stack(values)
                self._keep(name, stack, sizes)
        if self.meter:
            self._update_metrics(results, targets)

    def _keep(self, name: str, values: Any, counts: Any) -> None:
        """Store the values that some batches logged under `name`, with the counts of those batches."""
        if isinstance(counts, dict):  # each head has its own counts, and any other name uses their sum
            self._adds_heads = True
            counts = counts.get(name) or list(map(sum, zip(*counts.values(), strict=True)))
        if type(counts[0]) is Tensor and set(map(type, counts)) == {Tensor}:
            counts = torch.stack(counts).tolist() if self._is_large_on_cpu else torch.stack(counts)
        self._stacks.setdefault(name, []).append((values, counts))

    def _sums(self, name: str) -> tuple[float, float]:
        values: list[float] = []
        counts: list[float] = []
        for stack, sizes in self._stacks[name]:
            values += stack.tolist() if isinstance(stack, Tensor) else stack
            counts += sizes.tolist() if isinstance(sizes, Tensor) else map(float, sizes)
        if self.objective.is_summed(name):
            return sum(values), sum(counts)
        # Batches with a count of 0 are skipped, because their mean may be NaN.
        return sum(compress(map(operator.mul, values, counts), counts)), sum(counts)

    def _update_metrics(self, results: Any, targets: Any) -> None:
        assert self.meter is not None
        self.meter.has_own_targets |= "target" in results[0]
        pairs = [
            (result["output"], result.get("target", target)) for result, target in zip(results, targets, strict=True)
        ]
        with self._calling_metrics():
            self.meter.update(pairs, joined_runs(pairs))

    def _calling_metrics(self) -> AbstractContextManager[None]:
        """Return a context that keeps the user's metrics from changing the random numbers that training draws."""
        if not (self.meter and self.runs_user_code):
            return _NO_CONTEXT
        self.before_user_code()
        return RNGState(self.device).kept()
