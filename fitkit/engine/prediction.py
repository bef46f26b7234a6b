"""Outputs for every row."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from fitkit._utils.rng import RNGState
from fitkit.data.batch import Batch, count_rows, leaves, map_tensors, with_leaves
from fitkit.data.source import Source
from fitkit.engine.evaluation import Compute, InferencePass, results_of
from fitkit.engine.modes import Modes
from fitkit.engine.setup import TrainOptions

MOST_BATCHES = 256
MOST_DEVICE_ELEMENTS = 1 << 16


class Predictor(InferencePass[Any]):
    """The outputs of a source on the CPU, each passed through `read`.

    Batches padded to different lengths give a list of rows.
    """

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        options: TrainOptions,
        source: Source,
        read: Callable[[Tensor], Tensor],
        rng: RNGState | None,
    ) -> None:
        self.forward = forward = partial(options.forward, module, device)
        super().__init__(source, lambda batch: forward(batch.x), Modes(module), rng)
        self.device, self.read, self.is_lowered = device, read, options.precision is not None

    def run(self, source: Source, compute: Compute) -> Any:
        pieces: list[Any] = []
        recent: list[Any] = []
        is_on_cpu = self.device.type == "cpu"
        for batch, output in results_of(compute, (Batch(batch.x) for batch in source)):
            recent.append(_by_row(output, count_rows(batch)))
            # Joining as it goes bounds what the device holds, and the number of small tensors.
            is_large = not is_on_cpu and sum(part.numel() for part in leaves(output)) > MOST_DEVICE_ELEMENTS
            if is_large or len(recent) == MOST_BATCHES:
                pieces, recent = pieces + map_tensors(self._finished, _joined(recent)), []
        pieces += map_tensors(self._finished, _joined(recent))
        if not pieces:
            raise ValueError("The data is empty: it has no batches.")
        if len(pieces) > 1:
            pieces = _joined(pieces)
        if len(pieces) == 1:
            return pieces[0]
        columns = zip(*map(leaves, pieces), strict=True)
        return with_leaves(pieces[0], [[row for part in column for row in part] for column in columns])

    def _finished(self, output: Tensor) -> Tensor:
        return (
            self.read(output.float() if self.is_lowered and output.is_floating_point() else output).cpu().contiguous()
        )


def _by_row(output: Any, rows: int) -> Any:
    if isinstance(output, Tensor) and output.ndim and output.shape[0] == rows:
        return output
    parts = leaves(output)
    if rows == 1 and all(isinstance(part, Tensor) for part in parts):  # the module squeezed the row away
        return map_tensors(lambda part: part if part.shape[:1] == (1,) else part.unsqueeze(0), output)
    if not parts or not all(isinstance(part, Tensor) and part.shape[:1] == (rows,) for part in parts):
        found = [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
        raise ValueError(
            f"predict needs outputs with one entry per row, but {rows} rows gave {found}. "
            "A single sample needs an axis for its row: x[None]."
        )
    return output


def _joined(outputs: list[Any]) -> list[Any]:
    """Each run of outputs that have one shape, as one output."""
    runs = (list(run) for _, run in groupby(outputs, lambda output: [part.shape[1:] for part in leaves(output)]))
    return [with_leaves(run[0], map(torch.cat, zip(*map(leaves, run), strict=True))) for run in runs]
