"""What `predict` and `evaluate` keep from one call to the next."""

import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fitkit.accel.accelerator import Accelerator
from fitkit.accel.inference import FastCompute, FastPass, Setting
from fitkit.accel.sources import OneBatch, ReadAhead
from fitkit.data.batch import Batch
from fitkit.data.columns import ALL, Column
from fitkit.data.schema import InputSchema
from fitkit.engine.evaluation import Evaluator, InferencePass, T

OpenPass: TypeAlias = Callable[[Accelerator], Callable[[], T]]
MOST_FORMS = 256


class _Known(NamedTuple):
    """What an earlier call set up, for later calls whose arrays have the same types and shapes."""

    plain: InferencePass[Any]
    compute: FastCompute
    schema: InputSchema
    dtypes: list[torch.dtype]
    setting: Setting


class Turns:
    """Makes the threads that call one model take turns, since each call sets its modes and reuses a replay's memory."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[object, ...]:
        return Turns, ()


class Repeated(Generic[T]):
    """Keeps the recordings of one kind of call. A call gives the same bits whether or not it is the first.

    Small arrays with the shapes and dtypes of an earlier call skip the set-up of a pass. Their values are still
    checked, and they go to the module as one batch.
    """

    def __init__(self, enabled: bool, turns: Turns) -> None:
        self.enabled, self.turns = enabled, turns
        self._accelerator, self._is_running = Accelerator(enabled), False
        self._known: dict[Hashable, _Known] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Repeated, (self.enabled, self.turns)

    def __call__(self, data: object, options: Hashable, open_pass: OpenPass[T]) -> T:
        """`options` is a key for everything but `data` that affects the pass. With `None`, no set-up is reused."""
        with self.turns.lock:
            if self._is_running:  # a metric or the module has called the model again
                return open_pass(Accelerator(self.enabled))()
            return self._call(data, options, open_pass)

    def _call(self, data: object, options: Hashable, open_pass: OpenPass[T]) -> T:
        watch = self._accelerator.watch
        try:
            self._is_running = True
            watch.before_user_code()
            arrays = _plain_arrays(data) if options is not None else ()
            form = (options, *[(type(each), each.dtype, each.shape) for each in arrays]) if arrays else None
            if (known := self._known.get(form)) and (result := _again(known, arrays)) is not None:
                return result  # type: ignore[no-any-return]
            run = open_pass(self._accelerator)
            result = run()
            if form and isinstance(run, FastPass):
                self._remember(form, run, arrays)
            return result
        finally:
            watch.before_user_code()
            self._is_running = False

    def _remember(self, form: Hashable, run: FastPass[T], arrays: tuple[Any, ...]) -> None:
        source = run.plain.source
        if not (run.setting and isinstance(source, ReadAhead)):
            return
        table = source.plain.table
        dtypes = [column.dtype for column in table.columns]
        if len(self._known) >= MOST_FORMS:
            self._known.clear()
        may_be_ids = table.schema.keeps_integers and dtypes[0].is_floating_point  # a full pass checks those
        is_as_given = [column.shape for column in table.columns] == [each.shape for each in arrays]
        if is_as_given and not (may_be_ids or table.schema.preprocessor.is_on):
            run.plain.source = OneBatch(Batch(None))  # the user's arrays are not kept
            self._known[form] = _Known(run.plain, run.compute, table.schema, dtypes, run.setting)


def _again(known: _Known, arrays: tuple[Any, ...]) -> Any:
    """The result, or `None` if the module has changed or the values need a closer look."""
    plain, compute, schema = known.plain, known.compute, known.schema
    tensors = [Column(array, dtype).take(ALL) for array, dtype in zip(arrays, known.dtypes, strict=True)]
    if schema.check_finite and not all(math.isfinite(each.sum()) for each in tensors if each.is_floating_point()):
        return None
    batch = Batch(*tensors)
    if isinstance(plain, Evaluator):
        plain.setup.objective.forget_targets()
        if schema.ignored_rows(batch) is not None:
            return None
    return compute.run_again(plain, schema.to_device(batch), known.setting)


def _plain_arrays(data: Any) -> tuple[Any, ...]:
    """`(x,)` or `(x, y)`, if those are no more than arrays of numbers."""
    arrays: tuple[Any, ...] = data if type(data) is tuple and len(data) == 2 else ()
    if type(data) is Batch and data.y is None and data.weight is None:
        arrays = (data.x,)
    for each in arrays:
        is_tensor = type(each) is Tensor and each.is_cpu and each.layout is torch.strided and not each.requires_grad
        if not ((is_tensor and not each.is_nested) or (type(each) is np.ndarray and each.dtype.kind in "biuf")):
            return ()
    return arrays
