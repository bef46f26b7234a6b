"""The metrics of `compile`: their logged names, the outputs that they score, and whether higher is better."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from fitkit._utils import keras_names
from fitkit._utils.checks import one_of
from fitkit.objectives.heads import SOLE_OUTPUT, Heads
from fitkit.objectives.metric_functions import PerBatch
from fitkit.objectives.metric_objects import is_collection, is_for_one_output, is_torchmetric
from fitkit.objectives.scores import NAMED
from fitkit.objectives.sklearn_metrics import reading_of

Metric: TypeAlias = str | Callable[..., object]  # a name, a torchmetrics object, or a function of (output, target)
OneOrMore: TypeAlias = Metric | Sequence[Metric] | Mapping[str, Metric]
MetricsLike: TypeAlias = OneOrMore | Mapping[str, OneOrMore] | Mapping[int, OneOrMore] | None
_TAKEN = ("loss", "penalty", "grad_norm", "weight_norm", "epoch", "train_eval_loss")


class Metrics(Mapping[str, Metric]):
    """The metrics by name. `taken` are further names that a fit may log, such as those of the settings."""

    def __init__(self, given: MetricsLike, heads: Heads, taken: Collection[str] = ()) -> None:
        self._heads, self._taken = heads, {*_TAKEN, *taken}
        self._by_name: dict[str, Metric] = {}
        self._output_of: dict[str, str] = {}
        if not isinstance(given, Mapping):
            for name, metric in _with_names(given):
                self._add(name, metric)
            return
        for key, value in given.items():
            if str(key) in heads.names or isinstance(key, int) or isinstance(value, list | tuple | Mapping):
                for name, metric in _with_names(value):
                    self._add(name, metric, str(key))
            elif is_collection(value):
                for name, metric in _with_names(value):
                    self._add(f"{key}/{name}", metric)
            else:
                self._add(key, value)

    def __getitem__(self, name: str) -> Metric:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def outputs_of(self, name: str, outputs: list[str]) -> list[str]:
        """Return the outputs that a metric scores separately. The user's own function gets them all together."""
        if name in self._output_of:
            return [self._output_of[name]]
        if name in outputs:
            return [name]
        return outputs if outputs and _takes_one_output(self[name]) else [SOLE_OUTPUT]

    def logged_name(self, name: str, output: str) -> str:
        if output == SOLE_OUTPUT or name in self._output_of:
            return name
        return f"{_default_name(self[name]) if name == output else name}/{output}"

    def _add(self, name: object, metric: object, output: str | None = None) -> None:
        if isinstance(metric, str):
            keras_names.check_name("metric", metric := metric.lower())
            one_of("A metric given by name", metric, NAMED)
            self._check_kind(metric, output)
        elif not callable(metric) or isinstance(metric, type):
            raise TypeError(f"A metric must be a name, a torchmetrics object or a function; got {metric!r}.")
        logged = f"{name}" if output is None else f"{name}/{output}"
        is_taken = logged in self._by_name or logged in self._taken or logged.startswith(("val_", "loss/"))
        if not isinstance(name, str) or is_taken:
            raise ValueError(
                f"The metric name {name!r} is taken: by another metric, a loss, a setting or validation, which adds "
                "'val_'. Name it yourself: metrics={'name': metric}."
            )
        self._by_name[logged] = metric
        if output is not None:
            self._output_of[logged] = output

    def _check_kind(self, metric: str, output: str | None) -> None:
        for name, head in self._heads.by_name.items():
            is_regression = head.spec.kind == "values" and head.spec.outputs is None
            if NAMED[metric].needs_classes and is_regression and output in (None, name):
                remedy = "Use 'mae', 'rmse' or 'r2'"
                if name and output is None:
                    remedy = f"Give each output its own metrics, as in metrics={{{name!r}: ['mae']}}"
                raise ValueError(
                    f"{metric!r} scores classes, but the loss{f' of {name!r}' * bool(name)} is for regression. "
                    f"{remedy}, or say what the outputs are with outputs='logits' or 'probs'."
                )


def direction_of(name: str, metrics: Mapping[str, Metric]) -> str | None:
    """Return "min" if lower values of a logged name are better, "max" if higher ones are, or `None` if unknown."""
    while "_" in name and not {name, name.rpartition("/")[0]} & {*metrics, *NAMED}:
        name = name.partition("_")[2]  # the name of the data set, such as "val"
    whole = name.rpartition("/")[0] or name
    metric: Any = metrics.get(name, metrics.get(whole, whole))
    if is_torchmetric(metric):
        return {True: "max", False: "min", None: None}[metric.higher_is_better]
    if isinstance(metric, str) and metric in NAMED:
        return NAMED[metric].direction
    if str(getattr(_unwrapped(metric), "__module__", "")).startswith("sklearn."):
        return {"score": "max", "error": "min", "loss": "min"}.get(_default_name(metric).rpartition("_")[2])
    return "min" if "loss" in (name, whole) else None


def is_share(name: str, metrics: Mapping[str, Metric]) -> bool:
    """Whether a logged name is that of a named metric which runs from 0 to 1."""
    metric = metrics.get(name, metrics.get(name.rpartition("/")[0]))
    return isinstance(metric, str) and NAMED[metric].needs_classes and NAMED[metric].direction == "max"


def _with_names(metrics: Any) -> list[tuple[str, object]]:
    if isinstance(metrics, Mapping) or is_collection(metrics):
        return list(metrics.items())
    if isinstance(metrics, list | tuple):
        if any(isinstance(metric, list | tuple) for metric in metrics):
            raise TypeError("To give each output its metrics, use a dict: metrics={0: ['accuracy'], 1: ['mae']}.")
        return [pair for metric in metrics for pair in _with_names(metric)]
    return [] if metrics is None else [(_default_name(metrics), metrics)]


def _takes_one_output(metric: Metric) -> bool:
    if is_torchmetric(metric):
        return is_for_one_output(metric)
    return isinstance(metric, str) or reading_of(metric) is not None


def _unwrapped(metric: object) -> object:
    while isinstance(metric, partial | PerBatch):
        metric = metric.func
    return metric


def _default_name(metric: object) -> str:
    if isinstance(metric, str):
        return metric.lower()
    function = _unwrapped(metric)
    name = getattr(function, "__name__", type(function).__name__)
    return "metric" if name == "<lambda>" else re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
