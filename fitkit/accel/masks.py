"""Dropout masks for many steps at once. torch draws them one element at a time, ten times as slowly."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fitkit._utils.types import StateDict

BLOCK_ELEMENTS = 1 << 17
MOST_BLOCK_STEPS = 256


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
        words = (size + 3) // 4  # 16 bits for each element, which meets the rate to within 1e-5
        scale = 1 / (1 - rate)
        threshold = round(rate * 2**16)
        first = count = uses = 0
        block: Tensor | None = None

        def supply() -> Tensor:
            nonlocal first, count, uses, block
            if block is not None and 0 <= self.step - first < count:
                return block[self.step - first]
            if self.key is None:
                self.key = int(torch.empty((), dtype=torch.int64).random_())
            ahead = steps if (uses := uses + 1) > 1 else 1  # outside a recording, it is asked only once
            bits = np.random.PCG64DXSM([self.key, place, size]).advance(self.step * words)
            draws = bits.random_raw((ahead, words)).view(np.uint16)[:, :size]
            masks = torch.from_numpy((draws >= threshold).view(np.uint8)).to(dtype).mul_(scale).view(ahead, *shape)
            if ahead > 1:
                first, count, block = self.step, ahead, masks
            return masks[0]

        return supply
