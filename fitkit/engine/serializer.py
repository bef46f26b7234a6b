"""What a saved model and a checkpoint hold, and the checks before either is loaded."""

import dataclasses
from typing import Any

from torch import nn

from fitkit._utils import private
from fitkit._utils.files import PathLike
from fitkit._utils.names import abridged
from fitkit._utils.snapshot import restore_snapshot, tensors_of
from fitkit.engine.loop import FitLoop
from fitkit.engine.setup import TrainSetup
from fitkit.objectives.outputs import OutputSpec

State = dict[str, Any]


def model_state(
    module: nn.Module, setup: TrainSetup | None, output_spec: OutputSpec | None, feature_names: State
) -> State:
    state: State = {"weights": module.state_dict(), "headings": feature_names, "training": None}
    state["task"] = output_spec and dataclasses.asdict(output_spec)
    if setup:
        optimizer, names = next(iter(setup.optimizers)), setup.settings.names
        function = setup.objective.loss.function
        state["training"] = {
            "optimizer_kind": type(optimizer).__name__,
            "optimizer": optimizer.state_dict(),
            "groups": [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups],
            "settings": setup.settings.state_dict(),
            "scaler": setup.optimizers.scaler and setup.optimizers.scaler.state_dict(),
            "loss_parameters": dict(function.named_parameters()) if isinstance(function, nn.Module) else {},
            "epochs_trained": setup.epochs_trained,
        }
    return state


def check_model_state(path: PathLike, state: State, module: nn.Module, setup: TrainSetup | None) -> None:
    saved, present = state["weights"], module.state_dict()
    lazy = {name for name, value in present.items() if nn.parameter.is_lazy(value)}
    shapes: list[State] = [
        {f"weight {name}": tuple(getattr(value, "shape", ())) for name, value in side.items() if name not in lazy}
        for side in (saved, present)
    ]
    if setup and (training := state["training"]):
        held = {setup.settings.names[p] for group in next(iter(setup.optimizers)).param_groups for p in group["params"]}
        saved_names = {name for group in training["groups"] for name in group}
        shapes[0] |= {"optimizer": training["optimizer_kind"], "optimized alone": sorted(saved_names - held)}
        shapes[1] |= {
            "optimizer": type(next(iter(setup.optimizers))).__name__,
            "optimized alone": sorted(held - saved_names),
        }
    check_same(path, *shapes)


def load_model_state(state: State, module: nn.Module, setup: TrainSetup | None, *, mid_fit: bool) -> None:
    module.load_state_dict(state["weights"])
    if not (setup and (training := state["training"])):
        return
    optimizer = next(iter(setup.optimizers))
    parameters = {name: parameter for parameter, name in setup.settings.names.items()}
    optimizer.param_groups[:] = [{"params": [parameters[name] for name in group]} for group in training["groups"]]
    optimizer.load_state_dict(training["optimizer"])
    setup.settings.load_state_dict(training["settings"], mid_fit=mid_fit)
    if setup.optimizers.scaler and training["scaler"]:
        setup.optimizers.scaler.load_state_dict(training["scaler"])
    if training["loss_parameters"] and isinstance(setup.objective.loss.function, nn.Module):
        restore_snapshot(setup.objective.loss.function, training["loss_parameters"])
    setup.epochs_trained = training["epochs_trained"]
    for name in ("class_axis", "is_multilabel", "outputs"):
        if getattr(setup.objective.loss.output_spec, name) is None:
            setattr(setup.objective.loss.output_spec, name, state["task"][name])


