"""One thread for a tiny network, where waking a second takes longer than the work."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fitkit.data.arrays import ArraySource
from fitkit.data.sources import Source

# The bytes of the parameters times those of a batch: an upper bound on the work, even for convolutions.
TINY = 1 << 28


def is_tiny(parameter_bytes: int, source: Source) -> bool:
    if not isinstance(source, ArraySource) or source.table.device.type != "cpu":
        return False
    return parameter_bytes * source.sizes[0] * source.table.row_bytes <= TINY


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
