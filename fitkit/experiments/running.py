"""Running the fits of an experiment: together where they can be stacked, and in several processes if asked."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias

import torch

from fitkit._utils.checks import require
from fitkit._utils.devices import choose_device
from fitkit._utils.rng import ONE_FIT_AT_A_TIME, RNGState
from fitkit.accel.accelerator import OpenFit
from fitkit.accel.stacking.admission import TOO_FEW, is_small
from fitkit.accel.stacking.groups import FEWEST_MEMBERS, MOST_MEMBERS, fit_together
from fitkit.config.fit_config import FitConfig
from fitkit.data.forms import is_arrays
from fitkit.data.preprocessing.preprocessor import Survey
from fitkit.display.fit_counter import counting_fits
from fitkit.display.progress import Verbose
from fitkit.ensemble import scores_of
from fitkit.experiments.fits import Task, Trial, score_fold
from fitkit.experiments.folds import Part
from fitkit.model import Model

Trials: TypeAlias = dict[int, Trial]  # by the place of each task
_Numbered: TypeAlias = Sequence[tuple[int, Task]]


def run_fits(
    tasks: Sequence[Task], jobs: int, label: str, verbose: Verbose, collect: Callable[[Trials], None] | None = None
) -> Trials:
    """Run the tasks in groups. After each group, `collect` may remove trials, which frees their models.

    After Ctrl-C, the error's `trials` and `models` hold the finished fits that `collect` has not removed.
    """
    surveys = {key: _survey(task) for key, task in {id(task.recipe.build): task for task in tasks}.items()}
    numbered = [(place, task._replace(survey=surveys[id(task.recipe.build)])) for place, task in enumerate(tasks)]
    trials: Trials = {}
    try:
        with counting_fits(label, len(tasks), verbose) as show:
            groups = _here(numbered, trials, show) if jobs == 1 else _in_workers(numbered, trials, show, jobs, label)
            for _ in groups:
                if collect:
                    collect(trials)
    except KeyboardInterrupt as error:
        vars(error).update(trials=trials, models=[trials[place].model for place in sorted(trials)])
        error.args = (f"{label} was interrupted. The fits that had finished are in this error, as the manual shows.",)
        raise
    return dict(sorted(trials.items()))


def _here(tasks: _Numbered, trials: Trials, show: Callable[[float], object]) -> Iterator[None]:
    """Run the tasks in this process, adding each result to `trials`. Yields after each group."""
    finished, taken = 0, dict[int, Any]()

    def rows_of(part: Part) -> Any:
        """Copy out the rows of a part once, for all the fits of a group."""
        return taken[id(part)] if id(part) in taken else taken.setdefault(id(part), part.taken())

    def note(place: int, trial: Trial) -> None:
        nonlocal finished
        trials[place], finished = trial, finished + 1
        show(finished)

    openings = (_opened(task, rows_of, partial(note, place)) for place, task in tasks)
    refusal = TOO_FEW if len(tasks) < FEWEST_MEMBERS else None
    if tasks[0][1].recipe.options.get("verbose", "auto") not in ("auto", 0):
        refusal = "each fit shows its own epochs"
    while finished < len(tasks):
        with ONE_FIT_AT_A_TIME, RNGState(choose_device(torch.nn.Identity(), "auto")).kept():
            fit_together(openings, refusal, lambda under_way: show(finished + under_way))
        taken.clear()
        yield


def _in_workers(
    tasks: _Numbered, trials: Trials, show: Callable[[float], object], jobs: int, label: str
) -> Iterator[None]:
    joblib = require("joblib", f"{label}(jobs=...)")
    size = min(MOST_MEMBERS, math.ceil(len(tasks) / joblib.effective_n_jobs(jobs)))
    size = size if is_small(tasks[0][1].recipe.built(0).module) else 1
    work = joblib.delayed(partial(_in_worker, torch.get_num_threads()))
    with _sleeping_threads():
        shares = (tasks[first : first + size] for first in range(0, len(tasks), size))
        # With its default options, joblib would reuse the workers of other code, which lack this environment.
        results = joblib.Parallel(jobs, return_as="generator", mmap_mode="c")(map(work, shares))
    for result in results:
        trials |= result
        show(max(result) + 1)
        yield


def _in_worker(threads: int, tasks: _Numbered) -> Trials:
    trials: Trials = {}
    with ONE_FIT_AT_A_TIME:
        if torch.get_num_threads() != threads:  # sums are rounded differently on another number of threads
            torch.set_num_threads(threads)
        list(_here(tasks, trials, lambda done: None))
    return trials


@contextmanager
def _opened(task: Task, rows_of: Callable[[Part], Any], note: Callable[[Trial], None]) -> Iterator[OpenFit | None]:
    """Open one fit for the caller to run. When it has ended, score it and pass the trial to `note`."""
    recipe, fold = task.recipe, task.fold
    model, train, watched = recipe.built(fold.seed), rows_of(fold.train), rows_of(fold.watched)
    if task.survey:
        model.adopt(task.survey)
    options = {"check_finite": True, **recipe.options, "callbacks": copy.deepcopy(recipe.callbacks), "seed": fold.seed}
    options["verbose"] = 0 if options.get("verbose", "auto") == "auto" else options["verbose"]
    has_own_fit = type(model).fit is not Model.fit
    with RNGState(model.device, getattr(train, "generator", None)).seeded(fold.seed), suppress(FloatingPointError):
        if has_own_fit:
            model.fit(train, watched, **options)
        else:
            others = {name: options.pop(name) for name in ("check_finite", "callbacks", "verbose")}
            with model.open_fit(train, watched, FitConfig(**options), **others) as opened:
                yield opened
    if has_own_fit:
        yield None
    assert model.history is not None
    model.module.zero_grad()
    if not task.is_scored or model.history.stop_reason == "diverged":
        return note(Trial(model, model.history))
    of_train = scores_of(model, train, recipe.reading, False)
    scores = score_fold(model, recipe, fold, task.keep_outputs)
    if not task.keep_outputs:
        scores.batches = []
    losses = {name: value for name, value in of_train.means.items() if name.partition("/")[0] == "loss"}
    against = {name: (value, of_train.constant_loss(name.partition("/")[2])) for name, value in losses.items()}
    note(Trial(model, model.history, scores, losses["loss"], against))


def _survey(task: Task) -> Survey | None:
    """Survey the whole data before it is split, so that an error gives the user's own row numbers."""
    recipe, data = task.recipe, task.fold.train.data
    if task.fold.train.rows is None or not is_arrays(data) or recipe.options.get("collate_fn"):
        return None
    return recipe.built(0).survey(data, check_finite=recipe.options.get("check_finite", True))


@contextmanager
def _sleeping_threads() -> Iterator[None]:
    """Make the threads of new workers sleep while they wait. Spinning threads would starve the other workers."""
    is_chosen = "OMP_WAIT_POLICY" in os.environ
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        yield
    finally:
        if not is_chosen:
            del os.environ["OMP_WAIT_POLICY"]
