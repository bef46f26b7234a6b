"""Custom losses, and torch's losses of more than two tensors. They get the output and the targets unchanged."""

import inspect
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fitkit._utils import keras_names
from fitkit._utils.calls import CallLog
from fitkit._utils.checks import one_of
from fitkit.data.batch import Batch, count_rows, leaves, outline
from fitkit.objectives.columns import ColumnRule
from fitkit.objectives.losses import MEANINGS, NAMED, Loss, Scored, TorchLoss, counted, weights_of
from fitkit.objectives.outputs import OutputSpec
from fitkit.objectives.weights import Count, mass_of, ratio

# torch's losses of more than two tensors: each one's function, and what it takes from outputs and targets.
_OF_SEVERAL: dict[type[nn.Module], tuple[Any, str]] = {
    nn.CTCLoss: (functional.ctc_loss, "log_probs, and targets of (labels, input_lengths, target_lengths)"),
    nn.GaussianNLLLoss: (functional.gaussian_nll_loss, "outputs of (mean, variance), and targets"),
    nn.CosineEmbeddingLoss: (functional.cosine_embedding_loss, "two outputs, and targets of 1 or -1"),
    nn.MarginRankingLoss: (functional.margin_ranking_loss, "two outputs, and targets of 1 or -1"),
    nn.TripletMarginLoss: (functional.triplet_margin_loss, "outputs of (anchor, positive, negative)"),
    nn.TripletMarginWithDistanceLoss: (
        functional.triplet_margin_with_distance_loss,
        "outputs of (anchor, positive, negative)",
    ),
}


@dataclass
class ObservedBehavior:
    """What fitkit has learnt about a loss function by calling it.

    Attributes:
        gives_rows: Whether it returns one loss for each row, where a row has several targets.
        inner: The options of the cross-entropy that it calls, if any. They determine the divisor of its mean.
        skips_first: Whether that cross-entropy gets the labels from the second step on, as a language model's does.
    """

    columns: ColumnRule = field(default_factory=ColumnRule)
    is_first_call: bool = True
    gives_rows: bool = False
    inner: dict[str, Any] = field(default_factory=dict)
    skips_first: bool = False


