"""Testing whether a change helps, by fitting with and without it on the same folds and seeds."""

from collections.abc import Iterable
from numbers import Real

from typing_extensions import Unpack

from fitkit._utils.checks import flag
from fitkit.callbacks.monitor import Mode
from fitkit.data.forms import Data, check_repeatable
from fitkit.data.loaders import length_of
from fitkit.data.split import By, Groups
from fitkit.experiments.fits import Build, FitOptions, Recipe, Task
from fitkit.experiments.folds import folds_for_seeds, given_folds, seeds_of
from fitkit.experiments.judging import Judge, sign_of
from fitkit.experiments.report import Report
from fitkit.experiments.running import Trials, run_fits
from fitkit.experiments.variants import BASELINE, STOPPED_EARLY, Vary, variants_of


def compare(
    build: Build,
    train: Data,
    val: Data | float,
    vary: Vary,
    *,
    seeds: int | Iterable[int] = 5,
    grid: bool = False,
    monitor: str = "val_loss",
    mode: Mode = "auto",
    groups: Groups | tuple[Groups, Groups] = None,
    by: By | None = None,
    jobs: int = 1,
    **fit_options: Unpack[FitOptions],
) -> Report:
    """Fit a baseline and its variants over several seeds, and say which of them are better.

    For each seed, all variants share their initial weights, batch order and rows.

    Args:
        build: Returns a new compiled Model, the baseline.
        train: As for `fit`.
        val: Validation data, or a fraction. With a fraction, each seed is scored on other rows.
        vary: The values to try for each setting or `batch_size`. Any other name labels a dict of settings, or another
            `build`.
        seeds: The number of seeds, or a list of them. An interval needs two or more.
        grid: Try every combination of the settings' values.
        monitor: What to judge by: `"val_loss"`, or a metric such as `"val_auroc"`.
        mode: `"min"`, `"max"`, or `"auto"` to take the direction from the metric.
        groups: As for `cross_validate`. With validation data of its own, a pair: those of `train` and of `val`.
        by: As for `cross_validate`.
        jobs: The number of processes that share the fits. -1 means one for each core.
        **fit_options: Passed to each `fit`, which gets its own copy of the callbacks. `epochs` is required.

    Example:
        ```python
        report = fitkit.compare(build, (X, y), 0.2, {"dropout": [0.2, 0.5]}, seeds=3, epochs=10)
        print(report)
        ```
    """
    if val is None:
        raise ValueError("compare judges by validation loss, so it needs val: data, or a fraction such as 0.2.")
    check_repeatable("train", train)
    check_repeatable("val", val)
    if fit_options.get("steps_per_epoch") and length_of(train) is None:
        raise ValueError("compare ends each fit by evaluating all of train, so train must have a length.")
    baseline = Recipe(build, fit_options)
    variants = variants_of(baseline, vary, flag("grid", grid))
    recipes = {BASELINE: baseline, **variants}
    for recipe in recipes.values():
        recipe.check("compare")
    (sign,) = {sign_of(monitor, mode, recipe.built(0)) for recipe in recipes.values()}
    if isinstance(val, Real | float):
        folds = folds_for_seeds(train, float(val), seeds_of(seeds), by, groups)
    else:
        folds = given_folds(train, val, seeds_of(seeds), by, groups)
    stopped = [fold.with_own_watch() for fold in folds]
    # If one variant must give up rows for its callbacks, all do, or it would not be the only difference.
    if any(recipe.may_act_on_validation() for recipe in recipes.values()):
        folds = stopped
    plan = {name: (recipe, folds) for name, recipe in recipes.items()}
    # Early stopping is the cheapest regularizer, so any other should beat it. It must not watch the scored rows.
    if not baseline.has_stopper and stopped[0].watched is not stopped[0].scored:
        plan = {BASELINE: plan[BASELINE], STOPPED_EARLY: (baseline.with_stopper(), stopped)} | plan

    tasks = [Task(recipe, fold, keep_outputs=monitor != "val_loss") for recipe, own in plan.values() for fold in own]
    judge, unjudged = Judge(monitor, sign, len(plan) - 1), dict(enumerate(plan))
    is_watched = any(recipe.has_stopper and own[0].watched is own[0].scored for recipe, own in plan.values())

    def collect(trials: Trials) -> None:
        """Judge each variant whose fits are all there. The groups come in order, so the baseline is the first."""
        for number, name in list(unjudged.items()):
            places = range(number * len(folds), (number + 1) * len(folds))
            if trials.keys() >= {*places} and (name == BASELINE or BASELINE in judge.rows):
                judge.add(name, *plan[unjudged.pop(number)], [trials.pop(place) for place in places])

    try:
        run_fits(tasks, jobs, "compare", fit_options.get("verbose", "auto"), collect)
    except KeyboardInterrupt as error:
        collect(vars(error).get("trials", {}))
        vars(error)["report"] = Report(judge, is_watched) if BASELINE in judge.rows else None
        raise
    return Report(judge, is_watched)
