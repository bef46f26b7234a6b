"""The facade: `Model` checks its arguments and hands over."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import MappingProxyType
from typing import Any, Literal

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from typing_extensions import Self

from fitkit._utils import files, freezing
from fitkit._utils.checks import flag, number, whole_number
from fitkit._utils.devices import choose_device
from fitkit._utils.keras_names import refusing_keywords
from fitkit._utils.rng import RNGState
from fitkit._utils.stopwatch import Stopwatch
from fitkit._utils.types import PathLike, StateDict
from fitkit.accel.accelerator import Accelerator, OpenFit
from fitkit.accel.compiler import CompiledLoss
from fitkit.callbacks.torch_scheduler import TorchScheduler
from fitkit.config.fit_config import FitConfig
from fitkit.config.train_setup import TrainOptions, TrainSetup
from fitkit.data.batch import Batch
from fitkit.data.dist import is_first_rank, join_job
from fitkit.data.fit_data import learn_preprocessing, open_fit_data
from fitkit.data.forms import Batching, BatchSize, Data, open_source
from fitkit.data.predictions import Predictions, as_inputs
from fitkit.data.preprocessing.preprocessor import Preprocess, Preprocessor, Survey
from fitkit.data.rows import Collate
from fitkit.data.schema import InputSchema
from fitkit.data_facts import facts_of
from fitkit.display.explanation import PARTS, Explanation
from fitkit.display.progress import Verbose, progress_for
from fitkit.display.summary import Summary
from fitkit.display.text import say
from fitkit.engine.callback_list import CallbackList, Callbacks
from fitkit.engine.evaluation import Evaluators
from fitkit.engine.fit_state import FitState
from fitkit.engine.loop import FitLoop
from fitkit.engine.own_step import OwnStep
from fitkit.engine.step import Step, TrainStep
from fitkit.history import History
from fitkit.inference import Inference, Recordings
from fitkit.lr_search import LrSearch, search_lr
from fitkit.model_state import ModelState
from fitkit.objectives.class_weights import ClassWeightSpec
from fitkit.objectives.forward import LossResult
from fitkit.objectives.heads import SOLE_OUTPUT, Heads, PerOutput
from fitkit.objectives.losses import LossLike
from fitkit.objectives.metrics import Metrics, MetricsLike
from fitkit.objectives.objective import Objective
from fitkit.objectives.outputs import Outputs
from fitkit.objectives.readout import as_text, classes, probabilities
from fitkit.optim.building import OptimizerLike, build_optimizers
from fitkit.optim.optimizers import Optimizers, ParameterNames
from fitkit.optim.schedulers import SchedulerLike
from fitkit.optim.settings import TABLE, Settings, SettingValue
from fitkit.row_scores import RowScores


class Model:
    """Gives any `nn.Module` `compile` and `fit`. The module stays your own object.

    Args:
        module: The network.
        device: `"auto"` leaves a module that is on an accelerator there, else takes the best one present.
        preprocess: Learn from the first fit's training rows how to turn raw data into numbers. A dict also gives
            single columns their role: `"number"`, `"category"` or `"drop"`.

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

    def __init__(
        self, module: nn.Module, device: str | torch.device = "auto", *, preprocess: Preprocess = False
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"Model wraps an instance of torch.nn.Module, got {module!r:.80}.")
        self._state = ModelState(Preprocessor(preprocess), Heads(module, None))
        self.device = choose_device(module, device)
        self.module = module.to(self.device)
        self.epoch = 0
        self.history: History | None = None
        self.stop_training = False
        self._held: set[str] = set()
        self._minimize: Callable[[LossResult, str | None, bool], None] | None = None
        self._fit_state: FitState | None = None
        self._explanation: Explanation | None = None
        self._forget_calls()

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        """The `torch.optim` object, once compiled. Of several, it is the first."""
        return self._state.setup.optimizers.first if self._state.setup else None

    @property
    def optimizers(self) -> Mapping[str, torch.optim.Optimizer]:
        """Each optimizer under its glob. A model's only one is under `"*"`."""
        return MappingProxyType(self._state.setup.optimizers.by_glob if self._state.setup else {})

    @property
    def fit_state(self) -> FitState:
        """The fit under way, for callbacks."""
        if self._fit_state is None:
            raise AttributeError("fit_state exists only during a fit, for callbacks. Afterwards, see model.history.")
        return self._fit_state

    @property
    def settings(self) -> Mapping[str, float]:
        """The value of each setting that applies, or the largest where it differs. `set` changes them."""
        return MappingProxyType(self._state.setup.settings.current() if self._state.setup else {})

    @property
    def train_setup(self) -> TrainSetup:
        """All that `compile` has put together, for code that builds on a Model."""
        return self._ready("train_setup")

    @property
    def has_preprocessing(self) -> bool:
        """Whether `preprocess` is on, so that the weights mean nothing alone."""
        return self._state.preprocessor.is_on

    @property
    def feature_names(self) -> list[str] | dict[str, list[str]] | None:
        """The columns that the module is given, once a fit has shown them. For several inputs, those of each."""
        names = {name: list(known) for name, known in self._state.feature_names.items() if name[0] == "x"}
        names |= self._state.preprocessor.feature_names()
        return names.get("x") or names or None

    @property
    def classes(self) -> list[str] | dict[str, list[str]] | None:
        """Text labels, in the order of the outputs. For several outputs, those of each.

        A fit finds and sorts them. Set this before the first one for another order, or for the labels of a loader.
        """
        found = self._state.preprocessor.classes()
        return found.get(SOLE_OUTPUT) or found or None

    @classes.setter
    def classes(self, classes: Iterable[str] | Mapping[str, Iterable[str]]) -> None:
        self._state.preprocessor.set_classes(classes)

    @refusing_keywords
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
            optimizer: A `torch.optim` name, class or instance, or a function of the parameters. A dict
                gives each name glob its own, and the first glob that matches a parameter wins.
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
            scheduler: `"one_cycle"`, `warmup_cosine(...)`, or a function from an optimizer to a torch scheduler. It
                serves every optimizer, unless it is a dict by their globs.
            clip_grad_norm: The largest norm of the whole gradient.
            accumulate: Batches in each update.
            precision: `"bf16"` or `"fp16"` for mixed precision.
            torch_compile: Run the step through `torch.compile`.
            fast: `False` takes the plain path, with no shortcuts.
            **settings: `lr`, `dropout`, `l1`, `max_weight_norm` or `label_smoothing`, as for `set`.
        """
        self._check_idle("compile")
        own_step = getattr(self.train_step, "__func__", self.train_step) if self._overrides("train_step") else None
        options = TrainOptions(
            augment, scheduler, clip_grad_norm, accumulate, precision, torch_compile, fast, prepare, own_step
        )
        heads = Heads(self.module, loss, loss_weights, outputs, ignore_index, shift_labels, augment is not None)
        heads.inherit(self._state.heads)
        named = Metrics(metrics, heads, taken=TABLE)
        objective = Objective(self.module, heads, named, self.compute_loss if self._overrides("compute_loss") else None)
        parameters = objective.parameters()
        optimizers = Optimizers(
            build_optimizers(optimizer, parameters, settings.get("lr")),
            ParameterNames(objective.parameters),
            GradScaler(self.device.type) if precision == "fp16" else None,
        )
        setup = TrainSetup(
            self.module,
            self.device,
            objective,
            optimizers,
            Settings(objective, optimizers, no_decay),
            options,
            self._held,
        )
        setup.begin_with({"weight_decay": weight_decay, "momentum": momentum, **settings})
        self._state.setup = setup
        self._state.use_heads(heads)
        self._forget_calls()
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

    def freeze(self, *globs: str) -> Self:
        """Hold the parameters, BatchNorm statistics and dropout of the matching parts, or of all. Returns the model."""
        freezing.freeze(self.module, globs or ("*",), self._held, self._fit_state is not None)
        return self

    def unfreeze(self, *globs: str) -> Self:
        """Let the parts that match, or all, train again. No new `compile` is needed. Returns the model."""
        freezing.unfreeze(self.module, globs or ("*",), self._held)
        if self._fit_state and self._state.setup:
            self._state.setup.optimizers.check_matched(self._state.setup.objective.parameters())
        return self

    @refusing_keywords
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
        cache: bool = False,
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
            cache: Read each Dataset once and keep its items, in up to a quarter of the memory.
            check_finite: Refuse arrays with NaN or infinity.
            verbose: 0 for silence, 2 for rows without a bar.
        """
        config = FitConfig(
            epochs, val_every, steps_per_epoch, eval_train, seed, batch_size, shuffle, class_weight, collate_fn, cache
        )
        with self.open_fit(train, val, config, check_finite, callbacks, verbose) as (loop, _):
            return loop.fit()

    def open_fit(
        self,
        train: Data,
        val: Data | float | None,
        config: FitConfig,
        check_finite: bool = True,
        callbacks: Callbacks = (),
        verbose: Verbose = 0,
    ) -> AbstractContextManager[OpenFit]:
        """A fit that is put together but not run, for code that builds on a Model and takes it epoch by epoch."""
        self._check_idle("fit")
        setup = self._ready("fit")
        spec = setup.options.scheduler
        scheduler = TorchScheduler(spec, setup.settings, setup.options.accumulate) if spec else None
        return self._opened(train, val, config, check_finite, [callbacks, scheduler, progress_for(verbose)])

    @refusing_keywords
    def evaluate(
        self, data: Data, *, batch_size: BatchSize = None, collate_fn: Collate | None = None, check_finite: bool = True
    ) -> dict[str, float]:
        """The loss and metrics over all of `data`, such as `{"loss": 0.31, "accuracy": 0.9}`."""
        batching = Batching(batch_size, collate_fn=collate_fn, needs_all_rows=True)
        return self._inference().evaluate(self._ready("evaluate"), data, batching, check_finite)

    def evaluate_rows(
        self,
        data: Data,
        *,
        batch_size: BatchSize = None,
        collate_fn: Collate | None = None,
        check_finite: bool = True,
        keep_outputs: bool = True,
    ) -> RowScores:
        """As `evaluate`, but the result also has the loss of each row, as `losses`.

        Without `keep_outputs`, it does not hold on to large outputs.
        """
        batching = Batching(batch_size, collate_fn=collate_fn, needs_all_rows=True)
        return self._inference().evaluate_rows(self._ready("evaluate_rows"), data, batching, check_finite, keep_outputs)

    @refusing_keywords
    def predict(
        self, x: Data, *, batch_size: BatchSize = None, collate_fn: Collate | None = None, check_finite: bool = True
    ) -> Predictions:
        """The raw outputs, one per row and in order. A tuple `x` means several inputs.

        NumPy, pandas and lists give NumPy arrays. Anything else gives tensors.
        """
        return self._inference().predict(x, Batching(batch_size, collate_fn=collate_fn), check_finite, None)

    @refusing_keywords
    def predict_proba(
        self, x: Data, *, batch_size: BatchSize = None, collate_fn: Collate | None = None, check_finite: bool = True
    ) -> Predictions:
        """Probabilities, in the shape of the outputs."""
        return self._inference().predict(x, Batching(batch_size, collate_fn=collate_fn), check_finite, probabilities)

    @refusing_keywords
    def predict_classes(
        self,
        x: Data,
        *,
        threshold: float | None = None,
        batch_size: BatchSize = None,
        collate_fn: Collate | None = None,
        check_finite: bool = True,
    ) -> Predictions:
        """The likeliest class of each row, or 0 and 1 for each yes-or-no output. Text labels come back as text.

        With a `threshold`, a yes or the second of two classes is chosen where its probability is above that.
        """
        if threshold is not None:
            threshold = number("threshold", threshold, below=1, positive=True)
        batching = Batching(batch_size, collate_fn=collate_fn)
        return as_text(self._state.heads, self._inference().predict(x, batching, check_finite, classes, threshold))

    def compute_loss(self, batch: Batch) -> LossResult:
        """Override this for an unusual step.

        Return the loss, or a dict of `"loss"` and further scalars to log. The dict may also hold the `"output"` and
        `"target"` for the metrics, and the `"count"` of the items that the loss is a mean over.
        `self.module.training` tells training from validation.
        """
        return self._ready("compute_loss").objective.score(batch)

    def train_step(self, batch: Batch) -> LossResult:
        """Override this to own the update. Call `minimize` in it, and return what `compute_loss` would.

        Validation still uses `compute_loss`.
        """
        result = self.compute_loss(batch)
        self.minimize(result)
        return result

    def minimize(self, loss: LossResult, glob: str | None = None, *, retain_graph: bool = False) -> None:
        """In `train_step`, make one whole update: gradients, precision, clipping and the average over processes.

        Args:
            loss: A mean, one loss for each row, or the dict of `compute_loss`.
            glob: That of the optimizer to step, as given to `compile`. Left out, all of them step.
            retain_graph: Keep the graph, for another `minimize` of a loss that shares it.
        """
        if self._minimize is None:
            raise ValueError("minimize can be called only inside train_step, during a fit.")
        self._minimize(loss, glob, retain_graph)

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
        # A stand-in takes the History. What preprocessing learns, and the size of a lazy layer, cannot be undone.
        is_unmade = self._state.preprocessor.is_waiting or any(map(nn.parameter.is_lazy, self.module.parameters()))
        model = copy.deepcopy(self) if is_unmade else copy.copy(self)
        config = FitConfig(
            steps, 1, setup.options.accumulate, False, seed, batch_size, shuffle, class_weight, collate_fn
        )

        def fit(callbacks: Callbacks) -> History:
            with model._opened(train, None, config, check_finite, callbacks) as (loop, _):
                return loop.fit()

        return search_lr(model._ready("find_lr"), fit, start, end, steps, is_unmade)

    def summary(self, x: Data | None = None, *, collate_fn: Collate | None = None) -> Summary:
        """Show the layers and their parameter counts. With inputs `x`, also their output shapes for its first batch."""
        run = None
        if x is not None:
            inputs = as_inputs(x, collate_fn is not None, self._state.preprocessor.takes_table)
            if self._state.preprocessor.is_waiting:
                model = copy.deepcopy(self)
                learn_preprocessing(inputs, None, model._schema(False, for_loss=False), Batching(collate_fn=collate_fn))
                return model.summary(x, collate_fn=collate_fn)
            inference = self._inference()
            source = inference.open(inputs, Batching(collate_fn=collate_fn), False, for_loss=False)
            run = inference.predictor(
                source, lambda output: output, RNGState(self.device, source.generator)
            ).first_batch
        summary = Summary(self.module, run)
        if is_first_rank():
            summary.show()
        return summary

    def survey(self, data: Data, *, check_finite: bool = True) -> Survey:
        """Check arrays as a fit would, and find their classes and the role of each column. The model learns nothing.

        Models that `adopt` the result agree on those, even if each is fitted on only some of the rows.
        """
        self._ready("survey")
        schema, before = self._schema(check_finite, for_loss=True), self._state.preprocessor.state_dict()
        try:
            learn_preprocessing(data, None, schema, Batching())
            open_source(data, schema, Batching())
            return self._state.preprocessor.survey()
        finally:
            self._state.preprocessor.load_state_dict(before)

    def adopt(self, survey: Survey) -> Self:
        """Before the first fit, take the classes and roles that `survey` found. Returns the model."""
        self._state.preprocessor.adopt(survey)
        return self

    def explain(self) -> Explanation:
        """An account of the latest fit, to print: where its time went, and which shortcuts ran or why they did not."""
        if self._explanation is None:
            raise ValueError("explain describes a fit that has ended, and there has been none. Call fit first.")
        return self._explanation

    def save(self, path: PathLike) -> None:
        """Write the weights, the preprocessing, the optimizer's state and the settings."""
        if is_first_rank():
            files.check_no_checkpoint(path)
            with self._inference().final_weights():
                files.write_tensors(path, self.state_dict())

    def state_dict(self) -> StateDict:
        """What `save` writes. As with a module's, its tensors are the live ones."""
        return self._state.saved(self.module)

    def load(self, path: PathLike, *, strict: bool = True) -> Self:
        """Read a saved model, a checkpoint or `SaveBest`'s file. Before `compile`, only what `predict` needs is taken.

        With `strict=False`, only the weights that fit by name and shape are taken, and a line says which did not.
        """
        self._check_idle("load")
        stored = join_job(self.device).on_first_rank(lambda: files.read_tensors(path, "model"))
        return self.load_state_dict(stored, strict=strict, name=path)

    def load_state_dict(self, stored: StateDict, *, strict: bool = True, name: PathLike = "The state") -> Self:
        """As `load`, for what `state_dict` gave. An error calls it by `name`."""
        self._check_idle("load")
        if flag("strict", strict):
            self._state.load(self.module, stored, name)
        else:
            report = self._state.load_in_part(self.module, stored, name)
            if is_first_rank():
                say(report)
        self._forget_calls()
        return self

    def __getstate__(self) -> dict[str, object]:
        """A copy takes no part in a fit that is under way."""
        return vars(self) | {"_fit_state": None, "_minimize": None, "_state": copy.copy(self._state)}

    @contextmanager
    def _opened(
        self, train: Data, val: Data | float | None, config: FitConfig, check_finite: bool, callbacks: Callbacks
    ) -> Iterator[OpenFit]:
        """Bad input costs nothing, not even the last History."""
        before, preprocessing = (
            (self.history, self._state.feature_names, self.epoch),
            self._state.preprocessor.state_dict(),
        )
        loop = None
        try:
            loop, accelerator = self._assemble(train, val, config, check_finite, callbacks)
            yield loop, accelerator
            loop.history.data_facts = facts_of(loop.data, loop.setup.objective)
        except BaseException as error:
            has_trained = loop and self.history is loop.history and loop.position.step
            if not has_trained and (not loop or isinstance(error, ValueError | TypeError | OSError)):
                self.history, self._state.feature_names, self.epoch = before
                self._state.preprocessor.load_state_dict(preprocessing)
            raise
        finally:
            self._fit_state = self._minimize = None
            if loop and self.history is loop.history:
                loop.stopwatch.switch("other")
                seconds = {part: loop.stopwatch.seconds[part] for part in PARTS}
                self._explanation = Explanation(seconds, loop.stopwatch.items, accelerator.report())

    def _assemble(
        self, train: Data, val: Data | float | None, config: FitConfig, check_finite: bool, callbacks: Callbacks
    ) -> OpenFit:
        """Put a fit together from its plain pieces, each of which the accelerator may wrap."""
        setup, dist = self._ready("fit"), join_job(self.device)
        setup.check_trainable(dist)
        config.check_data(train, val)
        accelerator, stopwatch = Accelerator(setup.options.fast, config.passes_over), Stopwatch("data")
        room = accelerator.room if config.cache else None
        batching = Batching(config.batch_size, config.shuffle, dist=dist, collate_fn=config.collate_fn, cache=room)
        schema = self._schema(check_finite, for_loss=True)
        data = open_fit_data(train, val, schema, batching, accelerator.source, self._state.heads.are_classes)
        stopwatch.switch("other")
        step: Step
        if setup.options.has_own_step:
            step = own_step = accelerator.own_step(OwnStep(setup, dist, self.train_step))
        else:
            compute = CompiledLoss(setup) if setup.options.torch_compile else setup.compute
            step = accelerator.step(TrainStep(setup, dist, compute))
        evaluators = Evaluators(setup, config, data, step.before_user_code, accelerator.evaluator)
        loop = FitLoop(
            self, setup, config, data, step, evaluators, CallbackList(callbacks, step.before_user_code, stopwatch)
        )
        for callback in loop.callbacks.by_name.values():
            callback.model = self
        self._fit_state, self._state.feature_names = FitState(loop), data.schema.feature_names
        self._minimize = own_step.minimize if setup.options.has_own_step else None
        return loop, accelerator

    def _inference(self) -> Inference:
        return Inference(self.module, self.device, self._state, self._recordings, self._fit_state is not None)

    def _forget_calls(self) -> None:
        self._recordings = Recordings(self._state.setup)

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(Model, method)

    def _schema(self, check_finite: bool, *, for_loss: bool) -> InputSchema:
        return self._state.schema(self.module, self.device, check_finite, for_loss=for_loss)

    def _ready(self, action: str) -> TrainSetup:
        if self._state.setup is None:
            raise ValueError(f"Call compile before {action}, as in model.compile('adam', 'cross_entropy').")
        return self._state.setup

    def _check_idle(self, action: str) -> None:
        if self._fit_state:
            raise ValueError(f"{action} cannot be called during a fit. To change a setting, use model.set(...).")
