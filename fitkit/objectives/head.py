"""One output of a module, with its loss."""

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fitkit._utils.types import StateDict
from fitkit.data.batch import Batch, outline
from fitkit.objectives.hugging_face import without_wrapping
from fitkit.objectives.losses import Loss, Scored, TorchLoss
from fitkit.objectives.outputs import IGNORED, Items, Outputs, OutputSpec
from fitkit.objectives.targets import TargetSummary, settled
from fitkit.objectives.weights import Count


@dataclass(frozen=True)
class Declaration:
    """The options that `compile` was given for one output. `None` means that an option was not given.

    Attributes:
        weight: The factor on its loss in the sum over the outputs.
        usual_axis: The class axis to take where both would fit.
        is_causal: Whether the module is a language model that shifts the labels, unless told otherwise.
        width: The number of outputs of the module's last layer.
        is_augmented: Whether `augment` may add ignored labels after the targets were checked.
    """

    weight: float = 1.0
    outputs: Outputs | None = None
    ignore_index: int | None = None
    shift: bool | None = None
    usual_axis: int | None = None
    is_causal: bool = False
    width: int | None = None
    is_augmented: bool = False


class Head:
    """Scores one output. The first batch completes its `spec`, which tells losses and metrics how to read targets.

    Attributes:
        has_ignored: Whether some targets may be ignored. While it is false, steps skip the masking.
    """

    def __init__(self, loss: Loss, declared: Declaration) -> None:
        self.loss, self.declared = loss, declared
        self.spec = _declared_spec(loss, declared)
        self.has_ignored = self.spec.shift or declared.ignore_index is not None or declared.is_augmented
        self._is_torch = isinstance(loss, TorchLoss)
        self._ignore_index = self.spec.ignore_index
        self.forget_targets()

    @property
    def is_shift_implied(self) -> bool:
        """Whether the shift comes from the type of model. The user's functions must then shift for themselves."""
        return self.spec.shift and self.declared.shift is None

    @property
    def checks_activation(self) -> bool:
        """Whether to check the last activation: the loss needs a certain output, and `outputs=` was not given."""
        return self._is_torch and self.loss.outputs in ("logits", "log_probs") and self.declared.outputs is None

    def forget_targets(self) -> None:
        """Get ready for new data."""
        self._seen: dict[object, TargetSummary] = defaultdict(TargetSummary)
        self._has_checked = False

    def check_seen(self) -> None:
        """Check the targets seen so far against the spec, unless `settle` has done so."""
        for seen in self._seen.values() if self._is_torch and not self._has_checked and self.spec.ndim else ():
            seen.check(self.spec)

    def validate(self, target: Any) -> Tensor | None:
        """Check some targets. Return a mask of the rows whose labels are all ignored, or `None` if there are none."""
        spec = self.spec
        if _has_nothing_to_check(spec) or not _can_be_labels(target):
            return None
        seen = self._seen[_form_of(target)]
        ignored = seen.note(target, spec.ignore_index)
        if spec.is_inferred and spec.kind != "classes" and seen.lowest < 0 and self.declared.ignore_index is None:
            self.spec, ignored = replace(spec, ignore_index=None), None  # beside other negatives, -100 is a value
        if self._is_torch and (self._has_checked or spec.kind == "binary"):
            seen.check(spec)
        has_strays = seen.has_blanks if self._is_torch else seen.lowest < 0 and not target.is_floating_point()
        self.has_ignored |= ignored is not None or (has_strays and spec.kind != "binary")
        # The user's function may learn from a batch without labels, and a float of -100 may yet prove to be a value.
        is_in_doubt = spec.kind is None and target.is_floating_point()
        if ignored is None or is_in_doubt or not (self._is_torch or self.loss.function is None):
            return None
        return (ignored[:, 1:] if spec.shift and target.ndim > 1 else ignored).flatten().view(len(target), -1).all(1)

    def settle(self, output: Any, target: Any) -> OutputSpec:
        """Complete the spec from the first output and its targets, check all targets against it, and return it."""
        spec = self.spec
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            return spec
        is_known = spec.ndim == output.ndim and (
            spec.kind != "classes"
            or (output.ndim > 1 and spec.class_count == output.shape[1 if output.ndim == 2 else spec.class_axis or 1])
        )
        if is_known and self._has_checked:
            return spec
        if not is_known:
            spec = self._settled(output, target)
        if self._is_torch:
            spec.align(output, target)  # first, because a wrong shape is a more useful error than a bad label
            for seen in self._seen.values():
                seen.check(spec)
        self.spec, self._has_checked = spec, True
        return spec

    def score(self, output: Any, batch: Batch, training: bool) -> Scored:
        """Compute the loss of this head's output, where `batch.y` holds this head's targets."""
        spec = self.settle(without_wrapping(output) if self.loss.reads_logits else output, batch.y)
        if spec.shift and not (self._is_torch or self.is_shift_implied):
            output, target = self.for_functions(output, batch.y)
            weight = batch.weight[:, 1:] if batch.weight is not None and batch.weight.ndim > 1 else batch.weight
            spec, batch = replace(spec, shift=False), Batch(batch.x, target, weight)
        return self.loss(spec, output, batch, training, self.has_ignored)

    def count(self, batch: Batch) -> Count:
        """Return the divisor of this head's mean over a batch."""
        _, target, weight = batch
        if weight is None and type(target) is Tensor and self.loss.counts_each_target:  # the usual cases
            if target.ndim == 1 and not self.has_ignored:
                return target.numel()
            spec = self.spec
            is_labels = spec.kind == "classes" and target.ndim + 1 == spec.ndim and not spec.shift
            if is_labels and self._is_torch and self.loss.reduction == "mean" and spec.ignore_index is not None:
                return target.ne(spec.ignore_index).count_nonzero() if self.has_ignored else target.numel()
        return self.loss.count(self.spec, batch, self.has_ignored)

    def items(self, output: Tensor, target: Tensor) -> Items:
        """Return the scores and labels for the classification metrics."""
        is_usual = output.ndim == 2 and target.ndim == 1 and target.dtype is torch.int64
        if is_usual and self._is_torch and self.spec.kind == "classes" and not self.has_ignored:
            return Items(output, target)  # the loss has already checked them
        has_all_labels = self._is_torch and self.spec.kind == "binary" and not self.has_ignored
        return self.spec.items(output, target, masks=not has_all_labels)

    def for_functions(self, output: Any, target: Any) -> tuple[Any, Any]:
        """Return the output and targets for the user's functions. Only `shift_labels=True` changes them."""
        if not self.declared.shift:
            return output, target
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            raise TypeError(
                f"shift_labels=True needs one tensor of outputs and one of targets for each loss, got "
                f"{outline(output)} and {outline(target)}. Leave it out, and shift the labels in your own function."
            )
        axis = 2 if self.spec.kind == "classes" and self.spec.class_axis == 1 else 1
        steps = output.shape[axis] - 1
        shifted = target.narrow(axis if target.ndim == output.ndim else 1, 1, steps)
        return output.narrow(axis, 0, steps).contiguous(), shifted.contiguous()

    def drop_implied_shift(self) -> None:
        if self.is_shift_implied:
            self.spec = replace(self.spec, shift=False)

    def state_dict(self) -> StateDict:
        return asdict(self.spec)

    def load_state_dict(self, state: StateDict) -> None:
        """Fill in the parts of the spec that are still unknown from a saved one."""
        earlier, spec = OutputSpec(**state), self.spec
        if spec.kind is None and earlier.is_inferred and earlier.kind == "binary":
            spec = replace(spec, kind="binary")
        outputs = spec.outputs or (earlier.outputs if spec.is_inferred or earlier.kind == spec.kind else None)
        self.spec = replace(spec, class_axis=spec.class_axis or earlier.class_axis, outputs=outputs)

    def _settled(self, output: Tensor, target: Tensor) -> OutputSpec:
        spec = self.spec
        if _form_of(target) not in self._seen and _can_be_labels(target) and not _has_nothing_to_check(spec):
            self._seen[_form_of(target)].note(target.detach(), spec.ignore_index)  # `augment` may have made them
        if spec.shift and target.ndim < 2:
            if not self.is_shift_implied:
                raise ValueError(
                    f"shift_labels=True needs a label for each time step, but the targets have shape {target.shape[:]}."
                )
            spec = replace(spec, shift=False)
        spec = settled(spec, output, target, self._seen[_form_of(target)], self.declared.width)
        if spec.kind == "values":
            return replace(spec, ignore_index=self.declared.ignore_index)
        return replace(spec, ignore_index=self._ignore_index) if spec.kind == "classes" else spec


