"""Which fits can be stacked. The `why_not` functions return the reason why a fit cannot be, or `None`."""

from collections.abc import Iterable

from torch import Tensor, nn, optim

from fitkit._utils import private
from fitkit._utils.snapshot import tensors_of
from fitkit.accel.accelerator import Accelerator
from fitkit.accel.known import is_patch
from fitkit.accel.reasons import Refusal
from fitkit.accel.sources import ReadAhead
from fitkit.accel.step import FastStep
from fitkit.data.forms import DEFAULT_BATCH_SIZE
from fitkit.engine.loop import FitLoop
from fitkit.objectives.metric_functions import PerBatch

# These update each weight independently of the others, so one optimizer can serve a matrix of many fits' weights.
OPTIMIZERS = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad)
STEP_HOOKS = ("on_train_batch_begin", "on_train_batch_end", "on_optimizer_step")
EPOCH_HOOKS = ("on_validation_begin", "on_validation_end", "on_epoch_end", "on_train_end")
COPIES_OF_WEIGHTS = 12  # an estimate that counts gradients, optimizer state and snapshots
MOST_WORK = 1 << 24  # the bytes of the parameters times the rows of a batch
MOST_DATA_BYTES = 48 << 20
TOO_FEW = "too few fits like it were under way, or too few steps were left, for a stack to save time"
TOO_LARGE = "it is so large that a stack would save nothing"


def is_small(module: nn.Module) -> bool:
    """Whether a module is small enough to be stacked at the default batch size."""
    return _is_little_work(tensors_of(module).values(), DEFAULT_BATCH_SIZE)


def _is_little_work(tensors: Iterable[Tensor], batch_size: int) -> bool:
    return sum(tensor.nbytes for tensor in tensors) * batch_size <= MOST_WORK


def held_bytes(loop: FitLoop, tensors: Iterable[Tensor]) -> int:
    """About how much memory a fit of a module with these tensors holds."""
    return COPIES_OF_WEIGHTS * sum(each.numel() * each.itemsize for each in tensors) + _data_bytes(loop)


def _data_bytes(loop: FitLoop) -> int:
    arrays = [source.plain for source in (loop.data.train, loop.data.val) if isinstance(source, ReadAhead)]
    return sum(source.rows * source.table.row_bytes for source in arrays)


def runs_user_code(loop: FitLoop, accelerator: Accelerator) -> bool:
    """Whether anything that runs between its epochs may change the fit, or draw random numbers."""
    hooks = [hook for name in EPOCH_HOOKS for hook in loop.callbacks.hooks(name)]
    has_hooks = loop.callbacks.hooks("on_epoch_begin") or any(hook.is_users or not hook.only_reads for hook in hooks)
    has_only_arrays = all(isinstance(source, ReadAhead) for source in accelerator.sources)
    return bool(has_hooks) or loop.metrics.runs_user_code or not has_only_arrays


def why_not_at_all(loop: FitLoop) -> str | None:
    """Check what is known before the fit has trained."""
    setup, options, train = loop.setup, loop.setup.options, loop.data.train
    reasons = {
        "compile was given fast=False": not options.fast,
        "stacks need the CPU and a single process": setup.device.type != "cpu" or loop.dist.size > 1,
        "stacks do not combine with train_step, augment, accumulate, precision, torch_compile or steps_per_epoch": (
            options.has_own_step or options.augment or options.accumulate > 1 or options.precision
        )
        or (options.torch_compile or loop.config.steps_per_epoch),
        "stacks need arrays, with a label in every row": type(train) is not ReadAhead
        or train.plain.table.has_ignored_rows,
        "its data is too large to copy into a stack": _data_bytes(loop) > MOST_DATA_BYTES,
        "a callback, a scheduler or the display acts on each batch": any(map(loop.callbacks.hooks, STEP_HOOKS)),
        "a metric must see each batch": any(isinstance(each, PerBatch) for each in setup.objective.metrics.values()),
        "stacks need one optimizer, which is exactly SGD, Adam, AdamW, RMSprop or Adagrad": (
            len(setup.optimizers.by_glob) > 1 or type(setup.optimizers.first) not in OPTIMIZERS
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def why_not_now(loop: FitLoop, step: FastStep) -> str | None:
    """Check the module and the optimizer. Call this after a step, when lazy layers have their weights."""
    cache, optimizer = step.cache, loop.setup.optimizers.first
    if not cache.is_pure() or cache.code is None:
        return cache.refusal
    if not _is_little_work(cache.code.guards.tensors.values(), loop.data.train.batch_size or 1):
        return TOO_LARGE
    if not cache.code.is_certain:
        otherwise = None, "it uses something like NumPy, `.data` or an autograd Function"
        place, doubt = next(iter(cache.code.doubts.items()), otherwise)
        return str(Refusal(f"every line must be known to be harmless, but {doubt}", place))
    if private.is_step_observed(optimizer) or is_patch(type(optimizer).step):
        return "the optimizer has hooks"
    return None
