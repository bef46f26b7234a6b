"""A learning rate that warms up and then falls along a cosine."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fitkit._utils.checks import number


@dataclass(frozen=True)
class WarmupCosine:
    """What `warmup_cosine` returns. The scheduler is built once the length of a fit is known."""

    share: float

    def __repr__(self) -> str:
        return f"warmup_cosine({self.share})"


def warmup_cosine(share: float = 0.05) -> WarmupCosine:
    """For `compile(scheduler=...)`: rise to `lr` over that share of the fit's updates, then fall to zero on a cosine.

    Example:
        ```python
        model.compile("adamw", "cross_entropy", lr=3e-3, scheduler=fitkit.warmup_cosine(0.05)).fit((X, y), epochs=5)
        ```
    """
    return WarmupCosine(number("The share of the updates that warm up", share, below=1))


class WarmupCosineLR(LRScheduler):
    """Warms up linearly, then follows a cosine. No update is wasted on a rate of 0, not even the first or last."""

    def __init__(self, optimizer: Optimizer, share: float, total_steps: int) -> None:
        self.share, self.total_steps = share, total_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        warm, done = math.ceil(round(self.share * self.total_steps, 6)), self.last_epoch
        progress = min((done - warm) / max(self.total_steps - warm, 1), 1)
        factor = (done + 1) / warm if done < warm else (1 + math.cos(math.pi * progress)) / 2
        return [peak * factor for peak in self.base_lrs]
