"""What a Model knows beside its weights, and how that is saved and loaded."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from fitkit._utils import files
from fitkit._utils.checks import flag
from fitkit._utils.types import PathLike, StateDict
from fitkit.config.train_setup import TrainSetup
from fitkit.data.preprocessing.labels import LabelEncoder
from fitkit.data.preprocessing.preprocessor import Preprocessor
from fitkit.data.schema import InputSchema
from fitkit.objectives.heads import Heads
from fitkit.objectives.probing import probe
from fitkit.saving.saved_model import check_model_state, load_model_state, model_state
from fitkit.saving.weight_files import as_model_state, load_what_fits


@dataclass
class ModelState:
    """How to read the data and the outputs of a module, and how to train it once it is compiled.

    Attributes:
        feature_names: The columns of each frame that the last fit was given.
    """

    preprocessor: Preprocessor
    heads: Heads
    setup: TrainSetup | None = None
    feature_names: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.use_heads(self.heads)

    def use_heads(self, heads: Heads) -> None:
        """A classification loss drops the scaling of a target, and a regression loss drops its classes."""
        for name, encoder in list(self.preprocessor.of_outputs.items()):
            kind = heads[name].loss.kind if name in heads.by_name else None
            if kind and (kind == "values") == isinstance(encoder, LabelEncoder):
                self.preprocessor.forget_target(name)
        self.heads, heads.encoders = heads, self.preprocessor.of_outputs

    def schema(self, module: nn.Module, device: torch.device, check_finite: bool, *, for_loss: bool) -> InputSchema:
        """The rules for reading new data. Targets are checked only `for_loss`."""
        schema = InputSchema(module, device, dict(self.feature_names), flag("check_finite", check_finite))
        schema.preprocessor, schema.target_uses = self.preprocessor, self.heads.target_uses
        schema.probe = partial(probe, module, outputs=list(self.heads.by_name))
        if setup := self.setup:
            schema.prepare, schema.output_names = setup.options.prepare, self.heads.named_losses
            if for_loss:
                setup.objective.prepare(device, schema.target_dtype)
                schema.validate_targets = setup.objective.validate_targets
                schema.needs_targets = setup.objective.is_torch and not setup.options.has_own_step
        return schema

    def saved(self, module: nn.Module) -> StateDict:
        return files.pack("model", model_state(module, self.setup, self.heads, self.feature_names, self.preprocessor))

    def load(self, module: nn.Module, stored: StateDict, name: PathLike) -> None:
        """Take all of a saved model, or nothing if it does not fit."""
        state = as_model_state(name, stored)
        check_model_state(name, state, module, self.setup)
        load_model_state(state, module, self.setup)
        if state["feature_names"] is not None:
            self.feature_names = state["feature_names"]
            self.preprocessor.load_state_dict(state["preprocessing"])
        if self.setup:
            self.setup.settings.end_overrides()  # a schedule's changes do not outlast its fit
            self.setup.optimizers.train(False)
        elif state["outputs"]:
            self.use_heads(Heads.restored(module, state["outputs"]))

    def load_in_part(self, module: nn.Module, stored: StateDict, name: PathLike) -> str:
        """Take the weights that fit, and return a report on the others.

        The preprocessing of the inputs comes with the first layer, and that of the targets with the last.
        """
        state = as_model_state(name, stored)
        loaded, report = load_what_fits(name, state, module)
        first, *_, last = [*module.state_dict()] * 2
        if state["feature_names"] and first in loaded:
            self.feature_names = {key: known for key, known in state["feature_names"].items() if key[0] == "x"}
        if state["preprocessing"] and state["preprocessing"]["encoders"]:
            self.preprocessor.load_state_dict(state["preprocessing"], "x" * (first in loaded) + "y" * (last in loaded))
        if self.setup:
            self.setup.optimizers.forget_weights()
        return report
