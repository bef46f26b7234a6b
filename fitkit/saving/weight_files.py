"""Reading the weights of any file that fitkit writes, and taking those that fit a module."""

from collections.abc import Mapping

from torch import Tensor, nn

from fitkit._utils import files, private
from fitkit._utils.names import abridged
from fitkit._utils.types import PathLike, StateDict
from fitkit.saving.saved_model import load_weights


def as_model_state(path: PathLike, stored: object) -> StateDict:
    """A saved model, a checkpoint, or a plain `state_dict` such as `SaveBest` writes."""
    if isinstance(stored, Mapping) and "format" not in stored and any(isinstance(v, Tensor) for v in stored.values()):
        weights = {"weights": stored, "layer_versions": private.layer_versions(stored)}
        return weights | {"feature_names": None, "preprocessing": None, "outputs": None, "training": None}
    return files.unpack(path, stored, "model", "checkpoint")


def load_what_fits(path: PathLike, state: StateDict, module: nn.Module) -> tuple[set[str], str]:
    """Load the weights that have the module's names and shapes. Returns their names, and a report on the others."""
    own, saved = module.state_dict(), state["weights"]
    misfits = {
        name: f"{name} ({_shape(saved[name])} there, {_shape(value)} here)"
        for name, value in own.items()
        if name in saved and not nn.parameter.is_lazy(value) and _shape(saved[name]) != _shape(value)
    }
    fitting = {name: saved[name] for name in own if name in saved and name not in misfits}
    if not fitting:
        raise ValueError(f"No weight of {path} fits. It has {abridged(saved, 5)}, and the module {abridged(own, 5)}.")
    load_weights(state | {"weights": fitting}, module, strict=False)
    others = {
        "Of another shape": list(misfits.values()),
        "Not in the file": [name for name in own if name not in saved],
        "Not in the module": [name for name in saved if name not in own],
    }
    notes = "".join(f" {title}: {abridged(names)}." for title, names in others.items() if names)
    return set(fitting), f"Loaded {len(fitting)} of the module's {len(own)} tensors from {path}.{notes}"


def _shape(value: object) -> str:
    return "x".join(map(str, getattr(value, "shape", ())))
