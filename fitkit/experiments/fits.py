"""One fit of an experiment: how to make it, and how to score it."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias, TypedDict

import numpy as np
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fitkit._utils.checks import whole_number
from fitkit._utils.devices import choose_device
from fitkit._utils.rng import RNGState, derive_seed
from fitkit.callbacks.early_stopping import EarlyStopping
from fitkit.callbacks.evaluate import Evaluate
from fitkit.callbacks.live_plot import LivePlot
from fitkit.callbacks.schedule import Schedule
from fitkit.callbacks.tensorboard import TensorBoard
from fitkit.callbacks.time_limit import TimeLimit
from fitkit.callbacks.weight_averaging import WeightAveraging
from fitkit.callbacks.weight_norm_logger import WeightNormLogger
from fitkit.data.forms import BatchSize
from fitkit.data.preprocessing.preprocessor import Survey
from fitkit.data.rows import Collate
from fitkit.display.progress import Verbose
from fitkit.engine.callback_list import Callbacks, flatten
from fitkit.ensemble import scores_of
from fitkit.experiments.folds import Fold
from fitkit.history import History
from fitkit.model import Model
from fitkit.objectives.class_weights import ClassWeightSpec
from fitkit.optim.settings import HAS_DROPOUT
from fitkit.outcome import STACKED, Shortcut
from fitkit.row_scores import RowScores

Build: TypeAlias = Callable[[], Model]
MOST_SINGLE_ROWS = 2000  # with more rows, the losses of whole batches give a good enough interval
_BLIND_TO_VALIDATION = (Evaluate, LivePlot, Schedule, TimeLimit, WeightAveraging, WeightNormLogger)


class FitOptions(TypedDict, total=False):
    """The keywords of `Model.fit` that an experiment passes on."""

    epochs: int
    callbacks: Callbacks
    batch_size: BatchSize
    collate_fn: Collate | None
    shuffle: bool
    class_weight: ClassWeightSpec | None
    val_every: int
    steps_per_epoch: int | None
    eval_train: bool
    cache: bool
    check_finite: bool
    verbose: Verbose


@dataclass(frozen=True)
class Recipe:
    """How to fit one variant on any fold: a `build`, changes to its settings, and the keywords of `fit`."""

    build: Build
    options: Mapping[str, Any]
    changes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def callbacks(self) -> list[Any]:
        return list(flatten(self.options.get("callbacks")))

    @property
    def reading(self) -> dict[str, Any]:
        """The keywords that `evaluate` and `predict` share with `fit`."""
        return {
            name: self.options[name] for name in ("batch_size", "collate_fn", "check_finite") if name in self.options
        }

    @property
    def has_stopper(self) -> bool:
        return any(isinstance(callback, EarlyStopping) for callback in self.callbacks)

    def with_stopper(self) -> "Recipe":
        patience = max(5, self.options["epochs"] // self.options.get("val_every", 1) // 10)
        return replace(self, options={**self.options, "callbacks": [*self.callbacks, EarlyStopping(patience=patience)]})

    def may_act_on_validation(self) -> bool:
        """Whether a callback or scheduler may use the validation scores. Any callback of the user's might."""
        if any(type(each) not in _BLIND_TO_VALIDATION for each in self.callbacks):
            return True
        model = self.built(0)
        given = model.train_setup.options.scheduler
        specs = given if isinstance(given, Mapping) else dict.fromkeys(model.optimizers, given)
        built = [
            spec(model.optimizers[glob]) for glob, spec in specs.items() if callable(spec) and glob in model.optimizers
        ]
        return any(isinstance(each[0] if isinstance(each, tuple) else each, ReduceLROnPlateau) for each in built)

    def built(self, seed: int) -> Model:
        with RNGState(choose_device(torch.nn.Identity(), "auto")).seeded(derive_seed(seed, 0)):
            model = self.build()
        if not isinstance(model, Model) or model.optimizer is None:
            raise TypeError(
                f"build must return a compiled Model, as fitkit.Model(net).compile(...) does; got {model!r}."
            )
        return model.set(**self.changes)

    def check(self, caller: str) -> None:
        """Raise for a wrong option or a shared module before any fit has run."""
        if "epochs" not in self.options:
            raise TypeError(f"{caller} needs epochs, as in epochs=100. After a single one, little has been learnt.")
        if "seed" in self.options:
            raise TypeError(f"{caller} sets the seed of each fit itself. Use seeds=5 or seeds=[0, 1, 2].")
        if unknown := sorted(self.options.keys() - FitOptions.__annotations__):
            raise TypeError(
                f"{caller} takes no {unknown[0]!r}. It chooses the rows of each fit itself, and passes these on to "
                f"fit: {', '.join(FitOptions.__annotations__)}."
            )
        whole_number("epochs", self.options["epochs"])
        for callback in self.callbacks:
            if hasattr(callback, "overwrite") or isinstance(callback, TensorBoard):
                raise ValueError(
                    f"Every fit of {caller} would write to the one path of {type(callback).__name__}. "
                    "Leave it out: the result keeps each History."
                )
            for name, course in callback.settings.items() if isinstance(callback, Schedule) else ():
                if name in self.changes and (not isinstance(course, Mapping) or 1 in course):
                    raise ValueError(f"Both vary and a Schedule would set {name} from the start. Keep one of them.")
        self.check_build()

    def check_build(self) -> None:
        if isinstance(self.build, Model) or not callable(self.build):
            raise TypeError(f"build must be a function that returns a new compiled Model, got {self.build!r}.")
        if _changeable(self.built(0)) & _changeable(self.built(0)):
            raise ValueError(
                "build must make a new module each time, or each fit would go on from the last. "
                "Use copy.deepcopy for a part that it does not build."
            )


