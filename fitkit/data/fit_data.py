"""The training and validation data of one fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Number

import torch
from torch import nn

from fitkit._utils import private
from fitkit.data.batch import as_batch
from fitkit.data.dist import DistContext
from fitkit.data.forms import Batching, Data, array_source, open_source
from fitkit.data.schema import InputSchema
from fitkit.data.source import Source
from fitkit.data.split import check_splittable, split_rows
from fitkit.data.table import Table


@dataclass(frozen=True)
class FitData:
    """The sources of a fit, the rules that converted them, and the processes that share them."""

    train: Source
    val: Source | None
    schema: InputSchema
    dist: DistContext

    def longest_pass(self, steps_per_epoch: int | None) -> int:
        """The rows of an epoch or of a validation, whichever has more, as far as they are known."""
        train = steps_per_epoch * (self.train.batch_size or 1) if steps_per_epoch else self.train.rows
        return max(train or 0, (self.val and self.val.rows) or 0)


def open_fit_data(
    train: Data, val: Data | float | None, schema: InputSchema, batching: Batching, wrap: Callable[[Source], Source]
) -> FitData:
    """Open and check both. `batching` is that of the training data, and `wrap` is applied to each source."""
    has_batch_norm = any(isinstance(layer, private.BatchNorm) for layer in schema.module.modules())
    for_training, in_order = replace(batching, join_lone_row=has_batch_norm), replace(batching, shuffle=False)
    val_source: Source | None
    if isinstance(val, Number | float):
        check_splittable(train)
        table = Table(as_batch(train), schema)
        train_rows, val_rows = map(torch.from_numpy, split_rows(train, val))
        train_source = wrap(array_source(table, for_training, train_rows))
        val_source = wrap(array_source(table, in_order, val_rows))
    else:
        train_source = wrap(open_source(train, schema, for_training))
        val_source = None if val is None else wrap(open_source(val, schema, in_order))
        if val_source:
            _check_alike(train_source, val_source, schema.module)
    if len(set(batching.dist.gather((train_source.rows, val_source and val_source.rows)))) > 1:
        raise ValueError("Every process must pass the same data to fit, which shards it; their sizes differ.")
    return FitData(train_source, val_source, schema, batching.dist)


def _check_alike(train: Source, val: Source, module: nn.Module) -> None:
    """Find now what would otherwise fail after a whole epoch. Lengths and image sizes may differ."""
    expected, found = train.row_shapes(), val.row_shapes()
    if expected is None or found is None:
        return
    layers = [layer for layer in module.modules() if list(layer.parameters(recurse=False))]
    is_dense = all(isinstance(layer, nn.Linear | private.BatchNorm | nn.LayerNorm) for layer in layers)
    for name in sorted((expected.keys() | found.keys()) - {"weight"}):
        if name not in expected or name not in found:
            raise ValueError(f"train has the parts {list(expected)}, but val has {list(found)}.")
        is_flat = len(expected[name]) <= 1 and {expected[name], found[name]} != {(), (1,)}
        if is_dense and is_flat and expected[name] != found[name] and name.startswith("x"):
            hint = " If the second holds the targets, write fit((X, y))." * (list(found) == ["x"])
            raise ValueError(f"Rows of {name} have shape {expected[name]} in train, but {found[name]} in val.{hint}")
