"""What outputs and targets mean to each other: shapes, label ranges, probabilities and classes."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from fitkit._utils.types import StateDict

IGNORED = -100  # torch's and Hugging Face's label for padding
SOLE_OUTPUT = ""  # the name of the output of a module that has only one


@dataclass
class OutputSpec:
    """What the loss says about one output, and what its targets have shown so far.

    `family` is "classes" (one label among the columns), "binary" (each column a yes or no), "values"
    (same shape as the output), "custom" (the user's loss) or "own" (the module computes it).
    """

    family: str
    outputs: str | None = None
    ignore_index: int = IGNORED
    prefers_torch_layout: bool = False
    class_axis: int | None = None
    is_multilabel: bool | None = None
    has_ignored: bool = False

    def __post_init__(self) -> None:
        self._has_several_labels = False
        self.width: int | None = None  # of the module's last layer
        self.forget_labels()

    def forget_labels(self) -> None:
        self.class_count: int | None = None
        self._lowest, self._highest = math.inf, -math.inf
        self._fraction: float | None = None

    def inherit(self, earlier: "OutputSpec | None") -> None:
        """Keep what an earlier `compile` learnt about the same module's outputs."""
        if earlier:
            self.class_axis = earlier.class_axis
            if self.family == earlier.family and earlier.is_multilabel:
                self.is_multilabel = True

    def state_dict(self) -> StateDict:
        return asdict(self)

    def load_state_dict(self, state: StateDict) -> None:
        """Take what the saved model had learnt, where this one does not know it yet."""
        for name in ("class_axis", "is_multilabel", "outputs"):
            if getattr(self, name) is None:
                setattr(self, name, state[name])

    def validate_targets(self, target: Tensor) -> Tensor | None:
        """Note the range of some targets, and flag their rows that have only ignored labels."""
        if self.family in ("custom", "own") and self.is_multilabel is None and target.ndim > 1:
            self._has_several_labels |= bool(((target.sum(dim=1) - 1).abs() > 1e-2).any())
        is_labels = self.family == "classes" or (self.family == "own" and not target.is_floating_point())
        if not (is_labels or self.family == "binary") or not target.numel():
            return None
        lowest, highest = (extreme.item() for extreme in torch.aminmax(target))
        ignored_rows = None
        if is_labels and lowest <= self.ignore_index <= highest:
            ignored = target == self.ignore_index
            ignored_rows = ignored.reshape(len(target), -1).all(dim=1)
            self.has_ignored |= bool(ignored.any())
            if ignored_rows.all():
                return ignored_rows
            lowest, highest = (extreme.item() for extreme in torch.aminmax(target[~ignored]))
        if self.family == "binary" and (lowest < 0 or highest > 1):
            raise ValueError(
                f"Binary cross-entropy needs targets from 0 to 1, got {lowest if lowest < 0 else highest}. "
                "Encode two classes as 0 and 1, or use loss='cross_entropy' for more."
            )
        if self.family == "classes":
            self._lowest, self._highest = min(self._lowest, lowest), max(self._highest, highest)
            if target.is_floating_point() and self._fraction is None and target.frac().any():
                self._fraction = target[target.frac() != 0][0].item()
            self._check_labels()
        return ignored_rows

    def align(self, output: Any, target: Any) -> tuple[Any, Any]:
        """The pair as the loss takes it. For torch's losses, shapes that would broadcast are refused."""
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            return output, target
        if self.family == "classes":
            return self._align_classes(output, target)
        if target.ndim == 1 and output.shape == (len(target), 1):
            return output, target.unsqueeze(1).to(_full_precision(output))
        if self.family in ("custom", "own"):
            return output, target
        if output.ndim == 0 and target.shape == (1,):  # a module that squeezes, on a batch of one
            output = output.unsqueeze(0)
        check_same_shape("The loss", output, target)
        return output, target if target.is_floating_point() else target.to(_full_precision(output))

    def labelled_scores(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, bool]:
        """For metrics: scores of shape (items, columns), their labels, and whether columns are yes or no."""
        is_usual = output.ndim == 2 and target.ndim == 1 and target.dtype is torch.int64
        if is_usual and self.family == "classes" and not self.has_ignored:
            return output, target, False  # as the loss has taken them already
        if self.family in ("custom", "own"):
            self.learn(output, target)
        if self._is_binary(output):
            output, target = as_column(output), as_column(target)
            check_same_shape("A metric of yes-or-no outputs", output, target)
            columns = output.shape[1] if output.ndim == 2 else 1
            return output.reshape(-1, columns), target.reshape(-1, columns) >= 0.5, True
        output, target = self._align_classes(output, target)
        labels = target.argmax(dim=1) if target.is_floating_point() else target
        if output.ndim > 2:
            output, labels = output.movedim(1, -1).flatten(0, -2), labels.flatten()
        if self.has_ignored or self.family == "custom":
            kept = labels != self.ignore_index
            output, labels = output[kept], labels[kept]
        return output, labels, False

    def learn(self, output: Any, target: Any) -> None:
        """Where the loss does not say, the first targets show how the outputs hold their classes."""
        is_pair = isinstance(output, Tensor) and isinstance(target, Tensor)
        if self.is_multilabel is None and is_pair and output.ndim > 1:
            self.is_multilabel = target.shape == output.shape and self._has_several_labels
            if output.ndim > 2 and len(axes := _axes_that_fit(output, target)) == 1:
                self.class_axis = axes[0]

    def probabilities(self, output: Tensor, *, axis: int | None = None) -> Tensor:
        output = output.to(_full_precision(output))
        if self._known_outputs() == "logits":
            return output.sigmoid() if self._is_binary(output) else output.softmax(axis or self._axis(output))
        return output.exp() if self.outputs == "log_probs" else output

    def says_yes(self, output: Tensor) -> Tensor:
        return output > {"logits": 0, "probs": 0.5, "log_probs": math.log(0.5)}[self._known_outputs()]

    def classes(self, output: Tensor) -> Tensor:
        if not self._is_binary(output):
            self._known_outputs()
            return output.argmax(dim=self._axis(output))
        labels = self.says_yes(output).long()
        return labels.squeeze(1) if labels.shape[1:] == (1,) else labels

    def _axis(self, output: Tensor) -> int:
        if self.class_axis or output.ndim == 2:
            return self.class_axis or 1
        axes = [axis for axis in (1, -1) if output.shape[axis] == self.width]
        if len(axes) != 1 and not (self.family == "classes" and self.prefers_torch_layout):
            raise ValueError(
                f"Either axis of an output of shape {tuple(output.shape)} could hold the classes. Put "
                "them second, with output.movedim(-1, 1), and pass loss=torch.nn.CrossEntropyLoss()."
            )
        return axes[0] if len(axes) == 1 else 1

    def _is_binary(self, output: Tensor) -> bool:
        is_one_column = output.ndim == 1 or output.shape[1:] == (1,)
        return self.family == "binary" or bool(self.is_multilabel) or is_one_column

    def _known_outputs(self) -> str:
        if self.outputs is None:
            raise ValueError(
                "The loss does not say whether the module's outputs are logits or probabilities. If they "
                "are either, pass outputs='logits', 'log_probs' or 'probs' to compile."
            )
        return self.outputs

    def _align_classes(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if output.ndim < 2 or output.shape[1:] == (1,):
            raise ValueError(
                f"Class labels need one output per class, got an output of shape {tuple(output.shape)}. "
                "For a single yes-or-no output, use loss='bce_with_logits'."
            )
        if target.shape == output.shape:
            return output, target.to(_full_precision(output))
        if target.ndim == output.ndim and target.shape[1] == 1:
            target = target.squeeze(1)
        if self._choose_axis(output, target) == -1:
            output = output.movedim(-1, 1)
        if not torch.compiler.is_compiling():  # each new label would cost a compilation
            self.class_count = output.shape[1]
            self._check_labels()
        return output, target.long()

    def _choose_axis(self, output: Tensor, target: Tensor) -> int:
        """torch puts classes second, and sequence models put them last. The shapes decide, once."""
        axes = _axes_that_fit(output, target)
        if not axes:
            expected = (len(output), *output.shape[2:])
            raise ValueError(
                f"An output of shape {tuple(output.shape)} needs class labels of shape {expected}, "
                f"or probabilities of its own shape; got {tuple(target.shape)}."
            )
        if len(axes) == 1:
            self.class_axis = axes[0]
        return 1 if output.ndim == 2 else self._axis(output)

    def _check_labels(self) -> None:
        if self.class_count is None:
            return
        if self._fraction is not None:
            raise ValueError(
                f"Class labels must be whole numbers, got {self._fraction:g}. For regression, use loss='mse'."
            )
        if self._lowest < 0 or self._highest >= self.class_count:
            label = self._lowest if self._lowest < 0 else self._highest
            raise ValueError(
                f"The module has {self.class_count} outputs, so labels must run from 0 to "
                f"{self.class_count - 1}; got label {label:g}. Renumber them with "
                "numpy.unique(y, return_inverse=True)[1], or widen the last layer."
            )


def _axes_that_fit(output: Tensor, labels: Tensor) -> list[int]:
    without = {1: output.shape[:1] + output.shape[2:], -1: output.shape[:-1]}
    return [axis for axis, shape in without.items() if shape == labels.shape]


def as_column(values: Tensor) -> Tensor:
    return values.unsqueeze(1) if values.ndim == 1 else values


def check_same_shape(who: str, output: Tensor, target: Tensor) -> None:
    if output.shape != target.shape:
        raise ValueError(
            f"{who} needs outputs and targets of one shape, got {tuple(output.shape)} and "
            f"{tuple(target.shape)} in a batch. Reshape the targets or change the last layer; "
            "for class labels, use loss='cross_entropy'."
        )


def _full_precision(output: Tensor) -> torch.dtype:
    return torch.promote_types(output.dtype, torch.float32)
