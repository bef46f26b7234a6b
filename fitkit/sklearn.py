"""scikit-learn estimators over `Model`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import nn

from fitkit._utils.checks import require, whole_number
from fitkit.callbacks.early_stopping import EarlyStopping
from fitkit.data.batch import Batch
from fitkit.data.forms import BatchSize
from fitkit.data.leaks import check_not_timed
from fitkit.engine.callback_list import Callbacks
from fitkit.ensemble import Ensemble
from fitkit.experiments.fits import Recipe, Task
from fitkit.experiments.folds import Fold, Part, k_folds
from fitkit.experiments.running import run_fits
from fitkit.model import Model
from fitkit.objectives.metrics import MetricsLike
from fitkit.optim.building import OptimizerLike
from fitkit.optim.settings import TABLE

require("sklearn", "fitkit.sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_array, check_consistent_length, check_random_state  # noqa: E402
from sklearn.utils.class_weight import compute_sample_weight  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor", "mlp"]
_READING: dict[str, Any] = {"dtype": [np.float64, np.float32], "accept_sparse": "csr"}
FOLDS = 5
FEWEST_ROWS_IN_A_FOLD = 4
PATIENCE = 5
MIN_DELTA = 1e-3
LR = 3e-3


def mlp(n_features: int, n_outputs: int, hidden_layer_sizes: int | Sequence[int] = (100,)) -> nn.Module:
    """The default network: hidden layers of ReLU units, each with a dropout layer at rate 0."""
    sizes = [whole_number("A hidden layer's size", size) for size in np.atleast_1d(hidden_layer_sizes).tolist()]
    widths = [n_features, *sizes]
    hidden = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU(), nn.Dropout(0.0))]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], n_outputs))


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """The parameters and the fit that `Classifier` and `Regressor` share."""

    def __init__(
        self,
        module: Callable[[int, int], nn.Module] | None = None,
        *,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        optimizer: OptimizerLike = "adam",
        epochs: int = 100,
        batch_size: BatchSize | Literal["auto"] = "auto",
        folds: int | Literal["auto"] | None = "auto",
        val: float | None = None,
        callbacks: Callbacks = None,
        metrics: MetricsLike = (),
        preprocess: bool = True,
        lr: float | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        dropout: float | None = None,
        l1: float | None = None,
        max_weight_norm: float | None = None,
        label_smoothing: float | None = None,
        device: str = "cpu",
        verbose: int = 0,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        # scikit-learn reads the parameters from the signature, so the settings must be spelled out there.
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit(self, X: Any, y: NDArray[Any], weight: NDArray[Any] | None, n_outputs: int, loss: str) -> None:
        if isinstance(self.module, nn.Module) or isinstance(self.optimizer, torch.optim.Optimizer):
            raise TypeError(
                "Each fit starts afresh, so module must be a function of (n_features, n_outputs), and "
                "optimizer a name, a class or a function; not instances."
            )
        if weight is not None and weight.any() and not weight.all():  # or a fold might have no weight at all
            X, y, weight = (part[np.flatnonzero(weight)] for part in (X, y, weight))
        folds = self._folds(Batch(X, y, weight), int(check_random_state(self.random_state).randint(2**31 - 1)))
        size = int(np.clip(len(y) // 8, 16, 256)) if self.batch_size == "auto" else self.batch_size
        options = {"epochs": self.epochs, "batch_size": size, "callbacks": self.callbacks, "verbose": self.verbose}
        recipe = Recipe(partial(self._build, X.shape[1], n_outputs, loss), options)
        watched = [each.monitor for each in recipe.callbacks if str(getattr(each, "monitor", "")).startswith("val_")]
        if watched and len(folds) == 1 and self.val is None:
            raise ValueError(f"A callback watches {watched[0]!r}. Give {type(self).__name__} val=0.2 or folds=5.")
        if len(folds) > 1 and not recipe.has_stopper:
            options["callbacks"] = [self.callbacks, EarlyStopping(patience=PATIENCE, min_delta=MIN_DELTA)]
        if len(folds) > 1 and (self.callbacks or self.module):
            recipe.check(type(self).__name__)
        trials = list(
            run_fits([Task(recipe, fold, is_scored=False) for fold in folds], 1, type(self).__name__, 0).values()
        )
        if any(trial.history.stop_reason == "diverged" for trial in trials):
            raise FloatingPointError("Training stopped being finite. Try a smaller lr.")
        if (found := trials[0].model.predict(X[:2]).shape[1:]) != (n_outputs,):
            raise ValueError(f"The module must give {n_outputs} outputs for each row, got shape {found}.")
        self.models_, self.histories_ = [trial.model for trial in trials], [trial.history for trial in trials]
        self.model_, self.history_ = self.models_[0], self.histories_[0]

    def _folds(self, data: Batch, seed: int) -> list[Fold]:
        """No score is reported, so each fit's stopper may watch the fold that it leaves out."""
        count = self.folds
        if count == "auto":
            is_asked_for_one = self.val is not None or self.callbacks
            count = None if is_asked_for_one or len(data.y) < FOLDS * FEWEST_ROWS_IN_A_FOLD else FOLDS
        if count is None:
            return [Fold(Part(data), Part(self.val), Part(None), seed, 0)]
        if self.val is not None:
            raise ValueError("Each of several folds is validated on the rows that it leaves out. Give val or folds.")
        return k_folds(data, whole_number("folds", count, least=2), [seed], "random", None)

    def _build(self, n_features: int, n_outputs: int, loss: str) -> Model:
        module = (self.module or partial(mlp, hidden_layer_sizes=self.hidden_layer_sizes))(n_features, n_outputs)
        settings = {name: getattr(self, name) for name in TABLE}
        if self.module is None and self.optimizer == "adam" and self.lr is None:
            settings["lr"] = LR
        model = Model(module, self.device, preprocess=self.preprocess)
        return model.compile(self.optimizer, loss, metrics=self.metrics, **settings)

    def _check_not_timed(self, X: ArrayLike, y: ArrayLike) -> None:
        """scikit-learn's own checks drop the index, so `fit` would not see it."""
        for name, array in {"X": X, "y": y}.items() if self.val is not None else ():
            check_not_timed(
                name, array, "Leave val out and use TimeSeriesSplit, or drop the index if order is no matter."
            )

    def _features(self, X: ArrayLike) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **_READING)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Networks trained with cross-entropy, for labels of any type.

    By default it trains five. Each leaves out a fifth of the rows and stops early on those. It predicts their mean.

    Args:
        module: A function from `(n_features, n_outputs)` to a new module that gives logits. `None` is `mlp`.
        hidden_layer_sizes: The units in each hidden layer of `mlp`.
        epochs: The most that each network trains for.
        batch_size: `"auto"` is an eighth of the rows, from 16 to 256.
        folds: The number of networks, or `None` for one, which does not stop early by itself. `"auto"` is `None` with
            `val`, with `callbacks` or with fewer than 20 rows, and otherwise 5.
        val: The fraction that the one network holds out for the callbacks.
        preprocess: Standardize the features, and the targets of a `Regressor`.
        class_weight: `{label: weight}` or `"balanced"`.
        random_state: Fixes the folds, the initial weights, the order and dropout.

    The other parameters are those of `Model`, `compile` and `fit`. A setting left at `None` keeps the
    module's or the optimizer's own value, but `mlp` under `"adam"` has an `lr` of 0.003.

    Attributes:
        classes_: The labels, in the order of the outputs.
        models_: The fitted `Model`s, and `model_` the first.
        histories_: Their Histories, and `history_` the first.
    """

    def __init__(
        self,
        module: Callable[[int, int], nn.Module] | None = None,
        *,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        optimizer: OptimizerLike = "adam",
        epochs: int = 100,
        batch_size: BatchSize | Literal["auto"] = "auto",
        folds: int | Literal["auto"] | None = "auto",
        val: float | None = None,
        callbacks: Callbacks = None,
        metrics: MetricsLike = (),
        preprocess: bool = True,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        lr: float | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        dropout: float | None = None,
        l1: float | None = None,
        max_weight_norm: float | None = None,
        label_smoothing: float | None = None,
        device: str = "cpu",
        verbose: int = 0,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> "Classifier":
        self._check_not_timed(X, y)
        features, labels = validate_data(self, X, y, **_READING)
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"A classifier needs two classes or more, got one class: {classes[0]!r}.")
        weight = _weights(sample_weight, codes)
        if self.class_weight is not None:  # as row weights, so that early stopping judges by them too
            weight = compute_sample_weight(self.class_weight, labels) * (1 if weight is None else weight)
        self._fit(features, codes, weight, len(classes), "cross_entropy")
        self.classes_ = classes
        return self

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        features = self._features(X)
        probabilities = Ensemble(self.models_).predict_proba(features).astype(np.float64)
        return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Networks trained with squared error, on one target or several.

    Its parameters are those of `Classifier`, without `class_weight`. The losses in `histories_` are those of the
    standardized targets. Predictions and metrics are in your units.
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> "Regressor":
        self._check_not_timed(X, y)
        features, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_READING)
        y = np.asarray(y, dtype=np.float64)
        self._fit(features, y.reshape(len(y), -1), _weights(sample_weight, y), y[0].size, "mse")
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        features = self._features(X)
        return np.asarray(Ensemble(self.models_).predict(features), np.float64).reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _weights(sample_weight: ArrayLike | None, y: NDArray[Any]) -> NDArray[Any] | None:
    if sample_weight is None:
        return None
    weight = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
    check_consistent_length(y, weight)
    if weight.ndim != 1:
        raise ValueError(f"sample_weight must have one number for each row, got shape {weight.shape}.")
    return np.asarray(weight)
