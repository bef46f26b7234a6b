"""What a saved model holds, and the check before it is loaded."""

from torch import nn

from fitkit._utils.files import check_same
from fitkit._utils.types import PathLike, StateDict
from fitkit.config.train_setup import TrainSetup
from fitkit.objectives.heads import Heads


def model_state(
    module: nn.Module, setup: TrainSetup | None, heads: Heads, feature_names: dict[str, list[str]]
) -> StateDict:
    return {
        "weights": module.state_dict(),
        "feature_names": feature_names,
        "outputs": heads.state_dict(),
        "training": setup and setup.state_dict(),
    }


def check_model_state(path: PathLike, state: StateDict, module: nn.Module, setup: TrainSetup | None) -> None:
    weights = module.state_dict()
    lazy = {name for name, value in weights.items() if nn.parameter.is_lazy(value)}
    saved, present = (
        {f"weight {name}": tuple(getattr(value, "shape", ())) for name, value in side.items() if name not in lazy}
        for side in (state["weights"], weights)
    )
    there, here = (
        setup.optimizers.contrast(state["training"]["optimizers"]) if setup and state["training"] else ({}, {})
    )
    check_same(path, saved | there, present | here)


def load_model_state(state: StateDict, module: nn.Module, setup: TrainSetup | None) -> None:
    if setup and state["training"]:
        setup.load_state_dict(state["training"])
        setup.objective.heads.load_state_dict(state["outputs"])
    module.load_state_dict(state["weights"])
    if setup and not state["training"]:
        setup.optimizers.forget_weights()
