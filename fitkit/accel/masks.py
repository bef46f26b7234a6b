"""Dropout masks, drawn in bulk. torch draws them one element at a time, ten times as slowly."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fitkit._utils import private
from fitkit._utils.types import StateDict
from fitkit.data.forms import draw_seed

BLOCK_ELEMENTS = 1 << 17
MOST_BLOCK_STEPS = 256
FEWEST_ELEMENTS = 1 << 12  # for a mask on its own, whose generator must first be seeded


def suits_rate(rate: float) -> bool:
    return 0.01 <= rate <= 0.99


def suits_bernoulli(mask: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> bool:
    return mask.numel() >= FEWEST_ELEMENTS and suits_rate(p) and private.is_ordinary_on_cpu(mask)


def bernoulli_(mask: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Tensor:
    """It follows from torch's generator alone, so checkpointing, which restores that, gets the same mask again."""
    bits = np.random.PCG64DXSM(draw_seed(generator))
    return mask.copy_(_kept(bits, 1, mask.numel(), 1 - p).view(mask.shape))


def _kept(bits: np.random.BitGenerator, count: int, size: int, rate: float) -> Tensor:
    """Masks of zeros and ones. 16 bits for each element meet the rate to within 1e-5."""
    draws = bits.random_raw((count, _words(size))).view(np.uint16)[:, :size]
    return torch.from_numpy((draws >= round(rate * 2**16)).view(np.uint8))


def _words(size: int) -> int:
    return (size + 3) // 4


class Masks:
    """The dropout masks of one fit. Each follows from one key, its step and its place there, so a resume is exact."""

    def __init__(self) -> None:
        self.key: int | None = None
        self.step = self.place = 0

    def next_step(self) -> None:
        self.step, self.place = self.step + 1, 0

    def state_dict(self) -> StateDict:
        return {"key": self.key, "step": self.step}

    def load_state_dict(self, state: StateDict) -> None:
        self.key, self.step = state["key"], state["step"]

    def supplier(self, shape: Sequence[int], rate: float, dtype: torch.dtype) -> Callable[[], Tensor]:
        """A function giving the current step's mask for the next dropout of the step."""
        self.place += 1
        place, size = self.place, math.prod(shape)
        steps = min(MOST_BLOCK_STEPS, max(1, BLOCK_ELEMENTS // size))
        scale = 1 / (1 - rate)
        first = count = uses = 0
        block: Sequence[Tensor] = ()

        def supply() -> Tensor:
            nonlocal first, count, uses, block
            if 0 <= self.step - first < count:
                return block[self.step - first]
            if self.key is None:
                self.key = draw_seed()
            ahead = steps if (uses := uses + 1) > 1 else 1  # outside a recording, it is asked only once
            bits = np.random.PCG64DXSM([self.key, place, size]).advance(self.step * _words(size))
            masks = _kept(bits, ahead, size, rate).to(dtype).mul_(scale).view(ahead, *shape)
            if ahead > 1:
                first, count, block = self.step, ahead, masks.unbind()
            return masks[0]

        return supply
