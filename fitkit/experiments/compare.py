"""Does a change help? The same seeds with and without it."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any, TypeAlias, TypedDict

import torch
from typing_extensions import Unpack

from fitkit._utils.checks import require, whole_number
from fitkit._utils.devices import choose_device
from fitkit._utils.rng import ONE_FIT_AT_A_TIME, RNGState, derive_seed
from fitkit.callbacks.schedule import Schedule
from fitkit.callbacks.tensorboard import TensorBoard
from fitkit.data.forms import BatchSize, Data, check_repeatable
from fitkit.data.loaders import length_of
from fitkit.data.split import split
from fitkit.display.progress import Verbose
from fitkit.engine.callback_list import Callbacks, flatten
from fitkit.experiments.report import BASELINE, Report, Trial
from fitkit.model import Model
from fitkit.objectives.class_weights import ClassWeightSpec
from fitkit.optim.settings import HAS_DROPOUT, SettingValue, check_name

Changes: TypeAlias = dict[str, SettingValue]
Vary: TypeAlias = Mapping[str, SettingValue | Iterable[SettingValue]]


class FitOptions(TypedDict, total=False):
    """The keywords of `Model.fit` that `compare` passes on."""

    epochs: int
    callbacks: Callbacks
    batch_size: BatchSize
    shuffle: bool
    class_weight: ClassWeightSpec | None
    val_every: int
    steps_per_epoch: int | None
    eval_train: bool
    check_finite: bool
    verbose: Verbose


def compare(
    build: Callable[[], Model],
    train: Data,
    val: Data | float,
    vary: Vary,
    *,
    seeds: int | Iterable[int] = 5,
    jobs: int = 1,
    **fit_options: Unpack[FitOptions],
) -> Report:
    """Fit a baseline, and variants that each differ from it in one setting, over several seeds.

    For each seed, all variants share their initial weights, batch order and split.

    Args:
        build: Returns a new compiled Model, the baseline.
        train: As for `fit`.
        val: As for `fit`.
        vary: The values to try for each setting.
        seeds: How many, or which. An interval needs two or more.
        jobs: Fits to run side by side on joblib; -1 for one per core.
        **fit_options: For each `fit`. Each gets its own copy of the callbacks.

    Example:
        ```python
        report = fitkit.compare(build, (X, y), 0.2, {"dropout": [0.2, 0.5]}, seeds=3, epochs=10)
        print(report)
        ```
    """
    if val is None:
        raise ValueError("compare judges by validation loss, so it needs val: data, or a fraction such as 0.2.")
    if "seed" in fit_options:
        raise TypeError("compare sets the seed of each fit itself. Use seeds=5 or seeds=[0, 1, 2].")
    chosen = list(seeds) if isinstance(seeds, Iterable) else list(range(whole_number("seeds", seeds)))
    if not chosen or len({whole_number("A seed", seed, least=0) for seed in chosen}) < len(chosen):
        raise ValueError(f"seeds must be a count, or different numbers; got {chosen}.")
    check_repeatable("train", train)
    check_repeatable("val", val)
    if fit_options.get("steps_per_epoch") and length_of(train) is None:
        raise ValueError("compare ends each fit by evaluating all of train, so train must have a length.")
    if isinstance(val, Real | float):
        train, val = split(train, float(val))
    variants = _variants(vary)
    _check_callbacks(fit_options.get("callbacks"), vary)
    _check_build(build, variants)

    shared = build, train, val, {"verbose": 0, **fit_options}, torch.get_num_threads()
    tasks = [(changes, seed) for changes in variants.values() for seed in chosen]
    if jobs == 1:
        trials = [_fit(*shared, *task) for task in tasks]
    else:
        joblib = require("joblib", "compare(jobs=...)")
        with _sleeping_threads():
            trials = joblib.Parallel(n_jobs=jobs)(joblib.delayed(_fit)(*shared, *task) for task in tasks)
    in_order = iter(trials)
    return Report({name: [next(in_order) for _ in chosen] for name in variants})


def _variants(vary: Vary) -> dict[str, Changes]:
    if not isinstance(vary, Mapping) or not vary:
        raise ValueError(f"vary must map settings to values, as in {{'dropout': [0.2, 0.5]}}; got {vary!r}.")
    variants: dict[str, Changes] = {BASELINE: {}}
    for name, values in vary.items():
        check_name(name)
        listed = list(values) if isinstance(values, Iterable) and not isinstance(values, Mapping | str) else [values]
        labels = [f"{name}={value}" for value in listed]
        if not labels or len(set(labels)) < len(labels):
            raise ValueError(f"vary must give {name} one or more different values, got {values!r}.")
        variants |= {label: {name: value} for label, value in zip(labels, listed, strict=True)}
    return variants


def _check_callbacks(callbacks: Callbacks, vary: Vary) -> None:
    for callback in flatten(callbacks):
        if hasattr(callback, "overwrite") or isinstance(callback, TensorBoard):
            raise ValueError(
                f"Every fit of compare would write to the one path of {type(callback).__name__}. "
                "Leave it out: the report keeps each History."
            )
        for name, course in callback.settings.items() if isinstance(callback, Schedule) else ():
            if name in vary and (not isinstance(course, Mapping) or 1 in course):
                raise ValueError(f"Both vary and a Schedule would set {name} from the start. Keep one of them.")


def _check_build(build: Callable[[], Model], variants: Mapping[str, Changes]) -> None:
    """Find a refused setting or a shared module now, not after the baseline's fits."""
    if isinstance(build, Model) or not callable(build):
        raise TypeError(f"build must be a function that returns a new compiled Model, got {build!r}.")
    first, second = _built(build, 0), _built(build, 0)

    def changeable(model: Model) -> set[object]:
        layers = {layer for layer in model.module.modules() if isinstance(layer, HAS_DROPOUT)}
        return {*layers, *model.module.buffers(), *(p for p in model.module.parameters() if p.requires_grad)}

    if changeable(first) & changeable(second):
        raise ValueError(
            "build must make a new module each time, or each fit would go on from the last. "
            "Use copy.deepcopy for a part that it does not build."
        )
    for changes in variants.values():
        first.set(**changes)


