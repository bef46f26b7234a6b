"""The built-in callbacks, one to a file. Each is also in `fitkit` itself."""

from functools import partial
from typing import TYPE_CHECKING

from fitkit._utils.keras_names import refuse_attribute
from fitkit.callbacks.checkpoint import Checkpoint
from fitkit.callbacks.csv_logger import CSVLogger
from fitkit.callbacks.early_stopping import EarlyStopping
from fitkit.callbacks.evaluate import Evaluate
from fitkit.callbacks.lambda_callback import LambdaCallback
from fitkit.callbacks.live_plot import LivePlot
from fitkit.callbacks.reduce_lr import ReduceLROnPlateau
from fitkit.callbacks.save_best import SaveBest
from fitkit.callbacks.schedule import Schedule
from fitkit.callbacks.tensorboard import TensorBoard
from fitkit.callbacks.time_limit import TimeLimit
from fitkit.callbacks.weight_averaging import WeightAveraging
from fitkit.callbacks.weight_norm_logger import WeightNormLogger
from fitkit.engine.callback import Callback

__all__ = [
    "CSVLogger",
    "Callback",
    "Checkpoint",
    "EarlyStopping",
    "Evaluate",
    "LambdaCallback",
    "LivePlot",
    "ReduceLROnPlateau",
    "SaveBest",
    "Schedule",
    "TensorBoard",
    "TimeLimit",
    "WeightAveraging",
    "WeightNormLogger",
]

if not TYPE_CHECKING:  # a type checker would take any name for valid
    __getattr__ = partial(refuse_attribute, __name__)