def identity(run: FitLoop) -> State:
    """What must be the same for a checkpoint to continue this run."""
    setup, config, options = run.setup, run.config, run.setup.options
    facts: State = {f"layer {name or '(top)'}": _describe(layer) for name, layer in setup.module.named_modules()}
    facts |= {
        "optimizer": type(next(iter(setup.optimizers))).__name__,
        **setup.first_settings,
        "loss": setup.objective.loss.name,
        "metrics": list(setup.objective.metrics),
        "no_decay": sorted(setup.settings.exempt),
        "augment": options.augment is not None,
        "clip_grad_norm": options.clip_grad_norm,
        "accumulate": options.accumulate,
        "precision": options.precision,
        "training rows": run.data.train.rows,
        "validation rows": run.data.val and run.data.val.rows,
        "batches per epoch": run.feed.length,
        "batch_size": run.data.train.steps != 1 and run.data.train.batch_size,
        "shuffle": config.shuffle,
        "seed": config.seed,
        "class_weight": run.class_weights and run.class_weights.weights,
        "processes": run.dist.size,
    }
    return facts


def check_same(path: PathLike, saved: State, present: State) -> None:
    differences = [
        f"{name}: {saved.get(name)} there, {present.get(name)} here"
        for name in saved | present
        if saved.get(name) != present.get(name)
    ]
    if differences:
        raise ValueError(f"{path} comes from a different model or run. It differs in {abridged(differences, 5)}.")


def run_state(run: FitLoop) -> State:
    """Everything needed to go on as if never stopped. Every process must call this."""
    setup = run.setup
    state = model_state(setup.module, setup, setup.objective.loss.output_spec, run.data.schema.feature_names)
    mine = {"generators": run.rng.state_dict(), "feed": run.feed.state_dict()}
    if run.batch:
        mine |= {"tally": run.accumulator.state_dict(), "logs": run.logs, "batch_logs": run.batch_logs}
    callbacks = {name: callback.state_dict() for name, callback in run.hooks.by_name().items()}
    return state | {
        "other_buffers": {n: t for n, t in tensors_of(setup.module).items() if n not in state["weights"]},
        "trainable": {name: parameter.requires_grad for name, parameter in setup.module.named_parameters()},
        "modes": run.modes.state_dict()["training"],
        "epoch": run.epoch,
        "batch": run.batch,
        "epoch_settings": run.epoch_settings,
        "step": {"updates": run.updates, "fast": run.step.state_dict()},
        "history": run.history.state_dict(),
        "callbacks": {name: saved for name, saved in callbacks.items() if saved},
        "ranks": run.dist.gather(mine),
    }


def load_run_state(run: FitLoop, state: State) -> None:
    module = run.setup.module
    load_model_state(state, module, run.setup, mid_fit=True)
    restore_snapshot(module, state["other_buffers"])
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(state["trainable"][name])
    run.modes.load_state_dict({"training": state["modes"]})
    run.epoch, run.batch, run.epoch_settings = state["epoch"], state["batch"], state["epoch_settings"]
    step = state["step"]
    run.updates = step["updates"]
    masks = {"key": step.get("mask_key"), "step": step.get("batches")}
    run.step.load_state_dict(step.get("fast", {"masks": masks, "updates": run.updates, "plain_steps_left": 0}))
    run.history.load_state_dict(state["history"])
    if run.history.stop_reason != "early_stopping":
        run.history.stop_reason = None
    run.model.epoch, run.model.stop_training = run.epoch, run.history.stop_reason is not None
    for name, callback in run.hooks.by_name().items():
        if name in state["callbacks"]:
            callback.load_state_dict(state["callbacks"][name])
    mine = state["ranks"][run.dist.rank]
    if run.batch:
        run.accumulator.load_state_dict(mine["tally"])
        run.logs = mine["logs"]
        run.batch_logs.update(mine["batch_logs"])
    run.feed.load_state_dict(mine["feed"])
    run.rng.load_state_dict(mine["generators"])


def _describe(layer: nn.Module) -> str:
    # Dropout rates are settings, a lazy layer changes its name, and a user's repr may hold anything.
    kind = getattr(layer, "cls_to_become", None) or type(layer)
    has_own_tensors = any(private.members(layer)[:2])
    is_described = kind.__module__.startswith("torch.nn") and not isinstance(layer, private.Dropout)
    return f"{kind.__name__}({layer.extra_repr()})" if is_described and not has_own_tensors else kind.__name__
