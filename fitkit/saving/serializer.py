"""A checkpoint: the saved model, and a mapping of the `state_dict` of each part of the fit."""

import re
from collections.abc import Mapping

from fitkit._utils import files
from fitkit._utils.names import abridged
from fitkit._utils.output_files import OutputFiles
from fitkit._utils.snapshot import Snapshot, restore_snapshot, tensors_of
from fitkit._utils.types import PathLike, StateDict, Stateful
from fitkit.optim.settings import TABLE
from fitkit.saving.identity import Identity
from fitkit.saving.saved_model import check_model_state, load_model_state, load_weights, model_state

# The words in the name of a fact that concern a setting, apart from the setting's own name.
_CONCERNS = {"lr": ("scheduler",), "momentum": ("betas",), "weight_decay": ("no_decay",)}


class FitSerializer:
    """Saves a fit, and checks and loads a saved one.

    Args:
        shared: The parts whose state is the same on every process.
        own: The parts whose state differs between processes. Parts load in the order given.

    Attributes:
        differences: How the script differs from the checkpoint of a resume that is not strict.
    """

    def __init__(self, identity: Identity, shared: Mapping[str, Stateful], own: Mapping[str, Stateful]) -> None:
        self.identity, self.setup, self.data = identity, identity.setup, identity.data
        self.shared, self.own = shared, own
        self.files = OutputFiles(is_writer=self.data.dist.rank == 0)
        self.is_resumed, self.is_strict = False, True
        self.differences: dict[str, str] = {}
        self._waiting: StateDict = {}
        self._name: PathLike = "The checkpoint"

    @property
    def changed_settings(self) -> set[str]:
        """The settings that take their values from the script instead of the checkpoint."""
        words = {word for name in self.differences for word in re.findall(r"\w+", name)}
        return {name for name in TABLE if words & {name, *_CONCERNS.get(name, ()), "optimizer"}}

    def state_dict(self, path: PathLike | None) -> StateDict:
        if self._waiting:
            raise ValueError(
                "A resumed fit cannot be saved in on_train_begin, because the checkpoint loads after that hook. "
                "Skip this save if fit_state.is_resumed is true."
            )
        setup, schema = self.setup, self.data.schema
        state = model_state(setup.module, setup, setup.objective.heads, schema.feature_names, schema.preprocessor)
        state |= self.identity.state_dict() | {
            "other_buffers": {name: t for name, t in tensors_of(setup.module).items() if name not in state["weights"]},
            "trainable": {name: parameter.requires_grad for name, parameter in setup.module.named_parameters()},
            "files": self.files.seen_from(path),
            "fit": {name: part.state_dict() for name, part in self.shared.items()},
            "ranks": self.data.dist.gather({name: part.state_dict() for name, part in self.own.items()}),
        }
        return files.pack("checkpoint", state)

    def request(self, stored: StateDict, path: PathLike | None, strict: bool) -> None:
        """Choose the checkpoint to resume. The weights and optimizers do not change until `load`."""
        if self.is_resumed:
            raise ValueError("A fit can resume from only one checkpoint. Pass resume=True to only one Checkpoint.")
        self._name, self.is_strict = path or self._name, strict
        self._waiting, self.is_resumed = files.unpack(self._name, stored, "checkpoint"), True
        self.files.adopt(self._waiting["files"], path)
        for name in ("position", "history", "holdout"):
            self.shared[name].load_state_dict(self._waiting["fit"][name])
        self.data.adopt_preprocessing(self._waiting["preprocessing"])

    def saved_weights(self) -> Snapshot:
        """Return the checkpoint's weights and buffers. They are available only before `load`."""
        return {**self._waiting["weights"], **self._waiting["other_buffers"]}

    def check(self, epochs: int, is_saved: bool) -> None:
        """Refuse a checkpoint of another run, or files that are in the way."""
        self.data.dist.on_first_rank(self.files.check_locks)
        if saved := self._waiting:
            self._check_checkpoint(saved, epochs)
        else:
            self.data.holdout.check()
            if is_saved:
                self.identity.state_dict()
        self.data.dist.on_first_rank(self.files.check)

    def load(self) -> None:
        saved, self._waiting, module = self._waiting, {}, self.setup.module
        shared, ranks, rank = dict(saved["fit"]), saved["ranks"], self.data.dist.rank
        del shared["position"], shared["history"], shared["holdout"]  # `request` has loaded these
        if not self.differences:
            load_model_state(saved, module, self.setup)
        else:
            self.setup.load_changed(saved["training"], self.differences, self.changed_settings)
            load_weights(saved, module)
            # The saved position in the epoch may not fit the changed script, so that epoch starts again.
            place = ranks[0]["batches"] | {"counts": (ranks[0]["batches"]["counts"][0], 0, 0)}
            own = {"batches": place | {"pass_start": None, "is_finished": False}, "rng": ranks[0]["rng"]}
            ranks = ranks if len(ranks) == self.data.dist.size else [own] + [{}] * (self.data.dist.size - 1)
            ranks = [{"batches": own["batches"]} | ({"rng": each["rng"]} if each else {}) for each in ranks]
        restore_snapshot(module, saved["other_buffers"])
        if "what is frozen" in self.differences or any(name.startswith("layer") for name in self.differences):
            del shared["modes"]
        else:
            for name, parameter in module.named_parameters():
                parameter.requires_grad_(saved["trainable"][name])
        for parts, states in ((self.shared, shared), (self.own, ranks[rank])):
            for name, part in parts.items():
                if name in states:
                    part.load_state_dict(states[name])

    def _check_checkpoint(self, saved: StateDict, epochs: int) -> None:
        check_model_state(self._name, saved, self.setup.module, None)  # shapes must always match
        self.differences = self.identity.differences(saved) | self.setup.optimizers.differences(saved["training"])
        if self.differences and self.is_strict:
            listed = abridged([f"{name}: {how}" for name, how in self.differences.items()], 5)
            raise ValueError(
                f"{self._name} comes from a different model or run. It differs in {listed}. Give a new run a path of "
                "its own. To resume it with this script anyway, use Checkpoint(resume=True, strict=False)."
            )
        position = saved["fit"]["position"]
        if position["epoch"] > epochs:
            raise ValueError(f"{self._name} is at epoch {position['epoch']}, past epochs={epochs}. Raise epochs.")
        if self.differences:
            self.shared["position"].load_state_dict(position | {"batch": 0, "epoch": position["completed_epochs"]})
