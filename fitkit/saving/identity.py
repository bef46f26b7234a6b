"""Comparing a script with a checkpoint, to decide whether the script may resume it."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property

from fitkit._utils import files, private
from fitkit._utils.code import PYTHON, describe_code, is_users, options_read, plain_options
from fitkit._utils.layers import describe_layer
from fitkit._utils.names import abridged
from fitkit._utils.types import StateDict
from fitkit.config.fit_config import FitConfig
from fitkit.config.train_setup import TrainSetup
from fitkit.data.fingerprint import Fingerprint, differing_parts
from fitkit.data.fit_data import FitData
from fitkit.data.source import Source
from fitkit.objectives.class_weights import ClassWeights

# These follow from the shapes of the weights, or are settings.
_NOT_OPTIONS = ("in_features", "in_channels", "num_features", "dropout")


class Identity:
    """The facts that identify a fit, under the names that an error shows. They are computed only for checkpoints.

    Attributes:
        required: The values that callbacks require to match. A checkpoint that lacks one belongs to another run.
        optional: Values that are compared only if the checkpoint has them.
        scored: Further validation sets, by the prefix of their logged names. Each is compared only if one of those
            names is `monitored`.
    """

    def __init__(
        self,
        setup: TrainSetup,
        config: FitConfig,
        data: FitData,
        weights: ClassWeights | None,
        monitored: Collection[str],
    ) -> None:
        self.setup, self.config, self.data, self.weights = setup, config, data, weights
        self.required: dict[str, object] = {"preprocess": data.schema.preprocessor.declared}
        self.optional: dict[str, object] = {}
        self.scored: dict[str, Source] = {}
        self.monitored = monitored

    @cached_property
    def state(self) -> StateDict:
        """The facts at the start of the fit. Read this once before any callback changes the module or the data."""
        optional = {name: describe_code(value) if callable(value) else value for name, value in self.optional.items()}
        scored = {_scored_name(prefix): source.fingerprint() for prefix, source in self.scored.items()}
        facts = {
            "identity": self._basics() | self.required,
            "details": self._details() | optional,
            "data": self.data.fingerprints() | scored,
            "attributes": _attributes(self.setup),
            "frozen": _frozen(self.setup),
            "python": PYTHON,
        }
        return dict(files.storable(facts, "The run"))

    def differences(self, saved: StateDict) -> dict[str, str]:
        """Describe each fact that differs from the checkpoint."""
        there, here = dict(saved["identity"]), self.state["identity"]
        if self.data.has_val_rows(there["validation rows"]):
            there["validation rows"] = here["validation rows"]
        found = files.differences(there, here)
        # Version 1 recorded only these facts, and did not inspect subclasses or partials of losses.
        if saved["details"] is None:
            unknown = {"label_smoothing"} - there.keys()
            unknown |= {"loss", *self.setup.objective.loss_options()} if there["loss"] == "partial" else set()
            return {name: how for name, how in found.items() if name not in unknown}
        there, here = saved["details"], self.state["details"]
        if saved["python"] != PYTHON:
            there, here = ({n: re.sub(r"\[code \w+\]", "", str(v)) for n, v in side.items()} for side in (there, here))
        found |= _shared_differences(there, here) | _shared_differences(saved["attributes"], self.state["attributes"])
        only_logged = {_scored_name(p) for p in self.scored if not any(name.startswith(p) for name in self.monitored)}
        found |= data_differences(saved["data"], {n: v for n, v in self.state["data"].items() if n not in only_logged})
        # A model that is resumed in the same process already has the layers frozen that its callbacks froze.
        if self.state["frozen"] not in (saved["frozen"], saved["frozen_now"]):
            changed = sorted({*saved["frozen"]} ^ {*self.state["frozen"]})
            found["what is frozen"] = f"{abridged(changed, 3)} in only one of them"
        return found

    def state_dict(self) -> StateDict:
        first, now = self.state["attributes"], files.storable(_attributes(self.setup), "The run")
        fixed = {name: value for name, value in first.items() if now.get(name) == value}  # training changed the rest
        return self.state | {"frozen_now": _frozen(self.setup), "attributes": fixed}

    def _basics(self) -> dict[str, object]:
        setup, options, config, data = self.setup, self.setup.options, self.config, self.data
        return {f"layer {name or '(top)'}": describe_layer(layer) for name, layer in setup.module.named_modules()} | {
            "optimizer": setup.optimizers.name,
            **setup.first_settings,
            "loss": setup.objective.name,
            "metrics": list(setup.objective.metrics),
            "no_decay": sorted(setup.settings.exempt),
            "augment": options.augment is not None,
            "clip_grad_norm": options.clip_grad_norm,
            "accumulate": options.accumulate,
            "precision": options.precision,
            "training rows": data.train.rows,
            "validation rows": data.val and data.val.rows,
            "batches per epoch": config.steps_per_epoch or data.train.steps,
            "batch_size": data.train.steps != 1 and data.train.batch_size,
            "shuffle": config.shuffle,
            "seed": config.seed,
            "class_weight": self.weights and self.weights.weights,
            "processes": data.dist.size,
        }

    def _details(self) -> dict[str, object]:
        """The options of torch's layers, and the user's own code."""
        setup, details = self.setup, dict[str, object]()
        for name, layer in setup.module.named_modules():
            if is_users(type(layer).forward):
                details[f"the forward of {type(layer).__name__}"] = describe_code(
                    type(layer).forward, with_values=False
                )
            elif type(layer).__module__.startswith("torch.nn") and not isinstance(layer, private.Dropout):
                options = plain_options(vars(layer)).items()
                details |= {
                    f"the {key} of {name or '(top)'}": value for key, value in options if key not in _NOT_OPTIONS
                }
        return details | setup.described_code


def data_differences(there: Mapping[str, Fingerprint], here: Mapping[str, Fingerprint]) -> dict[str, str]:
    differing = {name: differing_parts(there[name], here[name]) for name in here if name in there}
    return {f"the {name} data": f"other values in {abridged(parts, 3)}" for name, parts in differing.items() if parts}


def _shared_differences(there: Mapping[str, object], here: Mapping[str, object]) -> dict[str, str]:
    """Compare only the facts that both sides have."""
    return files.differences(*({name: side[name] for name in here if name in there} for side in (there, here)))


def _scored_name(prefix: str) -> str:
    """The word "validation" in a difference tells the monitors that their earlier scores no longer apply."""
    return f"{prefix}* validation"


def _attributes(setup: TrainSetup) -> dict[str, object]:
    """What the user's own `forward` methods read from their layers."""
    own = {name: layer for name, layer in setup.module.named_modules() if is_users(type(layer).forward)}
    return {
        f"the {key} of {name or '(top)'}": v for name, layer in own.items() for key, v in options_read(layer).items()
    }


def _frozen(setup: TrainSetup) -> list[str]:
    parameters = [name for name, parameter in setup.module.named_parameters() if not parameter.requires_grad]
    return parameters + sorted(setup.held)
