"""Reading the argument of `predict`, and joining the outputs of its batches."""

from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset

from fitkit.data.batch import Batch, Inputs, count_rows, leaves, map_tensors, target_of, with_leaves
from fitkit.data.forms import Data, is_arrays
from fitkit.data.preprocessing.fields import is_records

# An array for a module with one output. For any other, the same tuple or dict of arrays as the module returns.
Predictions: TypeAlias = Any


def check_keeps_order(data: object) -> None:
    """Predictions must line up with the rows."""
    if not isinstance(data, DataLoader):
        return
    if isinstance(data.dataset, IterableDataset) and data.num_workers > 1:
        raise ValueError(
            "predict gives one output per row, in order, but several workers interleave or repeat the rows of a "
            "stream. Use num_workers=0 or 1, or pass the dataset itself."
        )
    batches: Any = data.batch_sampler
    sampler = getattr(batches, "sampler", batches) if batches is not None else data.sampler
    is_in_order = isinstance(data.dataset, IterableDataset) or type(sampler) is torch_data.SequentialSampler
    if not is_in_order or getattr(batches, "drop_last", False) or not getattr(data, "in_order", True):
        raise ValueError(
            "predict gives one output per row, in order, but this loader may shuffle or drop rows. "
            "Use DataLoader(dataset, shuffle=False, drop_last=False), or pass the dataset itself."
        )


def as_inputs(x: Data, has_collate_fn: bool, takes_table: bool) -> Data:
    """The argument of `predict` as data without targets. A list of feature vectors is a list of rows."""
    if has_collate_fn:
        return x
    if type(x) in (Tensor, np.ndarray) or (takes_table and (is_records(x) or _is_list_of_rows(x))):
        return Batch(x)
    first = x[0] if isinstance(x, list) and x else None
    is_vector = isinstance(first, Tensor | np.ndarray) and first.ndim == 1 and "float" in str(first.dtype)
    return Batch(x.x if isinstance(x, Batch) else x) if is_vector or is_arrays(x) else x


def _is_list_of_rows(x: object) -> bool:
    return isinstance(x, list) and bool(x) and isinstance(x[0], list | tuple)


def like_inputs(outputs: Predictions, inputs: Data) -> Predictions:
    """Outputs as NumPy arrays for NumPy, pandas and lists, or else as tensors where the inputs are."""
    if not isinstance(inputs, Batch):
        return outputs
    firsts = [leaf[0] if isinstance(leaf, list) else leaf for leaf in leaves(inputs.x, lists=False)]
    tensors = [leaf for leaf in firsts if isinstance(leaf, Tensor)]
    if tensors:
        return map_tensors(lambda output: output.to(tensors[0].device), outputs)
    return map_tensors(lambda t: (t.float() if t.dtype == torch.bfloat16 else t).numpy(), outputs)


def by_row(output: Any, batch: Batch) -> Any:
    """A batch's output, checked to have one entry for each row."""
    rows = count_rows(batch)
    if isinstance(output, Tensor) and output.ndim and output.shape[0] == rows:
        return output
    parts = leaves(output)
    if parts and isinstance(parts[0], Tensor) and parts[0].ndim and _has_several_lengths(batch):
        rows = len(parts[0])  # only the module knows whether it scores graphs, nodes or edges
    if rows == 1 and all(isinstance(part, Tensor) for part in parts):  # the module squeezed the row away
        return map_tensors(lambda part: part if part.shape[:1] == (1,) else part.unsqueeze(0), output)
    if not parts or not all(isinstance(part, Tensor) and part.shape[:1] == (rows,) for part in parts):
        found = [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
        raise ValueError(
            f"predict needs outputs with one entry per row, but {rows} rows gave {found}. "
            "A single sample needs an axis for its row: x[None]."
        )
    return output


def _has_several_lengths(batch: Batch) -> bool:
    if isinstance(batch.x, Inputs) or target_of(batch) is not None:
        return False
    inputs = leaves(batch.x)
    lengths = {len(leaf) for leaf in inputs if isinstance(leaf, Tensor) and leaf.ndim}
    return len(lengths) > 1 or any(hasattr(leaf, "num_nodes") for leaf in inputs)


def joined(outputs: list[Any]) -> list[Any]:
    """Concatenate consecutive outputs whose rows have the same shape."""
    if len(outputs) == 1:
        return [map_tensors(Tensor.clone, outputs[0])]  # it may be a view of a parameter
    runs = (list(run) for _, run in groupby(outputs, lambda output: [part.shape[1:] for part in leaves(output)]))
    return [with_leaves(run[0], map(torch.cat, zip(*map(leaves, run), strict=True))) for run in runs]


def as_one(outputs: list[Any]) -> Predictions:
    """The outputs of all batches. Where their shapes differ, as after padding, each part is a list of rows."""
    if not outputs:
        raise ValueError("The data is empty: it has no batches.")
    if len(outputs) == 1 or len(outputs := joined(outputs)) == 1:
        return outputs[0]
    columns = zip(*map(leaves, outputs), strict=True)
    return with_leaves(outputs[0], [[row for part in column for row in part] for column in columns])
