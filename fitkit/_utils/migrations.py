"""Bringing the files of earlier releases up to the present format, one version at a time."""

from collections.abc import Callable

from fitkit._utils.types import StateDict


def _output_1_to_2(old: StateDict) -> StateDict:
    """Version 1 stored the family of the loss, and a separate flag for what a custom loss's targets looked like."""
    is_inferred = old["family"] in ("custom", "own")
    kind = ("binary" if old["is_multilabel"] else None) if is_inferred else old["family"]
    usual_axis = 1 if old["prefers_torch_layout"] and kind == "classes" else None
    kept = {name: old[name] for name in ("outputs", "class_axis", "ignore_index")}
    return kept | {"kind": kind, "is_inferred": is_inferred, "usual_axis": usual_axis}


def _metrics_1_to_2(old: StateDict) -> StateDict:
    """Version 1 kept each metric's sums under their logged names, and the torchmetrics objects apart."""
    if "meter" not in old:
        return old
    trackers = {
        (name, column.removeprefix(name).removeprefix("/")): {"sums": sums}
        for name, columns in old["meter"]["sums"].items()
        for column, sums in columns.items()
    }
    trackers |= {(name, ""): {"object": state} for name, state in old["meter"]["objects"].items()}
    return old | {"meter": {"has_own_targets": False, "trackers": trackers}}


def _model_1_to_2(old: StateDict) -> StateDict:
    """Version 1 had room for one optimizer and one output."""
    if training := old["training"]:
        optimizer = {"kind": training["optimizer_kind"], "groups": training["groups"], "state": training["optimizer"]}
        training = {
            "optimizers": {"by_glob": {"*": optimizer}, "scaler": training["scaler"], "is_training": False},
            "settings": training["settings"],
            "objective": {"loss_parameters": training["loss_parameters"]},
            "epochs_trained": training["epochs_trained"],
        }
    outputs = {"": _output_1_to_2(old["task"])} if old["task"] else {}
    weights: StateDict = {
        "weights": old["weights"],
        "layer_versions": None,
        "preprocessing": {"declared": None, "encoders": {}},
    }
    return weights | {"feature_names": old["headings"], "outputs": outputs, "training": training}


def _checkpoint_1_to_2(old: StateDict) -> StateDict:
    """Version 1 kept the parts of the fit side by side, and each file's path in the state of its callback."""
    step, completed, batch = old["step"], old["epoch"], old["batch"]
    position = {"epoch": completed + bool(batch), "completed_epochs": completed, "batch": batch}
    masks = {"key": step["mask_key"], "step": step["batches"]}
    fit = {
        "position": position | {"step": step["updates"], "settings": old["epoch_settings"]},
        "history": old["history"],
        "modes": {"training": old["modes"], "held": []},
        "step": {"masks": masks, "updates": step["updates"], "plain_steps_left": 0},
        "callbacks": old["callbacks"],
        "updates": {"has_updated": step["updates"] > 0, "epochs": None},
        "holdout": {"are_classes": True, "is_version_1": True},  # it took any repeated whole numbers for classes
    }
    ranks = [
        {
            "logs": {"of_epoch": rank.get("logs", {}), "of_batches": rank.get("batch_logs", {})},
            "metrics": _metrics_1_to_2(rank.get("tally", {"room": 0})),
            "batches": rank["feed"] | {"earlier_epochs": 0},
            "rng": rank["generators"],
        }
        for rank in old["ranks"]
    ]
    states = [state for state in old["callbacks"].values() if isinstance(state, dict)]
    paths = [state["path"] for state in states if isinstance(state.get("path"), str)]
    kept = {name: old[name] for name in ("other_buffers", "trainable", "identity")}
    return _model_1_to_2(old) | kept | {"details": None, "files": paths, "fit": fit, "ranks": ranks}


# For each kind of file, the step from version 1 to 2, then from 2 to 3, and so on.
MIGRATIONS: dict[str, list[Callable[[StateDict], StateDict]]] = {
    "history": [],
    "result": [],
    "model": [_model_1_to_2],
    "checkpoint": [_checkpoint_1_to_2],
}
