"""The user's arrays, checked, and read a few rows at a time."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from fitkit.data.batch import Batch, leaves, map_leaves, named_leaves, target_of, with_leaves
from fitkit.data.columns import Column, Rows, pieces
from fitkit.data.fingerprint import of_array
from fitkit.data.schema import InputSchema


class Table:
    """The arrays of one data set. Tensors and NumPy arrays are not copied, so in-place edits take effect.

    Args:
        data: The arrays.
        schema: The rules that convert and check them.
        rows: The rows that will be read, if not all of them. No others are checked.
    """

    def __init__(self, data: Batch, schema: InputSchema, rows: Tensor | None = None) -> None:
        self.schema, self.device = schema, schema.device
        self._given = data, rows
        if schema.preprocessor.encoders:
            schema.encoded_tables.add(self)
        self.open()

    def open(self) -> None:
        """Convert and check the arrays, by the schema's present rules."""
        (data, rows), schema = self._given, self.schema
        vars(self).pop("checksums", None)
        self.columns = list(schema.columns(data, rows).values())
        self.layout: Batch = with_leaves(data, self.columns, lists=False)
        self.rows = len(self.columns[0])
        self.row_bytes = sum(column.row_bytes for column in self.columns)
        weight = self.layout.weight
        self._scored = Batch(weight if target_of(self.layout) is None else None, target_of(self.layout), weight)
        self._scored_columns: list[Column] = leaves(self._scored)
        scored_bytes = sum(column.row_bytes for column in self._scored_columns)
        flags = [self.ignored_rows(piece) for piece in pieces(self.rows, scored_bytes, rows)] if scored_bytes else []
        self.has_ignored_rows = any(each is not None and each.any() for each in flags)
        if weight is not None and not any(piece.any() for _, piece in weight.scan(rows)):
            raise ValueError("Every row weight is zero, so the loss is undefined. Give some rows a positive weight.")

    @cached_property
    def checksums(self) -> dict[str, object]:
        return {name: sum(map(of_array, column.stored())) for name, column in named_leaves(self.layout).items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: column.shape[1:] for name, column in named_leaves(self.layout).items()}

    def as_batch(self, tensors: list[Tensor] | tuple[Tensor, ...]) -> Batch:
        """One tensor for each column, in the structure of the user's data."""
        if isinstance(self.layout.x, Column) and (len(tensors) == 1 or isinstance(self.layout.y, Column)):
            return Batch(*tensors)
        batch: Batch = with_leaves(self.layout, tensors)
        return batch

    def empty(self, rows: int) -> list[Tensor]:
        """An uninitialized tensor on the device for some rows of each column."""
        return [torch.empty(rows, *each.shape[1:], dtype=each.dtype, device=self.device) for each in self.columns]

    def ignored_rows(self, rows: Rows) -> Tensor | None:
        """Check the targets and weights of some rows, and flag those that have only ignored labels."""
        if not self._scored_columns:
            return None
        if self._scored.y is self._scored_columns[0] and self._scored.weight is None:
            return self.schema.ignored_rows(Batch(None, self._scored.y.take(rows, copy=False)))
        tensors = [column.take(rows, copy=False) for column in self._scored_columns]
        return self.schema.ignored_rows(with_leaves(self._scored, tensors))

    def labels(self, rows: Tensor | None) -> Iterator[object]:
        """The targets alone, without gathering any inputs."""
        for part in (torch.arange(self.rows) if rows is None else rows).split(1 << 16):
            yield map_leaves(lambda column, part=part: column.take(part), self._scored.y)  # type: ignore[misc]
