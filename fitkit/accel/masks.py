"""Dropout masks, drawn in bulk. torch draws them one element at a time, ten times as slowly."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fitkit._utils import private
from fitkit._utils.types import StateDict
from fitkit.data.forms import draw_seed

BLOCK_ELEMENTS = 1 << 17
MOST_BLOCK_STEPS = 256
FEWEST_ELEMENTS = 1 << 12  # a smaller mask does not repay the cost of seeding a generator for it


def suits_rate(rate: float) -> bool:
    return 0.01 <= rate <= 0.99


def suits_bernoulli(mask: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> bool:
    return mask.numel() >= FEWEST_ELEMENTS and suits_rate(p) and private.is_ordinary_on_cpu(mask)


def bernoulli_(mask: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Tensor:
    """Fill a mask from a seed that torch's generator gives, so that activation checkpointing can repeat it."""
    bits = np.random.PCG64DXSM(draw_seed(generator))
    return mask.copy_(_kept(bits, 1, mask.numel(), 1 - p).view(mask.shape))


def _kept(bits: np.random.BitGenerator, count: int, size: int, rate: float) -> Tensor:
    """Masks of zeros and ones. 16 bits for each element meet the rate to within 1e-5."""
    draws = bits.random_raw((count, _words(size))).view(np.uint16)[:, :size]
    return torch.from_numpy((draws >= round(rate * 2**16)).view(np.uint8))


def _words(size: int) -> int:
    return (size + 3) // 4


class Masks:
    """The dropout masks of one fit. Each depends only on the key, step and order of use, so a resume is exact."""

    def __init__(self) -> None:
        self.key: int | None = None
        self.step = self.place = 0

    def next_step(self) -> None:
        self.step, self.place = self.step + 1, 0

    def state_dict(self) -> StateDict:
        return {"key": self.key, "step": self.step}

    def load_state_dict(self, state: StateDict) -> None:
        self.key, self.step = state["key"], state["step"]

    def supplier(self, shape: Sequence[int], rate: float, dtype: torch.dtype) -> "Supplier":
        """Make the supplier for the next dropout call of this step."""
        self.place += 1
        return Supplier(self, self.place, shape, rate, dtype)


class Supplier:
    """Gives the current step's mask for one dropout."""

    def __init__(self, masks: Masks, place: int, shape: Sequence[int], rate: float, dtype: torch.dtype) -> None:
        self.masks, self.place, self.shape, self.rate, self.dtype = masks, place, shape, rate, dtype
        self.size, self.scale = math.prod(shape), 1 / (1 - rate)
        self.block_steps = min(MOST_BLOCK_STEPS, max(1, BLOCK_ELEMENTS // self.size))
        self._first = self._count = self._uses = 0
        self._block: Sequence[Tensor] = ()

    def __call__(self) -> Tensor:
        masks = self.masks
        if 0 <= (place := masks.step - self._first) < self._count:
            return self._block[place]
        if masks.key is None:
            masks.key = draw_seed()
        self._uses += 1
        ahead = self.block_steps if self._uses > 1 else 1  # outside a recording, it is asked only once
        block = self.kept(masks.key, masks.step, ahead).to(self.dtype).mul_(self.scale).view(ahead, *self.shape)
        if ahead > 1:
            self._first, self._count, self._block = masks.step, ahead, block.unbind()
        return block[0]

    def kept(self, key: int, step: int, count: int) -> Tensor:
        """A row of zeros and ones for each of `count` steps from this one on."""
        bits = np.random.PCG64DXSM([key, self.place, self.size]).advance(step * _words(self.size))
        return _kept(bits, count, self.size, self.rate)
