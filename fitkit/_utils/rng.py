"""The global random generators of torch, NumPy and Python, taken together."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fitkit._utils.types import StateDict

# The generators belong to the process, so seeded fits on several threads must take turns.
ONE_FIT_AT_A_TIME = threading.RLock()


class RNGState:
    """Saves, restores and seeds the random generators that a fit draws from.

    `extra` is a loader's own generator. `torch_only` is for code known to draw from neither NumPy's nor Python's.
    """

    def __init__(self, device: torch.device, extra: torch.Generator | None = None, torch_only: bool = False):
        self.device, self.extra, self.torch_only = device, extra, torch_only
        self._backend: Any = None if device.type == "cpu" else torch.get_device_module(device)

    def state_dict(self) -> StateDict:
        state: StateDict = {"torch": torch.default_generator.get_state()}
        if self._backend:
            state[self.device.type] = self._backend.get_rng_state(self.device)
        if self.extra is not None:
            state["loader"] = self.extra.get_state()
        if not self.torch_only:
            state |= {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        return state

    def load_state_dict(self, state: StateDict) -> None:
        torch.default_generator.set_state(state["torch"])
        if self.device.type in state:
            self._backend.set_rng_state(state[self.device.type], self.device)
        if self.extra is not None and "loader" in state:
            self.extra.set_state(state["loader"])
        if "python" in state:
            random.setstate(state["python"])
            np.random.set_state(state["numpy"])

    @contextmanager
    def kept(self) -> Iterator[None]:
        state = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(state)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with self.kept():
            torch.default_generator.manual_seed(seed)
            if self._backend:
                fresh = torch.Generator(self.device).manual_seed(seed)
                self._backend.set_rng_state(fresh.get_state(), self.device)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield


def derive_seed(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest(), "big")
