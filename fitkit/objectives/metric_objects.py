"""torchmetrics objects, each of which gets outputs and targets in the layout that it documents."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fitkit._utils.types import StateDict
from fitkit.data.dist import DistContext
from fitkit.objectives.columns import ColumnRule
from fitkit.objectives.head import Head
from fitkit.objectives.metric_functions import without_ignored
from fitkit.objectives.outputs import IGNORED, OutputSpec

Pair = tuple[Tensor, Tensor]


def is_torchmetric(metric: object) -> bool:
    # Importing torchmetrics takes seconds, and a user who has such an object has already done it.
    torchmetrics = sys.modules.get("torchmetrics")
    return torchmetrics is not None and isinstance(metric, torchmetrics.Metric)


def is_collection(metric: object) -> bool:
    torchmetrics = sys.modules.get("torchmetrics")
    return torchmetrics is not None and isinstance(metric, torchmetrics.MetricCollection)


def is_for_one_output(metric: Any) -> bool:
    """Whether this is a built-in torchmetrics metric of two tensors. The user's own may take several outputs."""
    is_the_librarys = all(type(part).__module__.startswith("torchmetrics.") for part in _innermost(metric))
    return is_the_librarys and type(metric).__name__ != "MultitaskWrapper"


class ObjectTracker:
    """A copy of the user's object, so that training and validation never share a state."""

    def __init__(self, metric: Any, head: Head, device: torch.device) -> None:
        self.metric, self.head, self.device = metric.clone().to(device), head, device
        self._inner = _innermost(self.metric)
        self._columns = ColumnRule()
        layouts = set(map(_layout_of, self._inner))
        if len(layouts) > 1 or len({getattr(part, "ignore_index", None) for part in self._inner} - {None}) > 1:
            raise ValueError(
                f"The metrics inside {type(metric).__name__} take different forms of input. List them separately."
            )
        self._layout = layouts.pop() if type(metric).__name__ != "MultitaskWrapper" else None
        self._takes_vectors = is_for_one_output(metric) and getattr(metric, "num_outputs", None) == 1
        # torchmetrics objects have their own `ignore_index`, so ignored labels are rewritten to that value.
        own = (part.ignore_index for part in self._inner if getattr(part, "ignore_index", None) is not None)
        self._ignore_index = next(own, IGNORED)
        self._can_ignore = all(hasattr(part, "ignore_index") for part in self._inner)
        for part in self._inner if self._layout else ():
            if self._can_ignore:
                part.ignore_index = self._ignore_index
            if self._layout is _masks:
                part.input_format = "one-hot"
        self.reset()

    def reset(self) -> None:
        self.metric.reset()

    def update(self, output: Any, target: Any) -> None:
        if self._layout is None or not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            pair = without_ignored(self.head, output, target) or self.head.for_functions(output, target)
            if self._takes_vectors and all(isinstance(part, Tensor) and part.numel() == len(part) for part in pair):
                pair = pair[0].flatten(), pair[1].flatten().to(pair[0].dtype)
            if self._columns.is_in_doubt(*pair):  # try it on a clone, so that the rows are not counted twice
                self._columns(self.metric.clone().update, *pair)
            self.metric.update(pair[0], self._columns.in_form(*pair))
            return
        spec = self.head.spec.as_classifier(output)
        output, target = spec.align(output, target)
        kept = spec.kept(target)
        if spec.kind == "binary":
            labels = (target >= 0.5).long()
        else:
            labels = target.argmax(dim=1) if target.is_floating_point() else target
        if kept is not None:
            labels = labels.masked_fill(~kept, self._ignore_index)
        scores, labels = self._layout(spec, output, labels, self._inner[0])
        if not self._can_ignore and self._layout is not _masks:
            is_kept = labels != self._ignore_index
            scores, labels = (scores.movedim(1, -1) if scores.ndim > labels.ndim else scores)[is_kept], labels[is_kept]
        self.metric.update(scores, labels)

    def compute(self, dist: DistContext) -> object:
        for part in filter(is_torchmetric, self.metric.modules()):
            part.dist_sync_fn, part.distributed_available_fn = partial(_gathered, dist), lambda: dist.size > 1
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method of metric")  # this process has had no rows
            return self.metric.compute()

    def state_dict(self) -> StateDict:
        self._make_persistent()
        return {"object": self.metric.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self._make_persistent()
        self.metric.load_state_dict(state["object"], strict=False)  # version 1 left out the inner metrics
        self.metric.to(self.device)

    def _make_persistent(self) -> None:
        for part in filter(is_torchmetric, self.metric.modules()):
            part.persistent(True)


def _gathered(dist: DistContext, state: Tensor, group: object = None) -> list[Tensor]:
    """Gather the state of every process. torchmetrics' own gather aborts if a process has had no rows."""
    states = dist.gather(state.cpu())
    return [each.to(state.device) for each in states if each.numel()] or [state]


def _innermost(metric: Any) -> list[Any]:
    """Return the metrics inside torchmetrics' wrappers and expressions. The user's own class is not unwrapped."""
    is_wrapper = type(metric).__module__.startswith(("torchmetrics.wrappers", "torchmetrics.metric"))
    if is_torchmetric(metric) and not is_wrapper:
        return [metric]
    return [part for child in metric.children() for part in _innermost(child)]


def _layout_of(metric: Any) -> Callable[[OutputSpec, Tensor, Tensor, Any], Pair] | None:
    kinds = [kind for kind in type(metric).__mro__ if kind.__module__.startswith("torchmetrics.")]
    family, name = kinds[0].__module__.split(".")[1], kinds[0].__name__
    if family == "classification":
        return _binary if name.startswith("Binary") else _multilabel if name.startswith("Multilabel") else _multiclass
    return _masks if family == "segmentation" else _tokens if name == "Perplexity" else None


# Left to itself, torchmetrics guesses from each batch's range whether it was given logits. So it gets probabilities.
def _binary(spec: OutputSpec, output: Tensor, labels: Tensor, metric: Any) -> Pair:
    if spec.kind == "binary":
        scores = spec.probabilities(output)
        return (scores[:, 0], labels[:, 0]) if scores.shape[1:] == (1,) else (scores, labels)
    if output.shape[1] != 2:
        raise ValueError(
            f"{type(metric).__name__} is for two classes, but the output has {output.shape[1]}. "
            "Use the Multiclass version of the metric."
        )
    return _multiclass(spec, output, labels, metric)[0][:, 1], labels


def _multilabel(spec: OutputSpec, output: Tensor, labels: Tensor, metric: Any) -> Pair:
    if spec.kind != "binary":
        labels = _one_hot(labels, output.shape[1]).long()
    axis = -1 if output.shape[1] != metric.num_labels else 1
    return spec.probabilities(output).movedim(axis, 1), labels.movedim(axis, 1)


def _multiclass(spec: OutputSpec, output: Tensor, labels: Tensor, metric: Any) -> Pair:
    if spec.kind != "binary":
        return spec.probabilities(output) if spec.outputs else output, labels
    yes = spec.probabilities(output)
    if yes.shape[1:2] == (1,):
        yes, labels = yes[:, 0], labels[:, 0]
    return torch.stack([1 - yes, yes], dim=1), labels


def _tokens(spec: OutputSpec, output: Tensor, labels: Tensor, metric: Any) -> Pair:
    logits = output.log() if spec.outputs == "probs" else output
    return logits.movedim(1, -1).reshape(len(output), -1, output.shape[1]), labels.reshape(len(labels), -1)


def _masks(spec: OutputSpec, output: Tensor, labels: Tensor, metric: Any) -> Pair:
    """Return predicted and true one-hot masks. An ignored pixel belongs to no class in either."""
    if spec.kind == "binary":
        guesses = spec.says_yes(output)
        if output.ndim == 3:  # images without an axis for their one channel
            guesses, labels = guesses.unsqueeze(1), labels.unsqueeze(1)
        if guesses.shape[1] > 1 or metric.num_classes != 2:
            return guesses & (labels >= 0), labels == 1
        guesses, labels, classes = guesses[:, 0].long(), labels[:, 0], 2
    else:
        guesses, classes = output.argmax(dim=1), output.shape[1]
    return _one_hot(guesses.masked_fill(labels < 0, -1), classes), _one_hot(labels, classes)


def _one_hot(labels: Tensor, classes: int) -> Tensor:
    return functional.one_hot(labels.clamp(-1) + 1, classes + 1)[..., 1:].movedim(-1, 1).bool()
