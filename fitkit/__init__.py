"""Keras-style `compile` and `fit` for any PyTorch module."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from fitkit._utils.keras_names import refuse_attribute
from fitkit._utils.types import AxesLike, PathLike
from fitkit.callbacks import (
    Checkpoint,
    CSVLogger,
    EarlyStopping,
    Evaluate,
    LambdaCallback,
    LivePlot,
    ReduceLROnPlateau,
    SaveBest,
    Schedule,
    TensorBoard,
    TimeLimit,
    WeightAveraging,
    WeightNormLogger,
)
from fitkit.callbacks.schedule import cosine, linear
from fitkit.data.batch import Batch
from fitkit.data.dist import DistContext
from fitkit.data.source import Source
from fitkit.data.split import split
from fitkit.diagnosis import Diagnosis
from fitkit.display.explanation import Explanation
from fitkit.engine.callback import Callback, Logs, Priority, read_only
from fitkit.engine.fit_state import FitState
from fitkit.experiments.compare import compare
from fitkit.experiments.cross_validation import CrossValidation, cross_validate
from fitkit.experiments.intervals import Score
from fitkit.experiments.report import Report
from fitkit.history import History
from fitkit.lr_search import LrSearch
from fitkit.model import Model
from fitkit.objectives.metric_functions import per_batch
from fitkit.optim.settings import Override
from fitkit.optim.warmup import warmup_cosine
from fitkit.outcome import Outcome, Plateau
from fitkit.row_scores import RowScores

if TYPE_CHECKING:
    from matplotlib.figure import Figure
else:  # a type checker would take any name for valid
    __getattr__ = partial(refuse_attribute, __name__)

__version__ = "0.2.0"
__all__ = [
    "Batch",
    "CSVLogger",
    "Callback",
    "Checkpoint",
    "CrossValidation",
    "Diagnosis",
    "DistContext",
    "EarlyStopping",
    "Evaluate",
    "Explanation",
    "FitState",
    "History",
    "LambdaCallback",
    "LivePlot",
    "Logs",
    "LrSearch",
    "Model",
    "Outcome",
    "Override",
    "Plateau",
    "Priority",
    "ReduceLROnPlateau",
    "Report",
    "RowScores",
    "SaveBest",
    "Schedule",
    "Score",
    "Source",
    "TensorBoard",
    "TimeLimit",
    "WeightAveraging",
    "WeightNormLogger",
    "compare",
    "cosine",
    "cross_validate",
    "linear",
    "per_batch",
    "plot",
    "read_only",
    "split",
    "warmup_cosine",
]


def plot(
    runs: History | Mapping[str, History], *names: str, path: PathLike | None = None, ax: AxesLike = None
) -> "Figure":
    """Overlay runs, given as `{"baseline": history, ...}`. The other arguments are `History.plot`'s."""
    from fitkit.display import plots  # matplotlib takes half a second to import

    return plots.plot(runs, *names, path=path, ax=ax)