class FunctionLoss(Loss):
    """The user's function or module, which returns a mean, or one loss for each row or item."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self.observed = ObservedBehavior()
        signature = _signature_of(function)
        self._takes_targets_first = signature is not None and [*signature.parameters][:1] == ["y_true"]  # as in Keras
        self._is_torch_subclass = isinstance(function, (*MEANINGS, *_OF_SEVERAL))
        code = getattr(getattr(function, "forward", function), "__code__", None)
        self.reads_logits = code is not None and "logits" in (*code.co_names, *code.co_consts)

    @property
    def can_smooth(self) -> bool:
        return isinstance(self.function, nn.CrossEntropyLoss)

    @property
    def counts_each_target(self) -> bool:
        return not self.observed.inner

    def __call__(self, spec: OutputSpec, output: Any, batch: Batch, training: bool, masks: bool) -> Scored:
        function = self.function
        if self._is_torch_subclass:
            options: dict[str, object] = {"label_smoothing": self.smoothing * training} if self.can_smooth else {}
            if self.kind == "classes":
                options["ignore_index"] = spec.ignore_index
            if batch.weight is not None and self._weighs_items_alike():
                options["reduction"] = "none"
            function = self._variant(**options)
        call = self._first_call if self.observed.is_first_call else self.observed.columns
        values = call(partial(self._call, function), output, batch.y)
        if not isinstance(values, Tensor):
            raise TypeError(f"The loss must be a tensor, got {outline(values)}. Return it without calling .item().")
        if values.ndim == 0 and batch.weight is None:
            return values, None
        if isinstance(batch.y, Tensor) and batch.y.ndim and len(batch.y) < batch.y.numel():
            self.observed.gives_rows = values.numel() == len(batch.y)
            # Flattened losses may be in any order, so no mask applies. Those of ignored labels are already 0.
            if self.observed.inner and values.shape == (batch.y.numel(),) and batch.weight is None:
                count = (batch.y != self.observed.inner["ignore_index"]).sum()
                return ratio(values.sum(), count), count
        return self.reduce(spec, values, batch, masks)

    def count(self, spec: OutputSpec, batch: Batch, masks: bool) -> Count:
        observed, target = self.observed, batch.y
        if isinstance(target, Tensor) and observed.gives_rows:
            items = target.reshape(len(target), -1)
            kept = counted(spec, items) if masks else None
            mass = mass_of(items[:, 0], None if kept is None else kept.any(dim=1), batch.weight)
            return len(items) if mass is None else mass.sum()
        if not (isinstance(target, Tensor) and observed.inner) or batch.weight is not None or self.reduction == "sum":
            return super().count(spec, batch, masks)
        labels = (target[:, 1:] if observed.skips_first or (spec.shift and target.ndim > 1) else target).long()
        weights = observed.inner["weight"] if observed.inner["reduction"] == "mean" else None
        is_kept = (labels != observed.inner["ignore_index"]) & (labels >= 0)
        is_kept = is_kept if spec.ignore_index is None else is_kept & (labels != spec.ignore_index)
        return (is_kept if weights is None else is_kept * weights_of(weights, labels)).sum()  # type: ignore[no-any-return]

    def _first_call(self, function: Any, output: Any, target: Any) -> Any:
        with CallLog(functional.cross_entropy, functional.nll_loss) as log:
            values = self.observed.columns(function, output, target)
        self.observed.is_first_call = False
        if log.calls and isinstance(target, Tensor):
            (_, labels), options = log.calls[0]
            self.observed.skips_first = target.ndim > 1 and torch.equal(labels.flatten(), target[:, 1:].flatten())
            if not labels.is_floating_point() and (labels.numel() == target.numel() or self.observed.skips_first):
                self.observed.inner = options
        return values

    def _call(self, function: Any, output: Any, target: Any) -> Any:
        return function(target, output) if self._takes_targets_first else function(output, target)

    def _weighs_items_alike(self) -> bool:
        """Whether the loss is the plain mean of what it gives with reduction="none"."""
        has_class_weights = self.kind == "classes" and self.function.weight is not None
        return self.reduction == "mean" and not has_class_weights and not isinstance(self.function, nn.CTCLoss)


class SpreadLoss(FunctionLoss):
    """One of torch's losses of three or four tensors, which come from a tuple of outputs or of targets."""

    def count(self, spec: OutputSpec, batch: Batch, masks: bool) -> Count:
        if isinstance(self.function, nn.CTCLoss):  # the labels may be joined end to end, but not their lengths
            return len(leaves(batch.y)[-1])
        if isinstance(self.function, nn.GaussianNLLLoss) or batch.weight is not None:
            return super().count(spec, batch, masks)
        return count_rows(batch)

    def _call(self, function: Any, output: Any, target: Any) -> Any:
        outputs, targets = leaves(output), leaves(target)
        match function, outputs, targets:
            case nn.CTCLoss(), [log_probs], [labels, input_lengths, target_lengths]:
                return function(log_probs, labels, input_lengths, target_lengths)
            case nn.CTCLoss(), [log_probs, input_lengths], [labels, target_lengths]:
                return function(log_probs, labels, input_lengths, target_lengths)
            case nn.GaussianNLLLoss(), [mean, variance], [truth]:
                truth = truth.reshape(mean.shape) if truth.squeeze().shape == mean.squeeze().shape else truth
                if truth.shape == mean.shape:
                    return function(mean, truth, variance)
            case nn.CosineEmbeddingLoss(), [first, second], [sign]:
                return function(first, second, sign.flatten())
            case nn.MarginRankingLoss(), [first, second], [sign] if sign.numel() == first.numel():
                return function(first, second, sign.reshape(first.shape))
            case nn.TripletMarginLoss() | nn.TripletMarginWithDistanceLoss(), [_, _, _], _:
                return function(*outputs)
        takes = next(takes for kind, (_, takes) in _OF_SEVERAL.items() if isinstance(function, kind))
        raise ValueError(
            f"{self.name} takes {takes}; got {outline(output)} and targets of {outline(target)}. For another "
            "arrangement, wrap it: loss=lambda output, target: criterion(output[0], target, ...)."
        )


def as_loss(given: Any) -> Loss:
    """Wrap the loss that `compile` was given for one output."""
    if given is None:
        return Loss()
    function = _resolved(given)
    if _is_unchanged(function, MEANINGS):
        return TorchLoss(function)
    if _is_unchanged(function, _OF_SEVERAL):
        return SpreadLoss(function)
    _check_arguments(function)
    return FunctionLoss(function)


def _resolved(given: Any) -> Any:
    if isinstance(given, str):
        keras_names.check_name("loss", given.lower())
        one_of("A loss given by name", given.lower(), NAMED)
        return NAMED[given.lower()][0]()
    if isinstance(given, type):
        return given()
    if not callable(given):
        raise TypeError(f"A loss must be a name, a torch loss, a function or None; got {given!r}.")
    twins = (*NAMED.values(), *((kind, function) for kind, (function, _) in _OF_SEVERAL.items()))
    is_partial = isinstance(given, partial) and not given.args
    wanted, options = (given.func, given.keywords) if is_partial else (given, {})
    for kind, function in twins:
        if wanted is function and options.keys() <= inspect.signature(kind).parameters.keys():
            return kind(**options)
    return given


def _is_unchanged(function: Any, kinds: dict[type[nn.Module], Any]) -> bool:
    """Whether this is one of torch's losses, or a subclass that computes the same."""
    own = type(function)
    is_same = (isinstance(function, k) and (own.forward, own.__call__) == (k.forward, k.__call__) for k in kinds)
    return any(is_same) and "forward" not in vars(function)


def _signature_of(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # a built-in function has no signature
        return None


def _check_arguments(function: Any) -> None:
    if (signature := _signature_of(function)) is None:
        return
    try:
        signature.bind("output", "target")
    except TypeError:
        raise TypeError(
            f"A loss is called as loss(output, target), but this one takes ({', '.join(signature.parameters)}). Wrap "
            "it to pass the arguments, as in loss=lambda output, target: function(output[0], target, output[1])."
        ) from None
