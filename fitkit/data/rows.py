"""Data that comes as single rows, such as a Dataset or a list of dicts, and how rows become a batch."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, default_collate

from fitkit.data.batch import Batch
from fitkit.data.schema import is_nested_numbers

Collate: TypeAlias = Callable[[list[Any]], object]


def is_hugging_face(data: object) -> bool:
    """Whether this is a data set of the `datasets` package."""
    return any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__) and hasattr(data, "column_names")


def holds_rows(data: object) -> bool:
    """Whether the items of `data` are rows, as opposed to batches."""
    if isinstance(data, Mapping) and is_hugging_face(data):
        raise TypeError(f"This {type(data).__name__} holds the splits {list(data)}. Pass one, as in data['train'].")
    if isinstance(data, list):
        return bool(data) and _is_row(data[0])
    if hasattr(data, "on_epoch_end") and not isinstance(data, Dataset):  # Keras's PyDataset holds batches
        return False
    is_indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, Iterable)
    return isinstance(data, Dataset) or is_indexable or is_hugging_face(data)


def has_own_collate(loader: DataLoader[Any]) -> bool:
    """Whether the loader's `collate_fn` is the user's, rather than torch's or fitkit's."""
    return not str(getattr(loader.collate_fn, "__module__", "")).startswith(("torch.", "fitkit."))


def collate(rows: list[Any]) -> Any:
    """torch's `default_collate`, for rows that may be a Batch, or dicts that hold lists of numbers."""
    first = rows[0]
    if isinstance(first, Batch):  # default_collate cannot take its missing parts
        parts = zip(*rows, strict=True)
        return Batch(*(None if part[0] is None else collate(list(part)) for part in parts))
    if isinstance(first, Mapping):
        if (stray := next((row for row in rows if row.keys() != first.keys()), None)) is not None:
            raise ValueError(f"All rows must have the same keys, but one has {list(first)} and one {list(stray)}.")
        return {key: _column(key, [row[key] for row in rows]) for key in first}
    try:
        return default_collate(rows)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"The rows cannot be stacked into a batch. Pass a collate_fn that can: {error}") from error


class CollateRecords:
    """Stacks dict rows for a module, as Hugging Face does: "label" is the target, and unused text is left out."""

    def __init__(self, module: nn.Module, stack: Collate) -> None:
        self.stack = stack
        self.arguments = set(inspect.signature(module.forward).parameters)

    def __call__(self, rows: list[Any]) -> Any:
        first = rows[0]
        if not isinstance(first, Mapping):
            return self.stack(rows)
        wanted = {*self.arguments, "label", "labels"}
        unused = {key for key, value in first.items() if key not in wanted and _is_text(value)}
        batch: Any = self.stack(
            [{key: row[key] for key in row if key not in unused} for row in rows] if unused else rows
        )
        if "label" in batch and "labels" not in batch and "label" not in self.arguments:
            batch["labels"] = batch.pop("label")
        return batch


def _column(key: object, values: list[Any]) -> Any:
    """Stack one key of dict rows. `default_collate` would turn lists of numbers into one tensor per position."""
    if any(value is None for value in values):
        raise ValueError(f"The column {key!r} has a missing value. Fill it in, or drop the row or the column.")
    first = values[0]
    if _is_text(first):
        return values
    try:
        if isinstance(first, Number) or is_nested_numbers(first):
            return torch.from_numpy(np.array(values))
        return collate(values)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The column {key!r} cannot be stacked into one tensor, as when its rows differ in length. Pass a "
            "collate_fn that pads or converts them, such as Hugging Face's DataCollatorWithPadding."
        ) from error


def _is_text(value: object) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, str)


def _is_row(item: object) -> bool:
    if isinstance(item, tuple) and len(item) == 2:
        x, y = item
        return _axes(y) == 0 or (_axes(x) == _axes(y) == 1 and len(x) != len(y))
    return isinstance(item, Mapping) and bool(item) and _is_record(item)


def _is_record(item: Mapping[Any, Any]) -> bool:
    """Whether a dict is a single row. It is taken for a batch unless the shapes of its entries rule that out."""
    axes = {key: _axes(value) for key, value in item.items()}
    if axes.get("labels", axes.get("label", axes.get("y"))) == 0 or axes.get("input_ids") == 1:
        return True
    if any(count is None or count > 1 for count in axes.values()):
        return False
    vectors = [item[key] for key, count in axes.items() if count == 1]
    is_features = len(vectors) == 1 and "float" in str(getattr(vectors[0], "dtype", ""))
    return is_features or all(isinstance(each, list) for each in vectors) or len(set(map(len, vectors))) > 1


def _axes(value: object) -> int | None:
    """The number of axes of a number, a text, an array or nested lists."""
    if isinstance(value, Number | str | np.generic):
        return 0
    if isinstance(value, list):
        inner = _axes(value[0]) if value else 0
        return None if inner is None else inner + 1
    return value.ndim if isinstance(value, Tensor | np.ndarray) else None
