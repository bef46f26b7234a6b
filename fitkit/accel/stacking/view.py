"""What a stack needs to know about one fit: its data, its tensors and its optimizer's options."""

from collections.abc import Collection
from itertools import chain
from typing import Any, cast

from torch import Tensor

from fitkit._utils.snapshot import is_expanded
from fitkit.accel.inference import FastPass
from fitkit.accel.reasons import Refusal
from fitkit.accel.sources import ReadAhead
from fitkit.accel.step import FastStep
from fitkit.data.batch import Batch, leaves, map_leaves
from fitkit.engine.evaluation import Evaluator
from fitkit.engine.loop import FitLoop
from fitkit.objectives.accumulator import MetricAccumulator

TRAINING, VALIDATION = 0, 1  # the splits
_NOT_OPTIONS = ("params", "param_names")


class View:
    """A paused fit. It holds until the fit's module or optimizer changes.

    Attributes:
        sources: The training data, and the validation data if a stack can score that.
        layouts: The structure of their batches.
        tensors: The tensors that its loss reads, apart from the batch.
        trained: The parameters that get gradients, as one list for each parameter group that has any.
        constants: The `tensors` that training does not change. They may be shared with other models.
        roles: The places in `tensors` of each group in `trained`, and of the `constants`.
        recording_key: Equal for fits that do the same operations with the same numbers, and can share a recording.
    """

    def __init__(self, loop: FitLoop, val_pass: FastPass[Any], with_gradients: Collection[Tensor]) -> None:
        self.loop, self.val_pass, self.step = loop, val_pass, cast(FastStep, loop.step)
        self.objective, self.optimizer = loop.setup.objective, loop.setup.optimizers.first
        val = val_pass and val_pass.merged_arrays()
        self.sources = [cast(ReadAhead, loop.data.train)]
        self.sources += [val] if val and not val.plain.table.has_ignored_rows else []
        self.layouts: list[Batch] = [map_leaves(bool, source.plain.table.layout) for source in self.sources]
        if loop.class_weights:
            self.layouts[TRAINING] = self.layouts[TRAINING]._replace(weight=True)
        assert self.step.cache.code is not None
        guards = self.step.cache.code.guards
        self.tensors = list(guards.tensors.values())
        groups = [[p for p in group["params"] if p in with_gradients] for group in self.optimizer.param_groups]
        self.trained = [group for group in groups if group]
        self._group_numbers = [number for number, group in enumerate(groups) if group]
        own = {*loop.setup.module.buffers(), *chain(*groups)}
        self.constants = [each for each in self.tensors if each not in own or not each.numel() or is_expanded(each)]
        places = {tensor: place for place, tensor in enumerate(self.tensors)}
        if not self.trained or not places.keys() >= {*chain(*groups)}:
            raise Refusal("the optimizer does not train the module's own parameters")
        heads = [(name, head.declared, head.spec) for name, head in self.objective.heads.by_name.items()]
        self.roles = [[places[tensor] for tensor in group] for group in (*self.trained, self.constants)]
        self.recording_key = guards.outline(), repr((heads, self.roles, self.layouts, bool(self.objective.metrics)))

    def sizes(self) -> list[list[int]]:
        """The rows in each batch of each source."""
        return [source.plain.sizes for source in self.sources]

    def data(self, split: int, count: int | None = None) -> list[Tensor]:
        """The tensors of the first `count` rows of a split, or of all its rows."""
        source, weigh = self.sources[split].plain, self.loop.class_weights
        rows = source.rows_at(slice(0, count or source.rows))
        batch = source.table.as_batch([column.take(rows, copy=False) for column in source.table.columns])
        return leaves(weigh(batch) if weigh and split == TRAINING else batch)

    def constants_and_data(self) -> list[Tensor]:
        return [*self.constants, *chain(*map(self.data, range(len(self.sources))))]

    def accumulator(self, split: int) -> MetricAccumulator:
        return cast(Evaluator, self.val_pass.plain).accumulator if split == VALIDATION else self.loop.metrics

    def form_of(self, split: int) -> str | None:
        """A key that is equal for fits whose batches can be stacked. It is `None` if there is no such source."""
        if split >= len(self.sources):
            return None
        source = self.sources[split].plain
        columns = [(column.shape[1:], column.dtype) for column in source.table.columns]
        return repr((self.layouts[split], columns, source.steps))

    def options(self) -> list[dict[str, Any]]:
        """The optimizer's options for each group in `trained`."""
        return [
            {key: value for key, value in group.items() if key not in _NOT_OPTIONS} | {"lr": float(group["lr"])}
            for group in map(self.optimizer.param_groups.__getitem__, self._group_numbers)
        ]
