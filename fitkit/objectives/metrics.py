"""Metrics by name, torchmetrics object or function. Each is exact over an epoch, whatever the batches."""

import operator
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fitkit._utils.checks import one_of
from fitkit._utils.types import StateDict
from fitkit.data.batch import Batch, count_rows, map_tensors
from fitkit.data.dist import DistContext
from fitkit.objectives.losses import Loss
from fitkit.objectives.outputs import OutputSpec
from fitkit.objectives.scores import NAMED, Sums, quotient, wide

Metric: TypeAlias = str | Callable[..., object]  # a name, a torchmetrics object, or a function of (output, target)
MetricsLike: TypeAlias = Metric | Sequence[Metric] | Mapping[str, Metric] | None


def name_metrics(metrics: Any, output_spec: OutputSpec) -> dict[str, Metric]:
    """The metrics of `compile`, checked, under the names that History will use."""
    if hasattr(metrics, "items"):
        pairs = list(metrics.items())
    else:
        listed = metrics if isinstance(metrics, list | tuple) else [] if metrics is None else [metrics]
        pairs = [(_default_name(metric), metric) for metric in listed]
    named: dict[str, Any] = {}
    for name, metric in pairs:
        if not isinstance(name, str) or name in named or name in ("loss", "penalty", "grad_norm", "epoch"):
            raise ValueError(f"The metric name {name!r} is taken. Name it yourself: metrics={{'name': metric}}.")
        if isinstance(metric, str):
            one_of("A metric given by name", metric := metric.lower(), NAMED)
            if NAMED[metric].needs_classes and output_spec.family == "values" and output_spec.outputs is None:
                raise ValueError(
                    f"{metric!r} scores classes, but the loss is for regression. Use 'mae', 'rmse' or 'r2', "
                    "or say what the outputs are with outputs='logits' or 'probs'."
                )
        elif not callable(metric) or isinstance(metric, type):
            raise TypeError(f"A metric must be a name, a torchmetrics object or a function; got {metric!r}.")
        named[name] = metric
    return named


def direction_of(name: str, metrics: Mapping[str, Any]) -> str | None:
    """The better side of a logged name, "min" or "max", where it is known."""
    name = name.removeprefix("val_")
    head_of = name.rpartition("/")[0]
    metric = metrics.get(name, metrics.get(head_of, name))
    if _is_torchmetric(metric):
        return {True: "max", False: "min", None: None}[metric.higher_is_better]
    if isinstance(metric, str) and metric in NAMED:
        return NAMED[metric].direction
    return "min" if name == "loss" or name.endswith("_loss") else None


class Meter:
    """The running state of all metrics over one pass."""

    def __init__(self, metrics: Mapping[str, Any], loss: Loss, device: torch.device) -> None:
        self.loss, self.device = loss, device
        self.metrics = dict(metrics)
        self.objects = {name: m.clone().to(device) for name, m in metrics.items() if _is_torchmetric(m)}
        self.reset()

    def reset(self) -> None:
        self.sums: dict[str, dict[str, Sums]] = {name: {} for name in self.metrics}
        for metric in self.objects.values():
            metric.reset()

    def update(self, output: Any, target: Any) -> None:
        output_spec = self.loss.output_spec
        for name, metric in self.metrics.items():
            if name in self.objects:
                self.objects[name].update(*self._for_torchmetrics(self.objects[name], output, target))
            elif not isinstance(metric, str):
                pair = self._without_ignored(output, target)
                rows = count_rows(Batch(*pair))
                self._add(name, name, (_mean_of(name, metric(*pair)) * rows, rows))
            elif isinstance(output, Tensor) and isinstance(target, Tensor):
                self._add(name, name, NAMED[metric].sums(output_spec, output, target))
            else:
                for key, head in self.loss.split(output, target).items():
                    self._add(name, f"{name}/{key}", NAMED[metric].sums(*head))

    def compute(self, dist: DistContext) -> dict[str, float]:
        if dist.size > 1:
            gathered = dist.gather(self.state_dict()["sums"])
            self.sums = {name: {} for name in self.metrics}
            for sums in gathered:
                for name, columns in sums.items():
                    for column, part in columns.items():
                        self._add(name, column, part)
        values: dict[str, float] = {}
        for name, metric in self.metrics.items():
            if name in self.objects:
                values |= _flattened(name, self.objects[name].compute())
            finish = NAMED[metric].value if isinstance(metric, str) else quotient
            values |= {column: finish(*sums) for column, sums in self.sums[name].items()}
        return values

    def state_dict(self) -> StateDict:
        for metric in self.objects.values():
            metric.persistent(True)
        objects = {name: metric.state_dict() for name, metric in self.objects.items()}
        return {"sums": map_tensors(Tensor.cpu, self.sums), "objects": objects}

    def load_state_dict(self, state: StateDict) -> None:
        self.sums = map_tensors(lambda part: part.to(self.device), state["sums"])
        for name, metric in self.objects.items():
            metric.persistent(True)
            metric.load_state_dict(state["objects"][name])

    def _add(self, name: str, column: str, sums: Sums) -> None:
        earlier = self.sums[name].get(column)
        self.sums[name][column] = tuple(map(operator.iadd, earlier, sums)) if earlier else sums

    def _without_ignored(self, output: Any, target: Any) -> tuple[Any, Any]:
        output_spec = self.loss.output_spec
        if output_spec.has_ignored and isinstance(output, Tensor):
            return output_spec.labelled_scores(output, target)[:2]
        aligned_output, aligned_target = self.loss.align(output, target)
        return output if output_spec.family == "classes" else aligned_output, aligned_target

    def _for_torchmetrics(self, metric: Any, output: Any, target: Any) -> tuple[Any, Any]:
        """Left to itself, torchmetrics guesses from each batch's range whether it was given logits."""
        output_spec = self.loss.output_spec
        classifies = any(kind.__module__.startswith("torchmetrics.classif") for kind in type(metric).__mro__)
        if not classifies:
            return self._without_ignored(output, target)
        scores, labels, is_binary = output_spec.labelled_scores(output, target)
        if is_binary or output_spec.outputs:
            scores = output_spec.probabilities(scores, axis=1)
        if any(kind.__name__.startswith("Binary") for kind in type(metric).__mro__) and not hasattr(
            metric, "num_classes"
        ):
            return (scores.flatten(), labels.flatten().long()) if is_binary else (scores[:, 1], labels)
        return scores, labels.long()


def _is_torchmetric(metric: Any) -> bool:
    # Whoever holds one has imported torchmetrics, which takes seconds.
    torchmetrics = sys.modules.get("torchmetrics")
    return torchmetrics is not None and isinstance(metric, torchmetrics.Metric)


def _default_name(metric: Any) -> str:
    if isinstance(metric, str):
        return metric.lower()
    function = metric.func if isinstance(metric, partial) else metric
    name = getattr(function, "__name__", type(function).__name__)
    return "metric" if name == "<lambda>" else re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _mean_of(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        return wide(value).mean()
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"The metric {name!r} must give one number for a batch, got {value!r:.80}.") from None


def _flattened(name: str, value: Any) -> dict[str, float]:
    """A per-class or named result as one column each."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return {name: float(value)}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {column: number for key, part in parts for column, number in _flattened(f"{name}/{key}", part).items()}
