"""Cross-validation: scores on rows that a fit has not seen, and an ensemble of the folds' models."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from typing_extensions import Unpack

from fitkit._utils import files
from fitkit._utils.checks import require, whole_number
from fitkit._utils.types import AxesLike, PathLike
from fitkit.data.batch import as_batch, leaves, map_leaves, with_leaves
from fitkit.data.forms import Data, is_arrays
from fitkit.data.predictions import Predictions
from fitkit.data.split import By, Groups
from fitkit.display.explanation import SweepExplanation
from fitkit.display.tables import Table, Tabular
from fitkit.display.text import count_of, format_value
from fitkit.ensemble import Ensemble
from fitkit.experiments.fits import Build, FitOptions, Recipe, Task, Trial, score_fold
from fitkit.experiments.folds import Fold, k_folds, seeds_of
from fitkit.experiments.intervals import Estimates, Score
from fitkit.experiments.running import Trials, run_fits
from fitkit.history import History
from fitkit.objectives.metrics import is_share
from fitkit.objectives.readout import has_classes

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


def cross_validate(
    build: Build,
    data: Data,
    folds: int = 5,
    *,
    groups: Groups = None,
    by: By | None = None,
    seeds: int | Iterable[int] = 1,
    jobs: int = 1,
    **fit_options: Unpack[FitOptions],
) -> "CrossValidation":
    """Fit a new model on all folds but one, score it on that one, and do so for each fold.

    Callbacks that might act on validation watch a fifth of each training part, and never the scored rows.

    Args:
        build: Returns a new compiled Model.
        data: Arrays, a list of rows, or a Dataset that has a length.
        folds: The number of folds.
        groups: One label per row. The rows of a group stay in one fold.
        by: `"tail"` for a time series: each fold then trains on the past only. Other values are as for `split`.
        seeds: The number of repeats, each with different folds, or a list of their seeds.
        jobs: The number of processes that share the fits. -1 means one for each core.
        **fit_options: Passed to each `fit`. `epochs` is required.

    Example:
        ```python
        result = fitkit.cross_validate(build, (X, y), epochs=20, callbacks=[fitkit.EarlyStopping()])
        print(result)
        ```
    """
    if is_arrays(folds) and np.ndim(folds):
        raise TypeError("cross_validate takes the inputs and the targets in one tuple: cross_validate(build, (X, y)).")
    (recipe := Recipe(build, fit_options)).check("cross_validate")
    chosen = k_folds(data, whole_number("folds", folds, least=2), seeds_of(seeds), by, groups)
    if recipe.may_act_on_validation():
        chosen = [fold.with_own_watch() for fold in chosen]

    def check(trials: Trials) -> None:
        if diverged := [place for place, trial in trials.items() if trial.has_diverged]:
            raise FloatingPointError(
                f"Training stopped being finite in fit {min(diverged) + 1} of {len(chosen)}. "
                "Try a smaller lr, Model(net, preprocess=True) or clip_grad_norm=1.0."
            )

    tasks, verbose = [Task(recipe, fold) for fold in chosen], fit_options.get("verbose", "auto")
    return CrossValidation(recipe, chosen, list(run_fits(tasks, jobs, "cross_validate", verbose, check).values()))


class CrossValidation(Ensemble, Tabular):
    """What `cross_validate` found. It prints as its scores, and predicts as the mean of the folds' models.

    Attributes:
        models: The model of each fold.
        histories: Their Histories.
    """

    def __init__(self, recipe: Recipe, folds: Sequence[Fold], trials: Sequence[Trial]) -> None:
        super().__init__([trial.model for trial in trials])
        self.histories = [trial.history for trial in trials]
        self._recipe, self._folds, self._trials = recipe, folds, trials

    @cached_property
    def scores(self) -> Mapping[str, Score]:
        """The loss and each metric over the scored rows, with `mean`, `low` and `high`."""
        scores = [trial.scores for trial in self._trials if trial.scores]
        if scores[0].objective.metrics and not scores[0].batches:  # a comparison keeps only what it judges by
            scores = [score_fold(m, self._recipe, fold, True) for m, fold in zip(self.models, self._folds, strict=True)]
        estimates, metrics = Estimates(self._folds, scores), scores[0].objective.metrics
        return {name: estimates[name].score(is_share(name, metrics)) for name in estimates.names}

    @cached_property
    def out_of_fold(self) -> Predictions:
        """For each row, in order, the prediction of the models that did not see it, or NaN if there is none.

        It is that of `predict_proba` where the loss shows how to read the outputs, and else that of `predict`.
        """
        sums: list[Any] = []
        times, layout = np.zeros(0), None
        for model, fold in zip(self.models, self._folds, strict=True):
            data = fold.scored.taken()
            is_classifier = has_classes(model.train_setup.objective.heads)
            predict = model.predict_proba if is_classifier else model.predict
            layout = predict(as_batch(data).x if is_arrays(data) else data, **self._recipe.reading)
            parts = [_as_array(part) for part in leaves(layout)]
            rows = slice(None) if fold.scored.rows is None else fold.scored.rows
            if not sums:
                times = np.zeros(fold.length or len(parts[0]))
                sums = [np.zeros((len(times), *part.shape[1:]), part.dtype) for part in parts]
            times[rows] += 1
            for total, part in zip(sums, parts, strict=True):
                total[rows] += part
        return with_leaves(
            layout, [(total.T / np.where(times > 0, times, np.nan).astype(total.dtype)).T for total in sums]
        )

    def explain(self) -> SweepExplanation:
        """Which fits trained together, and why the others did not. Each of `models` has its own `explain` too."""
        return SweepExplanation.of({"": [trial.stacking for trial in self._trials]})

    def to_pandas(self) -> "DataFrame":
        """One row for each fold: its seed's number, its epochs, its training loss and its scores."""
        return require("pandas", "to_pandas").DataFrame(self._rows)

    def plot(self, *names: str, path: PathLike | None = None, ax: AxesLike = None) -> "Figure":
        """Overlay the folds' curves. The arguments are `History.plot`'s."""
        from fitkit.display.plots import plot

        runs = {f"fold {number}": history for number, history in enumerate(self.histories, start=1)}
        return plot(runs, *names or ("loss",), path=path, ax=ax)

    def save(self, path: PathLike) -> None:
        """Write the models, the Histories, the scores and the out-of-fold predictions to one file."""
        files.check_no_checkpoint(path)
        state = {
            "models": [model.state_dict() for model in self.models],
            "histories": [files.stamp("history") | history.state_dict() for history in self.histories],
            "scores": {name: tuple(score) for name, score in self.scores.items()},
            "out_of_fold": map_leaves(torch.from_numpy, self.out_of_fold),
            "rows": self._rows,
        }
        files.write_tensors(path, files.stamp("result") | files.storable(state, "The result"))

    @classmethod
    def load(cls, path: PathLike, build: Build) -> "CrossValidation":
        """Read a file that `save` wrote. `build` makes each model anew, as it did for the fits."""
        stored = files.read_tensors(path, "result")
        state, recipe, trials = files.unpack(path, stored, "result"), Recipe(build, {}), []
        recipe.check_build()
        for model, saved in zip(stored["models"], state["histories"], strict=True):
            (history := History()).load_state_dict(files.unpack(path, saved, "history"))
            trials.append(Trial(recipe.built(0).load_state_dict(model, name=path), history))
        result = cls(recipe, [], trials)
        result.scores = {name: Score(*score) for name, score in state["scores"].items()}
        result.out_of_fold, result._rows = map_leaves(torch.Tensor.numpy, state["out_of_fold"]), state["rows"]
        return result

    @cached_property
    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"repeat": fold.repeat + 1, "epochs": len(trial.history.epoch), "train_loss": trial.train_loss}
            | {f"val_{name}": value for name, value in (trial.scores.means if trial.scores else {}).items()}
            for fold, trial in zip(self._folds, self._trials, strict=True)
        ]

    def _table(self) -> Table:
        cells = [[name, *(format_value(None if math.isnan(v) else v) for v in s)] for name, s in self.scores.items()]
        caption = f"Over {count_of(len(self.models), 'fit')}, each scored on rows that it never saw. Intervals are 95%."
        return Table(["score", "mean", "low", "high"], cells, caption)


def _as_array(outputs: Any) -> Any:
    tensor = torch.as_tensor(outputs)
    return tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32)).numpy()
