"""scikit-learn estimators over `Model`."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import nn

from fitkit._utils.checks import require
from fitkit._utils.rng import ONE_FIT_AT_A_TIME, RNGState
from fitkit.data.batch import Batch
from fitkit.data.forms import BatchSize
from fitkit.data.leaks import check_not_timed
from fitkit.engine.callback_list import Callbacks
from fitkit.model import Model
from fitkit.optim.building import OptimizerLike
from fitkit.optim.settings import TABLE

require("sklearn", "fitkit.sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_array, check_consistent_length, check_random_state  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor", "mlp"]
_FLOATS = [np.float64, np.float32]


def mlp(n_features: int, n_outputs: int) -> nn.Module:
    """The default network: one hidden layer of 100 units, with a dropout layer at rate 0."""
    return nn.Sequential(nn.Linear(n_features, 100), nn.ReLU(), nn.Dropout(0.0), nn.Linear(100, n_outputs))


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """The parameters and the fit that `Classifier` and `Regressor` share."""

    def __init__(
        self,
        module: Callable[[int, int], nn.Module] | None = None,
        *,
        optimizer: OptimizerLike = "adam",
        epochs: int = 100,
        batch_size: BatchSize = 32,
        val: float | None = None,
        callbacks: Callbacks = None,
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

    def _fit(
        self, X: NDArray[Any], y: NDArray[Any], sample_weight: ArrayLike | None, n_outputs: int, loss: str
    ) -> None:
        if isinstance(self.module, nn.Module) or isinstance(self.optimizer, torch.optim.Optimizer):
            raise TypeError(
                "Each fit starts afresh, so module must be a function of (n_features, n_outputs), and "
                "optimizer a name, a class or a function; not instances."
            )
        if sample_weight is not None:
            sample_weight = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
            check_consistent_length(X, sample_weight)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        with ONE_FIT_AT_A_TIME:
            with RNGState(torch.device("cpu")).seeded(seed):
                module = (self.module or mlp)(X.shape[1], n_outputs)
            settings = {name: getattr(self, name) for name in TABLE}
            model = Model(module, self.device).compile(self.optimizer, loss, **settings)
            options = {"batch_size": self.batch_size, "seed": seed, "verbose": self.verbose}
            callbacks = copy.deepcopy(self.callbacks)
            self.history_ = model.fit(Batch(X, y, sample_weight), self.val, self.epochs, callbacks, **options)
        if (found := model.predict(X[:2]).shape[1:]) != (n_outputs,):
            raise ValueError(f"The module must give {n_outputs} outputs for each row, got shape {found}.")
        self.model_ = model

    def _check_not_timed(self, X: ArrayLike, y: ArrayLike) -> None:
        """scikit-learn's own checks drop the index, so `fit` would not see it."""
        for name, array in {"X": X, "y": y}.items() if self.val is not None else ():
            check_not_timed(
                name, array, "Leave val out and use TimeSeriesSplit, or drop the index if order is no matter."
            )

    def _outputs(self, X: ArrayLike) -> NDArray[np.float64]:
        check_is_fitted(self)
        features = validate_data(self, X, reset=False, dtype=_FLOATS)
        return np.asarray(self.model_.predict(features), dtype=np.float64)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A network trained with cross-entropy, for labels of any type.

    Args:
        module: A function from `(n_features, n_outputs)` to a new module that gives logits. `None` is `mlp`.
        val: The fraction to hold out for the callbacks, if any.
        random_state: Fixes the initial weights, the order and dropout.

    The other parameters are those of `Model`, `compile` and `fit`. A setting left at `None` keeps the
    module's or the optimizer's own value. Features are not scaled, so put a scaler before it.

    Attributes:
        classes_: The labels, in the order of the outputs.
        model_: The fitted `Model`.
        history_: Its History.
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> "Classifier":
        self._check_not_timed(X, y)
        features, labels = validate_data(self, X, y, dtype=_FLOATS)
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"A classifier needs two classes or more, got one class: {classes[0]!r}.")
        self._fit(features, codes, sample_weight, len(classes), "cross_entropy")
        self.classes_ = classes
        return self

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        return torch.from_numpy(self._outputs(X)).softmax(dim=1).numpy()

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        likeliest = self._outputs(X).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A network trained with squared error, on one target or several. Its parameters are `Classifier`'s.

    It trains on standardized targets, so `history_` and `model_` are in those units, and `predict` is not.
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> "Regressor":
        self._check_not_timed(X, y)
        features, y = validate_data(self, X, y, dtype=_FLOATS, multi_output=True, y_numeric=True)
        y = np.asarray(y, dtype=np.float64)
        mean, spread = y.mean(axis=0), np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1.0)
        self._fit(features, ((y - mean) / spread).reshape(len(y), -1), sample_weight, mean.size, "mse")
        self.target_mean_, self.target_scale_ = mean, spread
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        scaled = self._outputs(X).reshape(-1, *self.target_mean_.shape)
        return np.asarray(scaled * self.target_scale_ + self.target_mean_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
