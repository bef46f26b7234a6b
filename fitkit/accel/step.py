"""The plain step, made quicker."""

import copy
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from fitkit._utils import private
from fitkit._utils.types import StateDict
from fitkit.accel.fused import FusedOptimizers
from fitkit.accel.masks import Masks
from fitkit.accel.passes import BUFFER_BYTES
from fitkit.accel.purity import PureCode, inspect_loss
from fitkit.accel.reasons import Refusal
from fitkit.accel.swaps import Swaps
from fitkit.accel.threads import ThreadLimit
from fitkit.accel.trace_cache import MOST_BYTES, TraceCache
from fitkit.accel.watch import UserCodeWatch
from fitkit.data.batch import Batch
from fitkit.engine.accumulation import MicroBatch
from fitkit.engine.step import TrainStep
from fitkit.objectives.forward import Result

# Impure code is inspected again only after some plain steps, since an inspection takes longer than a small step.
# The gap doubles each time that the code is still impure.
FEWEST_PLAIN_STEPS, MOST_PLAIN_STEPS = 32, 1024


class FastStep:
    """Gets the gradients from a replay of the plain step's `backward`, and updates with fused kernels.

    A replay's gradients are static: the next replay overwrites them. Before the user's code runs, they
    are replaced by copies that it may keep.
    """

    def __init__(self, plain: TrainStep, watch: UserCodeWatch, threads: ThreadLimit) -> None:
        self.plain, self.watch = copy.copy(plain), watch
        self.plain.optimizers = self.optimizers = FusedOptimizers(plain.optimizers, watch)
        self.masks = Masks()
        self.swaps = Swaps(plain.setup.module, plain.setup.device, plain.setup.options.torch_compile)
        self.parameters: list[nn.Parameter] = []  # as of the latest inspection
        self.cache = TraceCache(
            partial(_fresh_gradients, plain, self.parameters),
            partial(_inspect, plain, self.parameters),
            watch,
            plain.setup.device,
            self.masks,
            threads,
        )
        self._gradients_of: Callable[[Batch], tuple[Result, list[Tensor | None]]] = self.cache
        self.plain_steps_left = self._gap = self.batches = 0

    def zero_grad(self) -> None:
        if self.optimizers.static is None:  # otherwise the next replay replaces them all
            self.plain.zero_grad()

    def backward(self, micro: MicroBatch) -> Result:
        self.batches += 1
        if not self.swaps.suit(micro.batch):
            return self._backward(micro)
        with private.with_own_kernels():
            return self._backward(micro)

    def _backward(self, micro: MicroBatch) -> Result:
        if (
            self.plain_steps_left
            or not self.cache.accepts(micro.batch)
            or (micro.shares and not self._can_share(micro))
        ):
            self.plain_steps_left = (self.plain_steps_left or self._next_gap()) - 1
            if self.optimizers.static is not None:
                self.plain.zero_grad()
            self.watch.before_user_code()
            return self.plain.backward(micro)
        self.masks.next_step()
        if micro.shares is not None:
            return self._accumulate(micro)
        result, gradients = self._gradients_of(micro.batch)
        if self.cache.code is None:  # the call has shown it not to be pure
            self.plain_steps_left = self._next_gap() - 1
        elif gradients is not self.optimizers.static:
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient
            # Large gradients come from no replay, and must not be held while the next ones are computed.
            self.optimizers.static = gradients if self.cache.parameter_bytes <= MOST_BYTES else []
            self.watch.undo_before_user_code(self._hand_over)
        return result

    def update(self, result: Result, recompute: Callable[[], Result]) -> None:
        if self.plain.gives_closure:
            recompute = partial(self._with_the_same_masks, recompute)
        self.plain.update(result, recompute)

    def before_user_code(self) -> None:
        self.watch.before_user_code()

    def state_dict(self) -> StateDict:
        masks, updates = self.masks.state_dict(), self.optimizers.updates
        return {"masks": masks, "updates": updates, "plain_steps_left": self.plain_steps_left, "gap": self._gap}

    def load_state_dict(self, state: StateDict) -> None:
        if state:  # a checkpoint of the plain step has none
            self.masks.load_state_dict(state["masks"])
            self.optimizers.updates, self.plain_steps_left = state["updates"], state["plain_steps_left"]
            self._gap = state.get("gap", 0)

    def _next_gap(self) -> int:
        if self.batches == 1 and any(map(nn.parameter.is_lazy, self.plain.setup.module.parameters())):
            return 1  # this step makes the weights, after which the module may well be pure
        self._gap = min(MOST_PLAIN_STEPS, 2 * self._gap or FEWEST_PLAIN_STEPS)
        return self._gap

    def _can_share(self, micro: MicroBatch) -> bool:
        """Whether a micro-batch may be replayed. A replay scales the finished gradient, which rounds differently."""
        if self.plain.setup.objective.has_several_means(micro.batch):
            self.cache.refusal = "under accumulate, each output's loss needs its own weight"
        elif self.cache.code and not self.cache.code.is_certain:
            self.cache.refusal = "under accumulate, every line that it can reach must be known to be harmless"
        else:
            return True
        return False

    def _hand_over(self) -> None:
        self.optimizers.static = None
        _copy_static_gradients(self.parameters)

    def _accumulate(self, micro: MicroBatch) -> Result:
        assert micro.shares is not None
        totals = [parameter.grad for parameter in self.parameters]
        result, gradients = self._gradients_of(micro.batch)
        for parameter, total in zip(self.parameters, totals, strict=True):
            parameter.grad = total
        share = micro.shares(result)["loss"]
        for parameter, total, gradient in zip(self.parameters, totals, gradients, strict=True):
            if gradient is not None:
                parameter.grad = gradient * share if total is None else total.add_(gradient * share)
        if micro.is_last and (penalty := self.plain.penalty()) is not None and penalty.requires_grad:
            penalty.backward()
        return result

    def _with_the_same_masks(self, recompute: Callable[[], Result]) -> Result:
        """A line search or a sharpness-aware step needs the same dropout at each point."""
        step = self.masks.step
        self.masks.step -= 1
        result = recompute()
        self.masks.step = step
        self.watch.before_user_code()  # the optimizer goes on, and may keep these gradients
        return result


# These are functions, not methods, so that no reference cycle keeps a finished fit's memory.
def _inspect(plain: TrainStep, parameters: list[nn.Parameter]) -> PureCode:
    setup = plain.setup
    if plain.scaler or plain.parallel or setup.options.torch_compile:
        raise Refusal("replays do not combine with fp16, torchrun or torch_compile")
    parameters[:] = plain.parameters()
    return inspect_loss(setup, parameters)


def _fresh_gradients(
    plain: TrainStep, parameters: list[nn.Parameter], batch: Batch
) -> tuple[Result, list[Tensor | None]]:
    for parameter in parameters:
        parameter.grad = None
    micro = MicroBatch(batch, is_last=plain.setup.options.accumulate == 1)  # a share of an update has no penalty
    return plain.backward(micro), [parameter.grad for parameter in parameters]


def _copy_static_gradients(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        # On the CPU, a gradient with more elements than the buffers have bytes cannot lie in one.
        if (gradient := parameter.grad) is not None and (gradient.is_cuda or gradient.numel() <= BUFFER_BYTES):
            parameter.grad = gradient.clone()
