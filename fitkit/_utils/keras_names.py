"""Names that Keras has and fitkit does not. One table gives their errors, and the list in the manual."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Habit(NamedTuple):
    """Some names of Keras, and the code that does their job here.

    Attributes:
        places: The functions that take them as keywords, or else "loss", "metric", "hook" or "keras".
        ours: Code, or nothing where fitkit has no need for any.
    """

    places: str
    names: str
    ours: str
    note: str = ""


_PREDICTING = "predict predict_proba predict_classes"
_SILENT = "The last line of a fit says why it stopped, and the History has each change of a setting."
HABITS = (
    Habit("fit", "x y", "model.fit((X, y))", "Inputs and targets go in as one pair."),
    Habit("fit", "validation_split", "model.fit((X, y), val=0.2)", "Pair X and y. The rows are chosen at random."),
    Habit("fit", "validation_data", "model.fit((X, y), val=(X_val, y_val))"),
    Habit("fit", "validation_freq", "model.fit((X, y), val=0.2, epochs=10, val_every=5)"),
    Habit("fit", "validation_steps validation_batch_size", "", "All of val is scored. A DataLoader has its own size."),
    Habit("fit", "sample_weight", "model.fit(fitkit.Batch(X, y, weights))"),
    Habit(
        "fit",
        "initial_epoch",
        'model.fit((X, y), epochs=10, callbacks=[fitkit.Checkpoint("run.pt", resume=True)])',
        "Without a checkpoint, a second fit also continues from the present weights.",
    ),
    Habit("evaluate", "x y", "model.evaluate((X, y))", "Inputs and targets go in as one pair."),
    Habit("evaluate", "sample_weight", "model.evaluate(fitkit.Batch(X, y, weights))"),
    Habit("evaluate", "return_dict", 'model.evaluate((X, y))["loss"]', "The result is always a dict."),
    Habit(f"evaluate {_PREDICTING}", "verbose steps callbacks", "", "It reads all the data, and prints nothing."),
    Habit("compile setting", "learning_rate", 'model.compile("adam", "cross_entropy", lr=0.001)'),
    Habit("compile", "clipnorm global_clipnorm", 'model.compile("adam", "cross_entropy", clip_grad_norm=1.0)'),
    Habit("compile", "jit_compile", 'model.compile("adam", "cross_entropy", torch_compile=True)'),
    Habit("compile", "run_eagerly", 'model.compile("adam", "cross_entropy", fast=False)'),
    Habit("compile", "weighted_metrics", "", "Weights count in the loss, but not in the metrics."),
    Habit(
        "loss",
        "categorical_crossentropy sparse_categorical_crossentropy crossentropy ce",
        'model.compile("adam", "cross_entropy")',
        "It takes labels or one-hot rows. End the module without a softmax.",
    ),
    Habit(
        "loss",
        "binary_crossentropy",
        'model.compile("adam", "bce_with_logits")',
        'End the module without a sigmoid, or keep it and use "bce".',
    ),
    Habit("loss metric", "mean_squared_error", 'model.compile("adam", "mse", metrics=["mse"])'),
    Habit("loss metric", "mean_absolute_error", 'model.compile("adam", "mae", metrics=["mae"])'),
    Habit(
        "metric",
        "acc binary_accuracy categorical_accuracy sparse_categorical_accuracy",
        'model.compile("adam", loss, metrics=["accuracy"])',
    ),
    Habit("metric", "auc", 'model.compile("adam", loss, metrics=["auroc"])'),
    Habit("metric", "f1_score", 'model.compile("adam", loss, metrics=["f1"])'),
    Habit("metric", "root_mean_squared_error", 'model.compile("adam", "mse", metrics=["rmse"])'),
    Habit("metric", "r2_score", 'model.compile("adam", "mse", metrics=["r2"])'),
    Habit("EarlyStopping", "restore_best_weights", "fitkit.EarlyStopping(restore_best=True)", "That is the default."),
    Habit("EarlyStopping ReduceLROnPlateau SaveBest", "verbose", "", _SILENT),
    Habit("EarlyStopping", "baseline", "", "To skip the first epochs, there is start_from_epoch."),
    Habit(
        "SaveBest",
        "filepath save_best_only save_weights_only",
        'fitkit.SaveBest("best.pt")',
        "It keeps the best weights, and Checkpoint the latest.",
    ),
    Habit(
        "TensorBoard", "histogram_freq write_graph update_freq profile_batch", "", "Each epoch's numbers are logged."
    ),
    Habit("CSVLogger", "filename append", 'fitkit.CSVLogger("log.csv")', "A resumed fit continues its own log."),
    Habit(
        "keras",
        "ModelCheckpoint",
        'fitkit.SaveBest("best.pt")',
        'That keeps the best weights. fitkit.Checkpoint("run.pt") keeps the latest state of the whole fit.',
    ),
    Habit("keras", "BackupAndRestore", 'fitkit.Checkpoint("run.pt", resume=True)'),
    Habit("keras", "LearningRateScheduler", "fitkit.Schedule(lr=lambda epoch: 0.01 * 0.9**epoch)"),
    Habit("keras", "SwapEMAWeights", "fitkit.WeightAveraging()"),
    Habit("keras", "TerminateOnNaN", "", "A fit that diverges always raises FloatingPointError."),
    Habit("keras", "Sequential Input layers", "fitkit.Model(nn.Sequential(nn.Linear(13, 3)))", "Use torch's layers."),
    Habit("keras", "optimizers losses", "model.compile(torch.optim.Adam, nn.CrossEntropyLoss())", "Use torch's own."),
    Habit("keras", "metrics", 'model.compile("adam", loss, metrics=["precision"])', "torchmetrics objects work too."),
    Habit("keras", "models load_model", 'fitkit.Model(net).load("model.pt")', "Build the module first."),
    Habit("keras", "utils to_categorical", "", "Labels need not be one-hot."),
    Habit("hook", "on_batch_begin", "on_train_batch_begin"),
    Habit("hook", "on_batch_end", "on_train_batch_end"),
    Habit("hook", "on_test_begin on_test_batch_begin", "on_validation_begin"),
    Habit("hook", "on_test_end on_test_batch_end", "on_validation_end"),
    Habit(
        "hook",
        "on_predict_begin on_predict_end on_predict_batch_begin on_predict_batch_end",
        "",
        "predict runs no callbacks.",
    ),
)


@functools.cache
def habits_in(place: str) -> dict[str, Habit]:
    return {name: habit for habit in HABITS if place in habit.places.split() for name in habit.names.split()}


def check_name(place: str, name: str) -> None:
    """Refuse Keras's name of a loss, a metric, a setting or a hook."""
    if habit := habits_in(place).get(name):
        error = ValueError if place in ("loss", "metric") else TypeError
        raise error(f"{name!r} is Keras's name for a {place}. {_advice(habit)}")


