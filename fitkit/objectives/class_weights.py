"""`class_weight`, as row weights for the training batches."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from fitkit._utils.checks import number, whole_number
from fitkit._utils.rng import RNGState
from fitkit.data.batch import Batch, target_of
from fitkit.data.fit_data import FitData
from fitkit.data.source import Source
from fitkit.objectives.outputs import OutputSpec

ClassWeightSpec: TypeAlias = Mapping[int, float] | Literal["balanced"]


class ClassWeights:
    """Gives each row of a training batch the weight of its class. A class not named weighs 1."""

    def __init__(self, spec: ClassWeightSpec, data: FitData, output_spec: OutputSpec) -> None:
        self.output_spec = output_spec
        if output_spec.family == "values":
            raise ValueError("class_weight needs a loss for classes. For regression, weigh rows: Batch(X, y, w).")
        self.is_binary = output_spec.family == "binary"
        if isinstance(spec, str) and spec == "balanced":
            with RNGState(data.schema.device, data.train.generator).kept():
                spec = self._balanced(data.train)
        if not isinstance(spec, Mapping) or not spec:
            raise ValueError(f"class_weight must be 'balanced' or a mapping such as {{1: 5.0}}, got {spec!r}.")
        self.weights = {
            whole_number("A class in class_weight", label, least=0): number("A class weight", weight)
            for label, weight in spec.items()
        }
        table = [self.weights.get(label, 1.0) for label in range(max(self.weights) + 2)]
        self.table = torch.tensor(table, dtype=data.schema.dtype, device=data.schema.device)

    def __call__(self, batch: Batch) -> Batch:
        weight = self.table[self._labels(target_of(batch)).clamp(0, len(self.table) - 1)]
        if batch.weight is not None:
            weight = weight * batch.weight.reshape(-1, *[1] * (weight.ndim - 1))
        return batch._replace(weight=weight)

    def check_classes(self) -> None:
        """Call this once the first output has shown how many classes there are."""
        classes = 2 if self.is_binary else self.output_spec.class_count
        if classes and max(self.weights) >= classes:
            raise ValueError(f"class_weight names class {max(self.weights)}, but classes run from 0 to {classes - 1}.")

    def _labels(self, target: Any) -> Tensor:
        if not isinstance(target, Tensor) or (self.is_binary and target.shape[1:].numel() > 1):
            raise ValueError(
                "class_weight needs one tensor of targets with one class each. For several labels per row, "
                "use torch.nn.BCEWithLogitsLoss(pos_weight=...)."
            )
        labels = target[:, 0] if target.shape[1:] == (1,) else target
        if not labels.is_floating_point():
            return labels.long()
        return labels.argmax(dim=1) if labels.ndim > 1 else labels.round().long()

    def _balanced(self, source: Source) -> dict[int, float]:
        if source.steps is None:
            raise ValueError("class_weight='balanced' needs data of a known length. Give a mapping instead.")
        counts: Counter[int] = Counter()
        for target in source.labels():
            labels, sizes = self._labels(target).unique(return_counts=True)
            counts.update(dict(zip(labels.tolist(), sizes.tolist(), strict=True)))
        counts.pop(self.output_spec.ignore_index, None)
        return {label: counts.total() / (len(counts) * count) for label, count in counts.items()}