class Trial(NamedTuple):
    """One fit. Its scores are in eval mode, of the weights that it ended with, and are missing if it diverged.

    Attributes:
        against_constant: Its training loss and that of the best constant prediction, if known, for each logged loss.
    """

    model: Model
    history: History
    scores: RowScores | None = None
    train_loss: float = math.nan
    against_constant: Mapping[str, tuple[float, float | None]] = {}

    @property
    def stacking(self) -> Shortcut:
        return next(
            (each for each in self.model.explain().shortcuts if each.name == STACKED),
            Shortcut(STACKED, False, "its Model overrides fit"),
        )

    @property
    def has_diverged(self) -> bool:
        return self.scores is None or not math.isfinite(self.train_loss + self.scores.means["loss"])


class Task(NamedTuple):
    """One fit to make. With `keep_outputs`, its metrics can be resampled afterwards."""

    recipe: Recipe
    fold: Fold
    is_scored: bool = True
    keep_outputs: bool = True
    survey: Survey | None = None


def score_fold(model: Model, recipe: Recipe, fold: Fold, keep_outputs: bool) -> RowScores:
    """Score a model on its fold. A loss that returns only means is computed row by row, if the total is the same."""
    data, reading, has_groups = fold.scored.taken(), recipe.reading, fold.groups is not None
    scores = scores_of(model, data, reading, keep_outputs)
    if len(np.unique(scores.units)) < len(scores.units) and (has_groups or len(scores.units) <= MOST_SINGLE_ROWS):
        with suppress(ValueError, RuntimeError, IndexError):  # some losses need several rows
            single = scores_of(model, data, {**reading, "batch_size": 1}, False)
            if math.isclose(single.means["loss"], scores.means["loss"], rel_tol=1e-3):
                return replace(scores, totals=single.totals, counts=single.counts, units=single.units)
    return scores


def _changeable(model: Model) -> set[object]:
    layers = {layer for layer in model.module.modules() if isinstance(layer, HAS_DROPOUT)}
    return {*layers, *model.module.buffers(), *(p for p in model.module.parameters() if p.requires_grad)}
