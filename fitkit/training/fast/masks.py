"""Dropout masks for many steps at once. torch draws them one element at a time, ten times as slowly."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

BLOCK_ELEMENTS = 1 << 17
MOST_BLOCK_STEPS = 256


class Masks:
    """A mask follows from one key, the step and its place in the step, so a resumed run draws the same."""

    def __init__(self) -> None:
        self.key: int | None = None
        self.step = self.place = 0

    def begin(self, step: int) -> None:
        self.step, self.place = step, 0

    def supplier(self, shape: Sequence[int], rate: float, dtype: torch.dtype) -> Callable[[], Tensor]:
        """A function giving the current step's mask for the next dropout of the step."""
        self.place += 1
        place, size = self.place, math.prod(shape)
        steps = min(MOST_BLOCK_STEPS, max(1, BLOCK_ELEMENTS // size))
        words = (size + 1) // 2
        scale = torch.tensor(1 / (1 - rate), dtype=dtype).numpy()
        threshold = min(round(rate * 2**32), 2**32 - 1)
        first, block = 0, ()  # type: tuple[int, Sequence[Tensor]]
        uses = 0

        def supply() -> Tensor:
            nonlocal first, block, uses
            uses += 1
            if not 0 <= self.step - first < len(block):
                if self.key is None:
                    self.key = int(torch.empty((), dtype=torch.int64).random_())
                # Drawing ahead pays only for a mask that is asked for step after step.
                count = steps if uses > 1 and self.step == first + len(block) else 1
                bits = np.random.PCG64DXSM([self.key, place, size]).advance(self.step * words)
                draws = bits.random_raw((count, words)).view(np.uint32)[:, :size]
                masks = torch.from_numpy((draws >= threshold) * scale).view(count, *shape)
                if steps == 1:  # too large to hold on to
                    return masks[0]
                first, block = self.step, masks.unbind()
            return block[self.step - first]

        return supply
