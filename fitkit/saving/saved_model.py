"""What a saved model holds, and the check before it is loaded."""

from torch import nn

from fitkit._utils import private
from fitkit._utils.files import check_same, differences
from fitkit._utils.types import PathLike, StateDict
from fitkit.config.train_setup import TrainSetup
from fitkit.data.preprocessing.preprocessor import Preprocessor
from fitkit.objectives.heads import Heads


def model_state(
    module: nn.Module,
    setup: TrainSetup | None,
    heads: Heads,
    feature_names: dict[str, list[str]],
    preprocessor: Preprocessor,
) -> StateDict:
    weights = module.state_dict()
    return {
        "weights": weights,
        "layer_versions": private.layer_versions(weights),
        "feature_names": feature_names,
        "preprocessing": preprocessor.state_dict(),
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
    of_optimizers = setup.optimizers.differences(state["training"]) if setup and state["training"] else {}
    check_same(path, differences(saved, present) | of_optimizers)


def load_weights(state: StateDict, module: nn.Module, strict: bool = True) -> None:
    """Load the weights with torch's version of each layer. Files of version 1 have none, so use the current ones."""
    versions = state["layer_versions"] or private.layer_versions(module.state_dict())
    module.load_state_dict(private.with_layer_versions(state["weights"], versions), strict=strict)


def load_model_state(state: StateDict, module: nn.Module, setup: TrainSetup | None) -> None:
    if setup and state["training"]:
        setup.load_state_dict(state["training"])
        setup.objective.heads.load_state_dict(state["outputs"])
    load_weights(state, module)
    if setup and not state["training"]:
        setup.optimizers.forget_weights()
