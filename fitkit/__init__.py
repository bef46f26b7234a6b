"""Keras-style `compile` and `fit` for any PyTorch module."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from fitkit._utils.types import AxesLike, PathLike
from fitkit.callbacks.checkpoint import Checkpoint
from fitkit.callbacks.csv_logger import CSVLogger
from fitkit.callbacks.early_stopping import EarlyStopping
from fitkit.callbacks.evaluate import Evaluate
from fitkit.callbacks.lambda_callback import LambdaCallback
from fitkit.callbacks.live_plot import LivePlot
from fitkit.callbacks.reduce_lr import ReduceLROnPlateau
from fitkit.callbacks.save_best import SaveBest
from fitkit.callbacks.schedule import Schedule, cosine, linear
from fitkit.callbacks.tensorboard import TensorBoard
from fitkit.callbacks.time_limit import TimeLimit
from fitkit.callbacks.weight_averaging import WeightAveraging
from fitkit.callbacks.weight_norm_logger import WeightNormLogger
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

__version__ = "0.1.0"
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
