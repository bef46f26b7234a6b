"""An evaluation that keeps what each row added, so that its scores can be paired and resampled."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fitkit.config.train_setup import TrainSetup
from fitkit.data.batch import Batch, count_rows, leaves, map_tensors, target_of, with_leaves
from fitkit.data.dist import SINGLE_PROCESS
from fitkit.data.preprocessing.scaling import Scaler
from fitkit.data.source import Source
from fitkit.engine.evaluation import Compute, Evaluator, results_of
from fitkit.objectives.constant import constant_loss
from fitkit.objectives.forward import Result
from fitkit.objectives.joining import Pair, joined_runs
from fitkit.objectives.meter import Meter
from fitkit.objectives.objective import Objective
from fitkit.objectives.readout import in_users_units

MOST_ELEMENTS = 1 << 24  # of the outputs that are kept although no metric needs them
Floats = NDArray[np.float64]


@dataclass
class RowScores:
    """What `Model.evaluate_rows` found.

    Attributes:
        means: What `evaluate` gives.
        totals: The summed loss of each row, with a column for each output. A loss that gives only the mean of a batch
            is shared out evenly among that batch's rows.
        counts: What each of those weighs in the mean.
        units: A number for each row, which rows share if they were scored only together.
    """

    objective: Objective = field(repr=False)
    means: dict[str, float]
    totals: Floats = field(repr=False)
    counts: Floats = field(repr=False)
    units: NDArray[np.int64] = field(repr=False)
    batches: list[Batch] = field(repr=False)  # each with its outputs in the place of its inputs, if they were kept
    sizes: list[int] = field(repr=False)

    @property
    def losses(self) -> Floats:
        """The mean loss of each row, or 0 for one that has no label."""
        return np.asarray((self.totals / np.where(self.counts > 0, self.counts, 1)).sum(axis=1))

    @property
    def loss_identity(self) -> object:
        """Equal for two models whose losses are on one scale."""
        objective = self.objective
        scaled = [name for name, encoder in objective.heads.encoders.items() if isinstance(encoder, Scaler)]
        return objective.name, objective.loss_options(), scaled, getattr(objective.custom_loss, "__qualname__", None)

    def constant_loss(self, output_name: str | None = None) -> float | None:
        """The loss of the best constant prediction, where that can be computed: for one output, or in total."""
        whole = as_one(self.batches, self.sizes)
        if whole is None or self.objective.custom_loss:
            return None
        device = next(iter(self.objective.parameters().values())).device
        output, target, weight = map_tensors(lambda part: part.to(device), whole)
        losses = [
            (1.0 if output_name else head.declared.weight, constant_loss(head, Batch(None, part, weight), of_head))
            for head, of_head, part in self.objective.by_head(output, target)
            if isinstance(of_head, Tensor)
            and (not output_name or head is self.objective.heads.by_name.get(output_name))
        ]
        known = [factor * loss for factor, loss in losses if loss is not None]
        return sum(known) if known and len(known) == len(losses) else None


class RowEvaluator(Evaluator):
    """A pass that leaves its `RowScores` in `scores`."""

    def __init__(self, setup: TrainSetup, source: Source, keep_outputs: bool) -> None:
        super().__init__(setup, source, None)
        self.compute, self.keep_outputs = partial(setup.compute, with_output=True), keep_outputs
        self.scores: RowScores | None = None

    def run(self, source: Source, compute: Compute) -> dict[str, float]:
        objective, elements, is_counted = self.setup.objective, 0, True
        shares, kept, sizes, units = [], [], [], []

        def batches() -> Any:
            nonlocal is_counted
            for batch, is_counted in source.read():  # noqa: B007
                yield batch

        for batch, result in results_of(compute, batches()):
            if is_counted:
                self.accumulator.add(result, batch)
            sizes.append(rows := count_rows(batch))
            by_row = objective.by_row(result.get("output"), batch)
            units.append(np.arange(rows) if by_row is not None else np.zeros(rows, dtype=np.int64))
            shares.append(_shared_out(objective, result, batch, is_counted) if by_row is None else by_row)
            scored = Batch(result.get("output"), result.get("target", target_of(batch)), batch.weight)
            elements += sum(part.numel() for part in leaves(scored) if isinstance(part, Tensor))
            kept.append(map_tensors(lambda part: part.to("cpu", copy=True), scored))
            if elements > MOST_ELEMENTS and not self.keep_outputs:
                kept.clear()
        objective.check_seen_targets()
        totals, counts = torch.cat(shares, dim=1).cpu().double().numpy()
        numbers = np.concatenate(units) + np.repeat(np.cumsum([0, *sizes[:-1]]), sizes)
        self.scores = RowScores(objective, self.accumulator.means(), totals, counts, numbers, kept, sizes)
        return self.scores.means


class Pool:
    """The outputs of one or more models on different rows, whose metrics are taken over a choice of those rows.

    Attributes:
        is_by_row: False where outputs differ in shape from batch to batch, so that only whole batches can be chosen.
    """

    def __init__(self, scores: Sequence[RowScores]) -> None:
        objective = scores[0].objective
        self._meter = Meter(objective.metrics, objective.heads, torch.device("cpu"))
        self._meter.encoders = {}  # each model has units of its own, so these are the user's already
        self._batches = [
            Batch(in_users_units(each.objective.heads, x), in_users_units(each.objective.heads, y, are_targets=True))
            for each in scores
            for x, y, _ in each.batches
        ]
        self.sizes = [size for each in scores for size in each.sizes]
        self._whole = as_one(self._batches, self.sizes)
        self.is_by_row = self._whole is not None

    def metrics(self, times: NDArray[np.int64] | None = None) -> dict[str, float]:
        """With each row counted so many `times`, or once."""
        times = np.ones(sum(self.sizes), dtype=np.int64) if times is None else times
        pairs: list[Pair]
        if self._whole is not None:
            rows = torch.from_numpy(np.repeat(np.arange(len(times)), times))
            pairs = [map_tensors(lambda part: part[rows], self._whole[:2])]
        else:
            chosen = np.repeat(np.arange(len(self.sizes)), times[np.cumsum([0, *self.sizes[:-1]])])
            pairs = [self._batches[place][:2] for place in chosen]
        self._meter.reset()
        with torch.no_grad():
            self._meter.update(pairs, joined_runs(pairs))
            return self._meter.compute(SINGLE_PROCESS)


def as_one(batches: list[Batch], sizes: list[int]) -> Batch | None:
    """The batches joined, if each of their parts is a tensor with one entry of one shape for each row."""
    if not batches or batches[0].x is None:
        return None
    columns = list(zip(*map(leaves, batches), strict=True))
    for column in columns:
        is_by_row = all(
            isinstance(part, Tensor) and part.shape[:1] == (n,) for part, n in zip(column, sizes, strict=True)
        )
        if not is_by_row or len({part.shape[1:] for part in column}) > 1:
            return None
    return with_leaves(batches[0], map(torch.cat, columns))  # type: ignore[no-any-return]


def _shared_out(objective: Objective, result: Result, batch: Batch, is_counted: bool) -> Tensor:
    counts, rows = objective.count(batch, result), count_rows(batch)
    shares = []
    for name, count in counts.items() if isinstance(counts, dict) else [("loss", counts)]:
        count = float(count) * is_counted
        total = float(result[name]) * (1 if objective.is_summed(name) else count) if count else 0.0
        shares.append([total * objective.weight_of(name) / rows, count / rows])
    return torch.tensor(shares, dtype=torch.float64).T[:, None].expand(-1, rows, -1)
