"""Passes that change nothing: evaluation and prediction."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from fitkit.data.arrays import ArraySource
from fitkit.data.batch import Batch, Blank, count_rows, leaves, map_tensors, with_leaves
from fitkit.data.ranks import ALONE, Ranks
from fitkit.data.sources import Source
from fitkit.training.compiled import Compiled, Options
from fitkit.training.fast.merging import merged_if_safe
from fitkit.training.fast.shortcut import Shortcut
from fitkit.training.forward import call, explaining_misfit, without_wrapping
from fitkit.training.modes import Modes
from fitkit.training.randomness import Generators
from fitkit.training.tally import Tally

# In a single pass with fewer of both, looking for shortcuts costs more than they save.
FEWEST_BATCHES = 16
FEWEST_ROWS = 512
JOIN_EVERY = 256


class Evaluation:
    """The loss and metrics of one source, as often as asked."""

    def __init__(
        self,
        compiled: Compiled,
        source: Source,
        modes: Modes,
        ranks: Ranks = ALONE,
        *,
        repeats: bool = False,
        with_metrics: bool = True,
        most_batches: int | None = None,
    ) -> None:
        self.source, self.modes, self.most_batches = source, modes, most_batches
        self.tally = Tally(compiled, ranks, with_metrics)
        self.device = compiled.device
        is_worthwhile = repeats or _is_long(source)
        self.compute = Shortcut.for_loss(compiled.compute, compiled, allowed=is_worthwhile)
        self._forward = partial(_forward, compiled.module, compiled.device, compiled.options)
        # Only torch's own losses are known to give the same mean at any batch size.
        self._may_merge = compiled.loss.is_torch and most_batches in (None, source.steps)
        self._batches = source

    def __call__(self, keep_generators: bool) -> dict[str, float]:
        with self.modes.evaluating(), torch.no_grad():
            if self.compute.refresh():
                is_safe = self.compute.is_safe and self._may_merge
                self._batches = merged_if_safe(self.source, self._forward) if is_safe else self.source
            torch_only = self.compute.is_safe and isinstance(self.source, ArraySource)
            generators = Generators(self.device, self.source.generator, torch_only)
            state = generators.state_dict() if keep_generators else None
            try:
                self.tally.reset()
                for batch, result in _results(self.compute, islice(self._batches, self.most_batches)):
                    self.tally.add(result, batch)
                return self.tally.means()
            finally:
                if state:
                    generators.load_state_dict(state)


def predict(module: nn.Module, device: torch.device, options: Options, source: Source) -> Any:
    """The outputs for every row, on the CPU."""
    forward = partial(_forward, module, device, options)
    shortcut = Shortcut(
        lambda batch: forward(batch.x), module, device, allowed=options.fast and _is_long(source)
    )
    joined, recent = [], []
    with Modes(module).evaluating(), torch.no_grad():
        shortcut.refresh()
        if shortcut.is_safe:
            source = merged_if_safe(source, forward)
        for batch, output in _results(shortcut, (Batch(batch.x) for batch in source)):
            recent.append(_by_row(output, count_rows(batch)))
            # Joining as it goes bounds what the device holds, and the number of small tensors.
            if len(recent) == JOIN_EVERY or (device.type != "cpu" and _elements(output) > 1 << 16):
                joined.append(map_tensors(Tensor.cpu, _join(recent)))
                recent = []
        if recent:
            joined.append(map_tensors(Tensor.cpu, _join(recent)))
        if not joined:
            raise ValueError("The data is empty: it has no batches.")
        outputs = joined[0] if len(joined) == 1 else _join(joined)
    is_lowered = options.precision is not None
    return map_tensors(
        lambda t: (t.float() if is_lowered and t.is_floating_point() else t).contiguous(), outputs
    )


def _forward(module: nn.Module, device: torch.device, options: Options, x: Any) -> Any:
    with options.autocast(device):
        return without_wrapping(call(module, x))


def _results(compute: Callable[[Batch], Any], batches: Iterator[Batch]) -> Iterator[tuple[Batch, Any]]:
    batches = (batch for batch in batches if type(batch) is not Blank)
    for batch in islice(batches, 1):
        with explaining_misfit(batch):
            result = compute(batch)
        yield batch, result
    for batch in batches:
        yield batch, compute(batch)


def _is_long(source: Source) -> bool:
    return source.steps is None or source.steps >= FEWEST_BATCHES or (source.rows or 0) >= FEWEST_ROWS


def _elements(output: Any) -> int:
    return output.numel() if isinstance(output, Tensor) else sum(leaf.numel() for leaf in leaves(output))


def _by_row(output: Any, rows: int) -> Any:
    if isinstance(output, Tensor) and output.ndim and output.shape[0] == rows:
        return output
    parts = leaves(output)
    if rows == 1 and all(isinstance(part, Tensor) for part in parts):  # the module squeezed the row away
        return map_tensors(lambda part: part if part.shape[:1] == (1,) else part.unsqueeze(0), output)
    if not parts or not all(isinstance(part, Tensor) and part.shape[:1] == (rows,) for part in parts):
        found = [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
        raise ValueError(f"predict needs outputs with one entry per row, but {rows} rows gave {found}.")
    return output


def _join(outputs: list[Any]) -> Any:
    columns = [outputs] if isinstance(outputs[0], Tensor) else zip(*map(leaves, outputs), strict=True)
    try:
        return with_leaves(outputs[0], [torch.cat(column) for column in columns])
    except RuntimeError as error:
        raise ValueError(
            f"The outputs of different batches have different shapes, so they make no one array: {error} "
            "Pad every batch to the same length, or predict one batch at a time."
        ) from error
