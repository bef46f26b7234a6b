"""A step that the user wrote, with quicker updates."""

from collections.abc import Callable

from fitkit._utils.types import StateDict
from fitkit.accel.fused import FusedOptimizers
from fitkit.accel.swaps import Swaps
from fitkit.accel.watch import UserCodeWatch
from fitkit.engine.accumulation import MicroBatch
from fitkit.engine.own_step import OwnStep
from fitkit.objectives.forward import LossResult, Result


class FusedOwnStep:
    """Runs the user's `train_step` as it is, but with fused kernels for its updates."""

    def __init__(self, plain: OwnStep, watch: UserCodeWatch) -> None:
        self.plain, self.watch = plain, watch
        plain.optimizers = self.optimizers = FusedOptimizers(plain.optimizers, watch)
        self.swaps = Swaps(plain.setup.module, plain.setup.device)

    def zero_grad(self) -> None:
        self.plain.zero_grad()

    def backward(self, micro: MicroBatch) -> Result:
        self.watch.before_user_code()
        with self.swaps.around(micro.batch):
            return self.plain.backward(micro)

    def minimize(self, loss: LossResult, glob: str | None, retain_graph: bool) -> None:
        self.plain.minimize(loss, glob, retain_graph)
        self.watch.before_user_code()

    def update(self, result: Result, recompute: Callable[[], Result]) -> None:
        self.plain.update(result, recompute)

    def before_user_code(self) -> None:
        self.watch.before_user_code()

    def state_dict(self) -> StateDict:
        return {"updates": self.optimizers.updates}

    def load_state_dict(self, state: StateDict) -> None:
        self.optimizers.updates = state.get("updates", 0)
