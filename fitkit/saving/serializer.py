"""A checkpoint: the saved model, and a mapping of the `state_dict` of each part of the fit."""

from collections.abc import Mapping

from fitkit._utils import files
from fitkit._utils.layers import describe_layer
from fitkit._utils.output_files import OutputFiles
from fitkit._utils.snapshot import restore_snapshot, tensors_of
from fitkit._utils.types import PathLike, StateDict, Stateful
from fitkit.config.fit_config import FitConfig
from fitkit.config.train_setup import TrainSetup
from fitkit.data.fit_data import FitData
from fitkit.objectives.class_weights import ClassWeights
from fitkit.saving.saved_model import check_model_state, load_model_state, model_state


class FitSerializer:
    """Saves a fit, and checks and loads a saved one.

    Args:
        identity: What must be the same for a checkpoint to continue this fit.
        shared: The parts whose state is the same on every process.
        own: The parts of which each process has its own. Parts load in the order given.
    """

    def __init__(
        self,
        setup: TrainSetup,
        data: FitData,
        identity: dict[str, object],
        shared: Mapping[str, Stateful],
        own: Mapping[str, Stateful],
    ) -> None:
        self.setup, self.data, self.identity, self.shared, self.own = setup, data, identity, shared, own
        self.files = OutputFiles()
        self.is_resumed = False
        self._waiting: StateDict = {}
        self._name: PathLike = "The checkpoint"

    def state_dict(self, path: PathLike | None) -> StateDict:
        if self._waiting:
            raise ValueError("A resumed fit cannot be saved before it has loaded, which follows on_train_begin.")
        setup = self.setup
        state = model_state(setup.module, setup, setup.objective.heads, self.data.schema.feature_names)
        state |= {
            "other_buffers": {name: t for name, t in tensors_of(setup.module).items() if name not in state["weights"]},
            "trainable": {name: parameter.requires_grad for name, parameter in setup.module.named_parameters()},
            "identity": self.identity,
            "files": self.files.seen_from(path),
            "fit": {name: part.state_dict() for name, part in self.shared.items()},
            "ranks": self.data.dist.gather({name: part.state_dict() for name, part in self.own.items()}),
        }
        return files.pack("checkpoint", state)

    def request(self, stored: StateDict, path: PathLike | None) -> None:
        """Note a checkpoint to go on from. Only what belongs to this fit alone changes before `load`."""
        if self.is_resumed:
            raise ValueError("A fit can go on from only one checkpoint. Give only one Checkpoint resume=True.")
        self._name = path or self._name
        self._waiting, self.is_resumed = files.unpack(self._name, stored, "checkpoint"), True
        self.files.adopt(self._waiting["files"], path)
        for name in ("position", "history", "holdout"):
            self.shared[name].load_state_dict(self._waiting["fit"][name])

    def check(self, epochs: int) -> None:
        """Refuse a checkpoint of another run, or files that are in the way."""
        if saved := self._waiting:
            if self.data.has_val_rows(saved["identity"]["validation rows"]):
                saved["identity"]["validation rows"] = self.identity["validation rows"]
            files.check_same(self._name, saved["identity"], files.storable(self.identity, "The run"))
            check_model_state(self._name, saved, self.setup.module, self.setup)
            if (reached := saved["fit"]["position"]["epoch"]) > epochs:
                raise ValueError(f"{self._name} is at epoch {reached}, past epochs={epochs}. Raise epochs.")
        else:
            self.data.holdout.check()
        self.data.dist.on_first_rank(self.files.check)

    def load(self) -> None:
        saved, self._waiting, module = self._waiting, {}, self.setup.module
        load_model_state(saved, module, self.setup)
        restore_snapshot(module, saved["other_buffers"])
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(saved["trainable"][name])
        for parts, states in ((self.shared, saved["fit"]), (self.own, saved["ranks"][self.data.dist.rank])):
            for name, part in parts.items():
                part.load_state_dict(states[name])


def identity(setup: TrainSetup, config: FitConfig, data: FitData, weights: ClassWeights | None) -> dict[str, object]:
    """The facts of a fit that a checkpoint must share with it, under the names that a refusal shows."""
    options = setup.options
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
        "class_weight": weights and weights.weights,
        "processes": data.dist.size,
    }
