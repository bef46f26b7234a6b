"""Several fitted models that predict as one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from fitkit._utils.checks import number
from fitkit._utils.rng import RNGState
from fitkit._utils.types import do_nothing
from fitkit.data.batch import Batch, leaves, map_leaves, map_tensors, with_leaves
from fitkit.data.dist import SINGLE_PROCESS
from fitkit.data.forms import BatchSize, Data, check_repeatable
from fitkit.data.predictions import Predictions
from fitkit.data.rows import Collate
from fitkit.model import Model
from fitkit.objectives import readout
from fitkit.objectives.accumulator import MetricAccumulator
from fitkit.objectives.heads import Heads
from fitkit.row_scores import RowScores


class Ensemble:
    """The mean of some models, each of which preprocesses the data in its own way.

    Attributes:
        models: The members.
    """

    def __init__(self, models: Sequence[Model]) -> None:
        self.models = list(models)
        if any(model.classes != self.classes for model in self.models):
            raise ValueError("The folds saw different classes. Name them all in build: model.classes = [...].")

    @property
    def classes(self) -> list[str] | dict[str, list[str]] | None:
        """The text labels, as in `Model.classes`."""
        return self.models[0].classes

    def predict(
        self, x: Data, *, batch_size: BatchSize = None, collate_fn: Collate | None = None, check_finite: bool = True
    ) -> Predictions:
        """The mean of the models' raw outputs."""
        options: Any = {"batch_size": batch_size, "collate_fn": collate_fn, "check_finite": check_finite}
        return self._mean(x, partial(Model.predict, x=x, **options))

    def predict_proba(
        self, x: Data, *, batch_size: BatchSize = None, collate_fn: Collate | None = None, check_finite: bool = True
    ) -> Predictions:
        """The mean of the models' probabilities."""
        options: Any = {"batch_size": batch_size, "collate_fn": collate_fn, "check_finite": check_finite}
        return self._mean(x, partial(Model.predict_proba, x=x, **options))

    def predict_classes(
        self,
        x: Data,
        *,
        threshold: float | None = None,
        batch_size: BatchSize = None,
        collate_fn: Collate | None = None,
        check_finite: bool = True,
    ) -> Predictions:
        """The classes by the mean of the probabilities, as `Model.predict_classes` gives them."""
        if threshold is not None:
            threshold = number("threshold", threshold, below=1, positive=True)
        mean = self.predict_proba(x, batch_size=batch_size, collate_fn=collate_fn, check_finite=check_finite)
        heads = _heads(self.models[0])
        chosen = readout.classes(heads, threshold, readout.outputs_for(heads, map_leaves(torch.as_tensor, mean)))
        return readout.as_text(
            heads, map_tensors(torch.Tensor.numpy, chosen) if isinstance(leaves(mean)[0], np.ndarray) else chosen
        )

    def evaluate(
        self, data: Data, *, batch_size: BatchSize = None, collate_fn: Collate | None = None, check_finite: bool = True
    ) -> dict[str, float]:
        """The loss and metrics of the mean prediction. Rows that the models trained on would flatter it."""
        check_repeatable("data", data)
        options: Any = {"batch_size": batch_size, "collate_fn": collate_fn, "check_finite": check_finite}
        first, device = self.models[0], self.models[0].device
        scores = scores_of(first, data, options, True)
        objective, heads = scores.objective, _heads(first)
        if objective.custom_loss or any(loss.function is None for loss in heads.losses.values()):
            raise ValueError(
                "The mean of several models has no loss of its own where compute_loss or the module works that out. "
                "Score its predictions yourself, or evaluate each of result.models."
            )

        def averaged_form(model: Model) -> list[Any]:
            own = scores if model is first else scores_of(model, data, options, True)
            outputs = (batch.x for batch in own.batches)
            return [
                readout.in_users_units(_heads(model), readout.for_averaging(_heads(model), each)) for each in outputs
            ]

        accumulator = MetricAccumulator(objective, device, SINGLE_PROCESS, do_nothing)
        with torch.no_grad():
            for mean, batch in zip(self._mean(data, averaged_form), scores.batches, strict=True):
                output = readout.outputs_for(heads, readout.in_models_units(heads, mean))
                output = with_leaves(
                    output, [a.to(device, b.dtype) for a, b in zip(leaves(output), leaves(batch.x), strict=True)]
                )
                on_device = map_tensors(lambda part: part.to(device), Batch(None, batch.y, batch.weight))
                accumulator.add(objective.score_output(output, on_device), on_device)
        return accumulator.means()

    def _mean(self, data: Data, predict: Callable[[Model], Any]) -> Any:
        check_repeatable("The data", data)
        first = predict(self.models[0])
        sums = leaves(first)
        for model in self.models[1:]:
            sums = [total + part for total, part in zip(sums, leaves(predict(model)), strict=True)]
        return with_leaves(first, [total / len(self.models) for total in sums])


def scores_of(model: Model, data: Any, reading: Mapping[str, Any], keep_outputs: bool) -> RowScores:
    """Under one seed for all fits, so that even a shuffled loader gives its rows in one order."""
    with RNGState(model.device, getattr(data, "generator", None)).seeded(0):
        return model.evaluate_rows(data, keep_outputs=keep_outputs, **reading)


def _heads(model: Model) -> Heads:
    return model.train_setup.objective.heads