def _built(build: Callable[[], Model], seed: int) -> Model:
    with RNGState(choose_device(torch.nn.Identity(), "auto")).seeded(derive_seed(seed, 0)):
        model = build()
    if not isinstance(model, Model) or model.optimizer is None:
        raise TypeError(f"build must return a compiled Model, as fitkit.Model(net).compile(...) does; got {model!r}.")
    return model


def _fit(
    build: Callable[[], Model], train: Data, val: Data, options: Any, threads: int, changes: Changes, seed: int
) -> Trial:
    with ONE_FIT_AT_A_TIME:
        if torch.get_num_threads() != threads:  # sums are rounded differently on another number of threads
            torch.set_num_threads(threads)
        model = _built(build, seed).set(**changes)
        options = {**options, "callbacks": copy.deepcopy(options.get("callbacks", ()))}
        reading = {name: options[name] for name in ("batch_size", "collate_fn", "check_finite") if name in options}
        with RNGState(model.device, getattr(train, "generator", None)).seeded(seed):
            try:
                history = model.fit(train, val, seed=seed, **options)
            except FloatingPointError:
                assert model.history is not None
                return Trial(model.history, math.nan, math.nan)
            return Trial(history, *(model.evaluate(data, **reading)["loss"] for data in (train, val)))


@contextmanager
def _sleeping_threads() -> Iterator[None]:
    """Workers start with this environment. Threads that spin while they wait would starve each other."""
    is_chosen = "OMP_WAIT_POLICY" in os.environ
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        yield
    finally:
        if not is_chosen:
            del os.environ["OMP_WAIT_POLICY"]
