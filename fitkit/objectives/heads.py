"""The heads of a model by name, as `compile` declares them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from torch import nn

from fitkit._utils.checks import number, one_of, whole_number
from fitkit._utils.layers import last_width
from fitkit._utils.names import abridged
from fitkit._utils.types import StateDict
from fitkit.data.batch import outline, parts_of
from fitkit.data.preprocessing.labels import LabelEncoder
from fitkit.data.preprocessing.preprocessor import Encoder, TargetUse
from fitkit.objectives import hugging_face
from fitkit.objectives.forward import Caller
from fitkit.objectives.function_losses import as_loss
from fitkit.objectives.head import Declaration, Head
from fitkit.objectives.losses import Loss, LossLike, TorchLoss
from fitkit.objectives.outputs import OutputSpec

SOLE_OUTPUT = ""  # the name of the module's whole output, when a single loss takes it
T = TypeVar("T")
PerOutput: TypeAlias = Mapping[str, T] | Mapping[int, T] | Sequence[T]


class Heads:
    """One head for the whole output, or one for each of its parts. The parts of a tuple are named "0", "1" and so on.

    With one loss and several targets, each target gets a head when it is first seen.

    Attributes:
        by_name: The heads so far.
        sole: The head of the whole output, unless each part was given a loss of its own.
        caller: Calls the module.
        encoders: How the targets of some outputs were turned into numbers.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: LossLike | PerOutput[LossLike],
        loss_weights: PerOutput[float] | None = None,
        outputs: object = None,
        ignore_index: object = None,
        shift_labels: object = None,
        is_augmented: bool = False,
    ) -> None:
        is_per_output = isinstance(loss, Mapping | list | tuple)
        given = parts_of(loss) if is_per_output else {SOLE_OUTPUT: loss}
        self.names = list(given) if is_per_output else []
        self._options = {"outputs": outputs, "ignore_index": ignore_index, "shift_labels": shift_labels}
        self._weights = _checked_weights(loss_weights, self.names)
        self.caller = Caller(module, _of_output(ignore_index, SOLE_OUTPUT))
        self._is_augmented = is_augmented
        self._earlier: StateDict = {}
        self.encoders: dict[str, Encoder] = {}
        self.by_name: dict[str, Head] = {}
        for name, each in given.items():
            if each is not None or not is_per_output:
                declared = self._declaration(name, last_width(module) if not is_per_output else None)
                usual_axis = declared.usual_axis if isinstance(each, str | None) else 1
                self.by_name[name] = self._head(as_loss(each), declared, usual_axis)
        self.sole = self.by_name.get(SOLE_OUTPUT) if not is_per_output else None
        self._scored = list(self.by_name)
        self._is_shared = self.sole is not None and isinstance(self.sole.loss, TorchLoss)
        if not self.by_name:
            raise ValueError(f"Some output must have a loss, got loss={loss!r}.")
        if self._weights and self.sole and not self._is_shared:
            raise ValueError(
                "loss_weights weighs the losses of several outputs, but this one loss takes them all. Give each output "
                "its own, as in loss=['cross_entropy', 'mse']."
            )
        if is_per_output:
            self._check_names(self.names)

    @classmethod
    def restored(cls, module: nn.Module, state: StateDict) -> "Heads":
        """Rebuild the heads of a saved model. They describe the outputs, but have no losses."""
        heads = cls(module, None)
        for name, saved in state.items():
            heads[name].spec = OutputSpec(**saved)
        return heads

    def __getitem__(self, name: str) -> Head:
        """Return the head of an output, and create it on first use. Metrics need one even if there is no loss."""
        if name not in self.by_name:
            shared = self.sole if self.sole and self._is_shared else None
            declared = self._declaration(name, None)
            usual_axis = shared.declared.usual_axis if shared else declared.usual_axis
            self.by_name[name] = head = self._head(shared.loss if shared else Loss(), declared, usual_axis)
            if name in self._earlier:
                head.load_state_dict(self._earlier[name])
        return self.by_name[name]

    @property
    def losses(self) -> dict[str, Loss]:
        """The losses that were declared."""
        return {name: self.by_name[name].loss for name in self._scored}

    @property
    def named_losses(self) -> list[str]:
        """The outputs that were each given a loss."""
        return [] if self.sole else self._scored

    @property
    def options(self) -> dict[str, str]:
        """The options of `compile` that change the loss, as text."""
        given = {"loss_weights": self._weights or None, **self._options, "outputs": None}
        return {f"compile's {name}": repr(value) for name, value in given.items() if value is not None}

    @property
    def are_classes(self) -> bool | None:
        """Whether the targets are class labels, judged by the loss or the last layer's width. `None` if unknown."""
        if self.sole is None or self.sole.loss.kind is None:
            return False if self.sole and self.sole.declared.width == 1 else None
        return self.sole.loss.kind != "values"

    def are_several(self, target: Any) -> bool:
        """Whether a batch with these targets has a loss for each of several outputs."""
        return self.sole is None or (self._is_shared and isinstance(target, tuple | list | Mapping))

    def targets(self, target: Any) -> dict[str, Any]:
        """The targets of each output that has a loss."""
        parts = self.targets_for_metrics(target)
        if self.sole:
            self._check_names(list(parts))
        return parts if self.sole else {name: parts[name] for name in self._scored}

    def targets_for_metrics(self, target: Any) -> dict[str, Any]:
        """Return all targets under the names of their outputs. A single tensor is shared by all outputs."""
        parts = parts_of(target)
        if self.sole:
            return parts
        if not parts:
            return dict.fromkeys(self.names, target)
        if not isinstance(target, Mapping) and len(parts) in (len(self.names), len(self._scored)):
            names = self.names if len(parts) == len(self.names) else self._scored
            parts = parts_of(target, names) if hasattr(target, "_fields") else dict(zip(names, target, strict=True))
        elif not isinstance(target, Mapping) and len(self._scored) == 1:
            parts = {self._scored[0]: target}
        if not parts.keys() >= set(self._scored) or not (isinstance(target, Mapping) or parts.keys() <= {*self.names}):
            raise ValueError(
                f"There are losses for the outputs {abridged(self._scored)}, but the targets are {outline(target)}. "
                "Give each of those outputs its targets, under the same name or in the same order."
            )
        return parts

    def target_uses(self, names: Any) -> dict[str, TargetUse]:
        """Describe how the losses use each array of targets. `names` mirrors the targets, with names for arrays."""
        parts = self.targets(names) if self.are_several(names) else {SOLE_OUTPUT: names}
        uses = {}
        for name in {part for part in parts.values() if isinstance(part, str)}:
            outputs = [output for output, part in parts.items() if part == name]
            heads = [self[output] for output in outputs]
            can_scale = all(head.loss.works_in_any_units for head in heads)
            are_values = any(head.loss.kind == "values" for head in heads)
            uses[name] = TargetUse(outputs, are_values, can_scale, heads[0].declared.ignore_index)
        return uses

    def check_classes(self) -> None:
        """Check that each output has one column for each text label. Call this after the first batch."""
        for name, encoder in self.encoders.items():
            spec = self.by_name[name].spec if name in self.by_name else OutputSpec()
            if isinstance(encoder, LabelEncoder) and spec.ndim and len(encoder.classes) != (spec.class_count or 2):
                raise ValueError(
                    f"The labels have {len(encoder.classes)} classes, {abridged(encoder.classes)}, but the module's "
                    f"outputs tell {spec.class_count or 2} apart. Give it one output for each class, or name all "
                    "classes before the fit: model.classes = [...]."
                )

    def outputs(self, output: Any, names: Sequence[str]) -> dict[str, Any]:
        """Split what the module returned into named outputs, and check that `names` are among them."""
        parts = parts_of(output, names)
        is_positional = isinstance(output, tuple | list) and all(name.isdigit() for name in names)
        if not parts.keys() >= set(names) or (is_positional and len(output) != len(self.names or names)):
            raise ValueError(
                f"The losses and targets are for the outputs {abridged(self.names or names)}, but the module returned "
                f"{outline(output)}. Use a list of losses for a tuple of outputs, with None for an output that has no "
                "loss, and a dict of losses for a dict of outputs."
            )
        return parts

    def check_one_output(self) -> None:
        self._check_names([])

    def state_dict(self) -> StateDict:
        return {name: head.state_dict() for name, head in self.by_name.items()}

    def load_state_dict(self, state: StateDict) -> None:
        for name, saved in state.items():
            self[name].load_state_dict(saved)

    def inherit(self, earlier: "Heads") -> None:
        """Keep what was inferred from the targets under an earlier `compile`, but not that call's options."""
        self._earlier = {name: state | {"outputs": None} for name, state in earlier.state_dict().items()}
        self.load_state_dict({name: self._earlier[name] for name in self._earlier.keys() & self.by_name.keys()})

    def _declaration(self, name: str, width: int | None) -> Declaration:
        outputs, ignore_index, shift = (_of_output(option, name) for option in self._options.values())
        one_of("outputs", outputs, (None, "logits", "log_probs", "probs"))
        if not isinstance(shift, bool | None):
            raise TypeError(f"shift_labels must be True or False, got {shift!r}.")
        if ignore_index is not None:
            ignore_index = whole_number("ignore_index", ignore_index, least=None)
        elif self.caller.is_theirs:
            ignore_index = hugging_face.void_label(self.caller.pretrained)
        is_causal = name == SOLE_OUTPUT and self.caller.is_causal
        is_text = getattr(self.caller.pretrained, "main_input_name", None) == "input_ids"
        usual_axis = -1 if is_text else None
        weight = self._weights.get(name, 1.0)
        return Declaration(weight, outputs, ignore_index, shift, usual_axis, is_causal, width, self._is_augmented)

    def _head(self, loss: Loss, declared: Declaration, usual_axis: int | None) -> Head:
        """Build a head. An `outputs=` that was given once for all heads does not apply to a regression head."""
        if self.names and isinstance(self._options["outputs"], str) and loss.kind and not loss.outputs:
            declared = replace(declared, outputs=None)
        if self.caller.is_theirs and loss.kind is None:
            declared = replace(declared, outputs=declared.outputs or "logits")
        usual_axis = declared.usual_axis or (usual_axis if loss.kind == "classes" else None)
        return Head(loss, replace(declared, usual_axis=usual_axis))

    def _check_names(self, names: list[str]) -> None:
        for option, given in {"loss_weights": self._weights, **self._options}.items():
            if unknown := [name for name in parts_of(given) if name not in names]:
                found = f"the outputs are {abridged(names)}" if names else "the module has one output"
                raise ValueError(f"{option} names the output {unknown[0]!r}, but {found}.")


def _of_output(option: object, name: str) -> Any:
    return parts_of(option).get(name) if isinstance(option, Mapping | list | tuple) else option


def _checked_weights(loss_weights: object, names: list[str]) -> dict[str, float]:
    if not isinstance(loss_weights, Mapping | list | tuple | None):
        raise TypeError(f"loss_weights must be a list or dict with a number for each output, got {loss_weights!r}.")
    weights = parts_of(loss_weights)
    if names and isinstance(loss_weights, list | tuple):
        if len(weights) != len(names):
            raise ValueError(f"loss_weights must have one number for each of the {len(names)} losses, got {weights}.")
        weights = dict(zip(names, loss_weights, strict=True))
    return {name: number(f"The loss weight of {name!r}", weight) for name, weight in weights.items()}