def _declared_spec(loss: Loss, declared: Declaration) -> OutputSpec:
    if declared.outputs and loss.outputs and declared.outputs != loss.outputs and isinstance(loss, TorchLoss):
        raise ValueError(f"{loss.name} takes {loss.outputs}, but outputs={declared.outputs!r}. Leave outputs out.")
    ignore_index = getattr(loss.function, "ignore_index", None if loss.kind == "values" else IGNORED)
    if declared.ignore_index is not None and ignore_index not in (None, IGNORED, declared.ignore_index):
        raise ValueError(
            f"{loss.name} ignores the label {ignore_index}, but ignore_index={declared.ignore_index}. Keep one of them."
        )
    shift = declared.is_causal and loss.kind in (None, "classes") if declared.shift is None else declared.shift
    return OutputSpec(
        kind=loss.kind,
        outputs=declared.outputs or loss.outputs,
        is_inferred=loss.kind is None,
        usual_axis=-1 if shift else declared.usual_axis,
        ignore_index=ignore_index if declared.ignore_index is None else declared.ignore_index,
        shift=shift,
    )


def _form_of(target: Tensor) -> object:
    """Return a key for the targets' form. Soft labels in training are checked apart from labels in validation."""
    return target.ndim, target.shape[1:] == (1,)


def _has_nothing_to_check(spec: OutputSpec) -> bool:
    return spec.kind == "values" and spec.ignore_index is None


def _can_be_labels(target: Any) -> bool:
    if not isinstance(target, Tensor) or target.layout != torch.strided:
        return False
    return target.ndim > 0 and target.numel() > 0 and not target.is_complex()
