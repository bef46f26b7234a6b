"""The interface through which every form of data is read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch

from fitkit.data.batch import Batch


class Source(ABC):
    """A data set as batches on the model's device. Each iteration is a new pass."""

    @property
    @abstractmethod
    def rows(self) -> int | None:
        """The number of rows, if it is known."""

    @property
    @abstractmethod
    def steps(self) -> int | None:
        """The number of batches in a pass, if it is known."""

    @property
    @abstractmethod
    def batch_size(self) -> int | None:
        """The number of rows in a full batch, if it is known."""

    @property
    def is_repeatable(self) -> bool:
        """False for a generator, which a pass uses up."""
        return True

    @property
    def generator(self) -> torch.Generator | None:
        """A loader's own random generator."""
        return None

    @property
    def draws_only_from_torch(self) -> bool:
        """Whether a pass is known to leave NumPy's and Python's random generators alone."""
        return False

    @property
    def rows_read(self) -> int | None:
        """The number of rows in the latest complete pass over a stream. `None` for other data."""
        return None

    def fingerprint(self) -> dict[str, Any]:
        """Checksums of its parts by name, as far as they can be taken without reading all of it."""
        return {}

    def pass_hooks(self, name: str) -> list[Callable[..., object]]:
        """The methods of this name, such as `set_epoch`, that a loader, its samplers or its data sets have."""
        return []

    @abstractmethod
    def read(self) -> Iterator[tuple[Batch, bool]]:
        """One pass, with a flag for each batch that says whether it counts.

        A batch does not count if all its labels are ignored, or if another process scores its rows.
        """

    @abstractmethod
    def labels(self) -> Iterator[Any]:
        """The targets of all processes, a piece at a time."""

    def row_shapes(self) -> dict[str, tuple[int, ...]] | None:
        """The shape of one row of each array, where that is known without reading."""
        return None

    def sample(self, most_bytes: int, with_inputs: bool = True) -> Batch | None:
        """Evenly spaced rows, if they can be read without running the user's code."""
        return None

    def batches(self, limit: int | None = None) -> Iterator[Batch]:
        """The batches that count, of one pass or of its first `limit`."""
        return (batch for batch, is_counted in islice(self.read(), limit) if is_counted)

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()