def check_keywords(place: str, keywords: Iterable[str]) -> None:
    """Refuse all of Keras's keywords at once, so that one correction is enough."""
    habits = habits_in(place)
    if given := [name for name in keywords if name in habits]:
        lines = {habits[name]: f"\n  {name}=: {_advice(habits[name])}" for name in given}
        raise TypeError(f"{place} does not take Keras's {', '.join(given)}.{''.join(lines.values())}")


def refusing_keywords(function: Callable[P, T]) -> Callable[P, T]:
    """A decorator for methods. It leaves their signatures as they are."""
    owner, name = function.__qualname__.split(".")
    place = owner if name == "__init__" else name
    theirs = habits_in(place).keys()

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if place == "evaluate" and len(args) > 2:
            raise TypeError(f"evaluate takes its data as one argument. {_advice(habits_in(place)['y'])}")
        if not theirs.isdisjoint(kwargs):
            check_keywords(place, kwargs)
        if place == "fit" and len(args) > 2 and "val" in kwargs:
            raise TypeError(f"fit takes the training data as one argument. {_advice(habits_in(place)['y'])}")
        return function(*args, **kwargs)

    return checked


def check_hook_names(callback: object, base: type) -> None:
    for theirs, habit in habits_in("hook").items():
        # A callback that has our hook too may call the other from there.
        if hasattr(callback, theirs) and (
            not habit.ours or getattr(type(callback), habit.ours) is getattr(base, habit.ours)
        ):
            remedy = habit.note or f"The nearest hook is {habit.ours}."
            raise TypeError(f"{type(callback).__name__} has Keras's hook {theirs}, which fitkit never calls. {remedy}")


def refuse_attribute(module: str, name: str) -> NoReturn:
    """The `__getattr__` of a package."""
    if (habit := habits_in("keras").get(name)) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    # `from fitkit import name` would replace the text of an AttributeError with its own.
    is_import = inspect.stack(0)[1].function == "_handle_fromlist"
    raise (ImportError if is_import else AttributeError)(
        f"{name} belongs to Keras, and is not in {module}. {_advice(habit)}"
    )


def _advice(habit: Habit) -> str:
    return " ".join(filter(None, [f"Use {habit.ours}." if habit.ours else "Leave it out.", habit.note]))
