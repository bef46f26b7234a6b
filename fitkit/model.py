"""The facade: `Model` checks its arguments and hands over."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, Literal

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from typing_extensions import Self

from fitkit._utils import files
from fitkit._utils.checks import number, whole_number
from fitkit._utils.devices import choose_device
from fitkit._utils.rng import RNGState
from fitkit._utils.types import PathLike
from fitkit.accel.accelerator import Accelerator
from fitkit.accel.compiler import CompiledLoss
from fitkit.callbacks.torch_scheduler import TorchScheduler
from fitkit.data.batch import Batch
from fitkit.data.dist import is_first_rank, join_job
from fitkit.data.fit_data import open_fit_data
from fitkit.data.forms import Batching, BatchSize, Data, open_source
from fitkit.data.predictions import Predictions, as_inputs, check_keeps_order, like_inputs
from fitkit.data.rows import Collate
from fitkit.data.schema import InputSchema
from fitkit.data.source import Source
from fitkit.display.progress import Verbose, progress_for
from fitkit.display.summary import Summary
from fitkit.engine.callback_list import Callbacks
from fitkit.engine.config import FitConfig
from fitkit.engine.evaluation import Evaluator, evaluators_for
from fitkit.engine.fit_state import FitState
from fitkit.engine.loop import FitLoop
from fitkit.engine.prediction import Predictor
from fitkit.engine.saved_model import check_model_state, load_model_state, model_state
from fitkit.engine.setup import TrainOptions, TrainSetup
from fitkit.engine.step import TrainStep
from fitkit.history import History
from fitkit.lr_search import LrSearch, search_lr
from fitkit.objectives.class_weights import ClassWeightSpec
from fitkit.objectives.forward import LossResult
from fitkit.objectives.heads import Heads, PerOutput
from fitkit.objectives.losses import LossLike
from fitkit.objectives.metrics import Metrics, MetricsLike
from fitkit.objectives.objective import Objective
from fitkit.objectives.outputs import Outputs
from fitkit.objectives.readout import classes, probabilities
from fitkit.optim.optimizers import OptimizerLike, Optimizers, build_optimizer
from fitkit.optim.schedulers import SchedulerLike
from fitkit.optim.settings import TABLE, Settings, SettingValue


class Model:
    """Gives any `nn.Module` `compile` and `fit`. The module stays your own object.

    Args:
        module: The network.
        device: `"auto"` leaves a module that is on an accelerator there, else takes the best one present.

    Attributes:
        module: The network.
        device: Where it is.
        epoch: The current or last epoch of the latest fit, from 1.
        history: The latest fit's History, also after an error.
        stop_training: A callback sets this to end the fit.

    Example:
        ```python
        model = fitkit.Model(net).compile("adam", "cross_entropy", metrics=["accuracy"])
        history = model.fit((X, y), 0.2, epochs=10)
        ```
    """

    def __init__(self, module: nn.Module, device: str | torch.device = "auto") -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"Model wraps an instance of torch.nn.Module, got {module!r:.80}.")
        self.device = choose_device(module, device)
        self.module = module.to(self.device)
        self.epoch = 0
        self.history: History | None = None
        self.stop_training = False
        self._setup: TrainSetup | None = None
        self._heads = Heads(module, None)
        self._feature_names: dict[str, list[str]] = {}
        self._fit_state: FitState | None = None

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        """The `torch.optim` object, once compiled."""
        return self._setup.optimizers.first if self._setup else None

    @property
    def fit_state(self) -> FitState:
        """The fit under way, for callbacks."""
        if self._fit_state is None:
            raise AttributeError("fit_state exists only during a fit, for callbacks. Afterwards, see model.history.")
        return self._fit_state

    @property
    def settings(self) -> Mapping[str, float]:
        """The value of each setting that applies, or the largest where it differs. `set` changes them."""
        return MappingProxyType(self._setup.settings.current() if self._setup else {})

    def compile(
        self,
        optimizer: OptimizerLike = "adam",
        loss: LossLike | PerOutput[LossLike] = None,
        weight_decay: SettingValue | None = None,
        momentum: SettingValue | None = None,
        *,
        metrics: MetricsLike = (),
        loss_weights: PerOutput[float] | None = None,
        outputs: Outputs | PerOutput[Outputs] | None = None,
        ignore_index: int | PerOutput[int] | None = None,
        shift_labels: bool | PerOutput[bool] | None = None,
        prepare: Callable[[Any], object] | None = None,
        no_decay: Iterable[str] = (),
        augment: Callable[[Batch], Batch] | None = None,
        scheduler: SchedulerLike | None = None,
        clip_grad_norm: float | None = None,
        accumulate: int = 1,
        precision: Literal["bf16", "fp16"] | None = None,
        torch_compile: bool = False,
        fast: bool = True,
        **settings: SettingValue | None,
    ) -> Self:
        """Choose how to train, with a new optimizer and the present weights. Returns the model.

        Args:
            optimizer: A `torch.optim` name, class or instance, or a function of the parameters.
            loss: A name, a torch loss or `loss(output, target)`. `None` if the module returns its loss. For
                several outputs, a list or dict with the loss of each.
            weight_decay: As that optimizer means it. `None` keeps the optimizer's own value.
            momentum: SGD's and RMSprop's momentum, or the first beta of the Adam family.
            metrics: A list or dict of names, torchmetrics objects or `fn(output, target)`. In a dict, a key that names
                an output holds the metrics of that output.
            loss_weights: The factor on each output's loss in their sum, as a list or dict.
            outputs: `"logits"`, `"log_probs"` or `"probs"`, where a custom loss hides which.
            ignore_index: The label that counts in no loss or metric. For classes it is -100 unless given.
            shift_labels: Score position t against label t + 1, as Hugging Face's causal models do by default.
            prepare: A function from whatever a loader or Dataset yields as a batch to `(x, y)` or a `Batch`.
            no_decay: `"bias"`, `"norm"` or name globs, exempt from weight decay.
            augment: A function from a `Batch` to a `Batch`, for training only.
            scheduler: `"one_cycle"`, or a function from the optimizer to a torch scheduler.
            clip_grad_norm: The largest norm of the whole gradient.
            accumulate: Batches in each update.
            precision: `"bf16"` or `"fp16"` for mixed precision.
            torch_compile: Run the step through `torch.compile`.
            fast: `False` takes the plain path, with no shortcuts.
            **settings: `lr`, `dropout`, `l1`, `max_weight_norm` or `label_smoothing`, as for `set`.
        """
        self._check_idle("compile")
        options = TrainOptions(augment, scheduler, clip_grad_norm, accumulate, precision, torch_compile, fast, prepare)
        heads = Heads(self.module, loss, loss_weights, outputs, ignore_index, shift_labels, augment is not None)
        heads.inherit(self._heads)
        named = Metrics(metrics, heads, taken=TABLE)
        is_standard = getattr(self.compute_loss, "__func__", None) is Model.compute_loss
        objective = Objective(self.module, heads, named, None if is_standard else self.compute_loss)
        parameters = objective.parameters()
        optimizers = Optimizers(
            {"*": build_optimizer(optimizer, parameters, settings.get("lr"))},
            {parameter: name for name, parameter in parameters.items()},
            GradScaler(self.device.type) if precision == "fp16" else None,
        )
        setup = TrainSetup(
            self.module, self.device, objective, optimizers, Settings(objective, optimizers, no_decay), options
        )
        setup.begin_with({"weight_decay": weight_decay, "momentum": momentum, **settings})
        self._setup, self._heads = setup, heads
        return self

    def set(self, **settings: SettingValue) -> Self:
        """Change settings for good, without resetting the optimizer. Returns the model.

        Each takes a number, or values by name glob such as `lr={"backbone.*": 1e-5, "*": 1e-3}`.
        """
        setup = self._ready("set")
        setup.settings.set(settings)
        if not self._fit_state:
            setup.note_settings()
        return self

    def fit(
        self,
        train: Data,
        val: Data | float | None = None,
        epochs: int = 1,
        callbacks: Callbacks = (),
        *,
        batch_size: BatchSize = None,
        collate_fn: Collate | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        class_weight: ClassWeightSpec | None = None,
        val_every: int = 1,
        steps_per_epoch: int | None = None,
        eval_train: bool = False,
        check_finite: bool = True,
        verbose: Verbose = "auto",
    ) -> History:
        """Train from the present weights and optimizer state, and return a new History.

        Args:
            train: `(x, y)`, a bare `x`, a `Batch`, a Dataset, a list of rows, a DataLoader or an iterable of batches.
            val: The same, or the fraction of `train` to hold out.
            epochs: How many.
            callbacks: Callbacks, in lists that may nest.
            batch_size: 32 unless given, or `"full"`. A loader keeps its own.
            collate_fn: Makes a batch from a list of the rows of a Dataset or list, as in a DataLoader.
            shuffle: Draw a new order for each epoch. A loader keeps its own.
            seed: Fixes order and dropout, and leaves the global generators alone.
            class_weight: `{class: weight}` or `"balanced"`, for the training loss.
            val_every: Validate at the multiples of this epoch.
            steps_per_epoch: Batches in an epoch, for endless streams.
            eval_train: Also log `train_eval_loss`, measured as `val_loss` is.
            check_finite: Refuse arrays with NaN or infinity.
            verbose: 0 for silence, 2 for rows without a bar.
        """
        self._check_idle("fit")
        setup = self._ready("fit")
        config = FitConfig(
            epochs, val_every, steps_per_epoch, eval_train, seed, batch_size, shuffle, class_weight, collate_fn
        )
        spec = setup.options.scheduler
        scheduler = TorchScheduler(spec, setup.settings, setup.options.accumulate) if spec else None
        return self._fit(train, val, config, check_finite, [callbacks, scheduler, progress_for(verbose)])

    def evaluate(
        self, data: Data, *, batch_size: BatchSize = None, collate_fn: Collate | None = None, check_finite: bool = True
    ) -> dict[str, float]:
        """The loss and metrics over all of `data`, such as `{"loss": 0.31, "accuracy": 0.9}`."""
        setup = self._ready("evaluate")
        accelerator = Accelerator(setup.options.fast)
        batching = Batching(batch_size, collate_fn=collate_fn, needs_all_rows=True)
        source = accelerator.source(open_source(data, self._schema(check_finite, setup), batching))
        plain = Evaluator(setup, source, self._rng_to_keep(source), before_user_code=accelerator.watch.before_user_code)
        return accelerator.evaluator(plain)()

    def predict(
        self, x: Data, *, batch_size: BatchSize = None, collate_fn: Collate | None = None, check_finite: bool = True
    ) -> Predictions:
        """The raw outputs, one per row and in order. A tuple `x` means several inputs.

        NumPy, pandas and lists give NumPy arrays. Anything else gives tensors.
        """
        return self._predict(x, Batching(batch_size, collate_fn=collate_fn), check_finite, lambda output: output)

    def predict_proba(
        self, x: Data, *, batch_size: BatchSize = None, collate_fn: Collate | None = None, check_finite: bool = True
    ) -> Predictions:
        """Probabilities, in the shape of the outputs."""
        return self._predict(
            x, Batching(batch_size, collate_fn=collate_fn), check_finite, partial(probabilities, self._heads)
        )

    def predict_classes(
        self,
        x: Data,
        *,
        threshold: float | None = None,
        batch_size: BatchSize = None,
        collate_fn: Collate | None = None,
        check_finite: bool = True,
    ) -> Predictions:
        """The likeliest class of each row, or 0 and 1 for each yes-or-no output.

        With a `threshold`, a yes or the second of two classes is chosen where its probability is above that.
        """
        if threshold is not None:
            threshold = number("threshold", threshold, below=1, positive=True)
        return self._predict(
            x, Batching(batch_size, collate_fn=collate_fn), check_finite, partial(classes, self._heads, threshold)
        )

    def compute_loss(self, batch: Batch) -> LossResult:
        """Override this for an unusual step.

        Return the loss, or a dict of `"loss"` and further scalars to log. The dict may also hold the `"output"` and
        `"target"` for the metrics, and the `"count"` of the items that the loss is a mean over.
        `self.module.training` tells training from validation.
        """
        return self._ready("compute_loss").objective.score(batch)

    def find_lr(
        self,
        train: Data,
        start: float = 1e-6,
        end: float = 10.0,
        steps: int = 100,
        *,
        batch_size: BatchSize = None,
        collate_fn: Collate | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        class_weight: ClassWeightSpec | None = None,
        check_finite: bool = True,
    ) -> LrSearch:
        """Try learning rates from `start` to `end`, leaving weights, optimizer and generators untouched.

        Each of the `steps` rates gets one update. The keywords are those of `fit`.
        """
        self._check_idle("find_lr")
        setup = self._ready("find_lr")
        steps = whole_number("steps", steps, least=10)
        config = FitConfig(
            steps, 1, setup.options.accumulate, False, seed, batch_size, shuffle, class_weight, collate_fn
        )
        # A stand-in takes the History, so that this model keeps that of its last fit.
        return search_lr(setup, partial(copy.copy(self)._fit, train, None, config, check_finite), start, end, steps)

    def summary(self) -> Summary:
        """Show the layers and their parameter counts."""
        summary = Summary(self.module)
        if is_first_rank():
            summary.show()
        return summary

    def save(self, path: PathLike) -> None:
        """Write the weights, the optimizer's state and the settings."""
        if is_first_rank():
            state = model_state(self.module, self._setup, self._heads, self._feature_names)
            files.write_tensors(path, files.pack("model", state))

    def load(self, path: PathLike) -> Self:
        """Read a saved model or a checkpoint. Before `compile`, only what `predict` needs is taken."""
        self._check_idle("load")
        stored = join_job(self.device).on_first_rank(lambda: files.read_tensors(path, "model"))
        state = files.unpack(path, stored, "model", "checkpoint")
        check_model_state(path, state, self.module, self._setup)
        load_model_state(state, self.module, self._setup)
        self._feature_names = state["feature_names"]
        if self._setup:
            self._setup.settings.end_overrides()  # what a schedule had changed does not outlast its fit
        else:
            self._heads = Heads.restored(self.module, state["outputs"])
        return self

    def __getstate__(self) -> dict[str, object]:
        """A copy takes no part in a fit that is under way."""
        return vars(self) | {"_fit_state": None}

    def _fit(
        self, train: Data, val: Data | float | None, config: FitConfig, check_finite: bool, callbacks: Callbacks
    ) -> History:
        """Put a fit together from its plain pieces, each of which the accelerator may wrap, and run it."""
        setup, dist = self._ready("fit"), join_job(self.device)
        setup.check_trainable(dist)
        config.check_data(train, val)
        accelerator = Accelerator(setup.options.fast, trains=True)
        batching = Batching(config.batch_size, config.shuffle, dist=dist, collate_fn=config.collate_fn)
        schema = self._schema(check_finite, setup)
        data = open_fit_data(train, val, schema, batching, accelerator.source, self._heads.are_classes)
        compute = CompiledLoss(setup) if setup.options.torch_compile else setup.compute
        step = accelerator.step(TrainStep(setup, dist, compute))
        plain = evaluators_for(setup, config, data, step.before_user_code)
        evaluators = {prefix: accelerator.evaluator(each) for prefix, each in plain.items()}
        loop = FitLoop(self, setup, config, data, step, evaluators, callbacks)
        for callback in loop.callbacks.by_name.values():
            callback.model = self

        before = self.history, self._feature_names, self.epoch
        try:
            self._fit_state, self._feature_names = FitState(loop), data.schema.feature_names
            return loop.fit()
        except (ValueError, TypeError, OSError):
            # Bad input costs nothing, not even the last History.
            if self.history is not loop.history or not loop.position.step:
                self.history, self._feature_names, self.epoch = before
            raise
        finally:
            self._fit_state = None

    def _predict(
        self, x: Data, batching: Batching, check_finite: bool, read: Callable[[Predictions], Predictions]
    ) -> Predictions:
        check_keeps_order(x)
        options = self._setup.options if self._setup else TrainOptions()
        accelerator, inputs = Accelerator(options.fast), as_inputs(x, batching.collate_fn is not None)
        source = accelerator.source(open_source(inputs, self._schema(check_finite, None), batching))
        rng = self._rng_to_keep(source)
        plain = Predictor(self._heads.caller, self.device, options, source, read, rng)
        return like_inputs(accelerator.predictor(plain)(), inputs)

    def _rng_to_keep(self, source: Source) -> RNGState | None:
        """A pass that a callback makes must not change what the fit draws."""
        return RNGState(self.device, source.generator) if self._fit_state else None

    def _schema(self, check_finite: bool, setup: TrainSetup | None) -> InputSchema:
        schema = InputSchema(self.module, self.device, dict(self._feature_names), check_finite)
        if self._setup:
            schema.prepare, schema.output_names = self._setup.options.prepare, self._heads.named_losses
        if setup:
            setup.objective.prepare(self.device, schema.target_dtype)
            schema.validate_targets, schema.needs_targets = setup.objective.validate_targets, setup.objective.is_torch
        return schema

    def _ready(self, action: str) -> TrainSetup:
        if self._setup is None:
            raise ValueError(f"Call compile before {action}, as in model.compile('adam', 'cross_entropy').")
        return self._setup

    def _check_idle(self, action: str) -> None:
        if self._fit_state:
            raise ValueError(f"{action} cannot be called during a fit. To change a setting, use model.set(...).")
