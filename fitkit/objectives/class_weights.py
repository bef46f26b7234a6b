"""Turns `class_weight` into a weight for each row, time step or pixel of the training batches."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from fitkit._utils.checks import number, whole_number
from fitkit._utils.modes import Modes
from fitkit._utils.names import abridged
from fitkit._utils.rng import RNGState
from fitkit.data.batch import Batch, target_of
from fitkit.data.fit_data import FitData
from fitkit.data.preprocessing.labels import LabelEncoder
from fitkit.objectives.heads import SOLE_OUTPUT
from fitkit.objectives.objective import Objective
from fitkit.objectives.outputs import OutputSpec
from fitkit.objectives.weights import spread

ClassWeightSpec: TypeAlias = Mapping[int, float] | Mapping[str, float] | Literal["balanced"]


class ClassWeights:
    """Gives each item of a training batch the weight of its class. A class that is not listed has weight 1."""

    def __init__(self, spec: ClassWeightSpec, data: FitData, objective: Objective) -> None:
        if objective.heads.sole is None:
            raise ValueError(
                "class_weight is for a model with one loss. With several, give the weights to the loss of their "
                "output, as in torch.nn.CrossEntropyLoss(weight=torch.tensor([1.0, 9.0]))."
            )
        self.objective, self.head, self.device = objective, objective.heads.sole, data.schema.device
        if self.head.loss.kind == "values":
            raise ValueError(
                f"class_weight needs a classification loss, got {self.head.loss.name}. For regression, give each row "
                "a weight: fit(fitkit.Batch(X, y, weight))."
            )
        self._has_seen_output = False
        if isinstance(spec, str) and spec == "balanced":
            with RNGState(self.device, data.train.generator).kept():
                spec = self._balanced(data)
        if not isinstance(spec, Mapping) or not spec:
            raise ValueError(f"class_weight must be 'balanced' or a mapping such as {{1: 5.0}}, got {spec!r}.")
        if isinstance(encoder := objective.heads.encoders.get(SOLE_OUTPUT), LabelEncoder):
            if unknown := [label for label in spec if isinstance(label, str) and label not in encoder.classes]:
                raise ValueError(f"class_weight names {unknown[0]!r}, but the classes are {abridged(encoder.classes)}.")
            spec = {encoder.classes.index(k) if isinstance(k, str) else k: weight for k, weight in spec.items()}
        self.weights = {
            whole_number("A class in class_weight", label, least=0): number("A class weight", weight)
            for label, weight in spec.items()
        }
        table = [self.weights.get(label, 1.0) for label in range(max(self.weights) + 2)]
        self.table = torch.tensor(table, dtype=data.schema.target_dtype, device=self.device)

    def __call__(self, batch: Batch) -> Batch:
        target = target_of(batch)
        if not _has_one_label_per_row(target):
            self._inspect_output(batch)
        weight = self.table[self._labels(target).clamp(0, len(self.table) - 1)]
        if batch.weight is not None:
            weight = weight * spread(batch.weight, weight)
        return batch._replace(weight=weight)

    def check_classes(self) -> None:
        """Call this once the first output has shown how many classes there are."""
        spec = self.head.spec
        classes = 2 if spec.kind == "binary" else spec.class_count
        if classes and max(self.weights) >= classes:
            raise ValueError(f"class_weight names class {max(self.weights)}, but classes run from 0 to {classes - 1}.")

    def _inspect_output(self, batch: Batch) -> None:
        """Call the module once. Its output shows whether the targets are one-hot, and along which axis."""
        if not self._has_seen_output and self.head.spec.ndim is None and isinstance(target_of(batch), Tensor):
            with Modes(self.objective.module).kept(training=False), torch.no_grad(), RNGState(self.device).kept():
                self.objective.compute(batch._replace(weight=None))
        self._has_seen_output = True

    def _labels(self, target: Any) -> Tensor:
        """Return the class of each item, or a negative number for an item without a label."""
        spec = self.head.spec
        if not isinstance(target, Tensor) or (spec.kind == "binary" and target.ndim == 2 and target.shape[1] > 1):
            raise ValueError(
                "class_weight needs one tensor of targets with one class each. For several labels per row, "
                "use torch.nn.BCEWithLogitsLoss(pos_weight=...)."
            )
        if _has_one_label_per_row(target):
            target = target.flatten()
        elif spec.kind == "classes":
            target = spec.unshifted(target)
            if target.is_floating_point():
                return _likeliest(spec, target)
        elif spec.kind is None and target.is_floating_point():  # compute_loss did not return its output
            return _likeliest(replace(spec, kind="classes"), target)
        labels: Tensor = target.round() if target.is_floating_point() else target
        return labels.long()

    def _balanced(self, data: FitData) -> dict[int, float]:
        source = data.train
        if source.steps is None:
            raise ValueError(
                "class_weight='balanced' needs data of a known length, to count its classes. Give the weights "
                "yourself, as in class_weight={1: 5.0}."
            )
        counts: Counter[int] = Counter()
        for target in source.labels():
            if not (self._has_seen_output or _has_one_label_per_row(target)):
                self._inspect_output(next(batch for batch, _ in source.read()))
            labels = self._labels(target)
            labels, sizes = (labels[:, 1:] if self.head.spec.shift else labels).unique(return_counts=True)
            counts.update(dict(zip(labels.tolist(), sizes.tolist(), strict=True)))
        counts = Counter(
            {label: n for label, n in counts.items() if label >= 0 and label != self.head.spec.ignore_index}
        )
        return {label: counts.total() / (len(counts) * count) for label, count in counts.items()}


def _has_one_label_per_row(target: Any) -> bool:
    return isinstance(target, Tensor) and target.shape[1:] in ((), (1,))


def _likeliest(spec: OutputSpec, probabilities: Tensor) -> Tensor:
    kept = spec.kept(probabilities)
    assert kept is not None
    return probabilities.argmax(dim=1).masked_fill(~kept, -1)
