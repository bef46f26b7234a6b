"""The training and validation data of one fit."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from fitkit._utils import private
from fitkit._utils.names import abridged
from fitkit._utils.rng import RNGState
from fitkit._utils.types import StateDict
from fitkit.data.batch import Batch, as_batch
from fitkit.data.dist import DistContext
from fitkit.data.fingerprint import Fingerprint, differing_parts
from fitkit.data.forms import (
    Batching,
    Data,
    array_source,
    batches_of,
    is_arrays,
    loader_source,
    open_source,
    open_table,
    row_loader,
)
from fitkit.data.loaders import length_of
from fitkit.data.preprocessing.preprocessor import Findings
from fitkit.data.rows import holds_rows
from fitkit.data.schema import InputSchema
from fitkit.data.source import Source
from fitkit.data.split import CHANGED_SINCE_VERSION_1, Splitter, take

STREAM_BATCHES = 1000  # of a stream that may never end, from which preprocessing is learnt


class Holdout:
    """The training and validation rows for `val=fraction`. A resumed fit keeps the rows that it began with.

    Args:
        splitter: Chooses the rows. `None` where the validation data was given.
        are_classes: Whether the loss takes whole-number targets as classes. `None` if that is not known.
    """

    def __init__(self, splitter: Splitter | None, are_classes: bool | None) -> None:
        self.splitter, self.are_classes = splitter, are_classes
        self.rows: list[Tensor] = list(map(torch.from_numpy, splitter.rows(are_classes))) if splitter else []
        self.given_sizes: tuple[int | None, int | None] | None = None
        self.is_version_1 = False

    def check(self) -> None:
        """Refuse to begin a run that would validate on what it trains on."""
        if self.splitter:
            self.splitter.check_no_leak()

    def state_dict(self) -> StateDict:
        return {"are_classes": self.are_classes, "is_version_1": False}

    def load_state_dict(self, state: StateDict) -> None:
        self.is_version_1 = state["is_version_1"]
        if self.splitter:
            self.are_classes = state["are_classes"]
            for rows, earlier in zip(self.rows, self.splitter.rows(self.are_classes), strict=True):
                rows.copy_(torch.from_numpy(earlier))
        elif state["is_version_1"] and self.given_sizes in CHANGED_SINCE_VERSION_1:
            raise ValueError(
                "This run began with fitkit 0.1.0, whose split took these whole-number targets for classes and held "
                "out other rows. To go on with those rows, give fit the whole data and the fraction as val."
            )


@dataclass(frozen=True)
class FitData:
    """The sources of a fit, the rules that converted them, and the processes that share them."""

    train: Source
    val: Source | None
    schema: InputSchema
    dist: DistContext
    holdout: Holdout
    open_like_val: Callable[[Data], Source]

    def fingerprints(self) -> dict[str, Fingerprint]:
        return {"training": self.train.fingerprint()} | ({"validation": self.val.fingerprint()} if self.val else {})

    def adopt_preprocessing(self, state: StateDict) -> None:
        """Switch to a checkpoint's preprocessing, since its weights were trained with those statistics."""
        if state["encoders"] or self.schema.preprocessor.encoders:
            self.schema.preprocessor.load_state_dict(state)
            for table in self.schema.encoded_tables:
                table.open()

    def has_val_rows(self, rows: int | None) -> bool:
        """Whether a checkpoint's count of validation rows fits. Version 1 left out those that a loader dropped."""
        present, size = (self.val.rows, self.val.batch_size) if self.val else (None, None)
        return rows == present or bool(
            present and size and self.holdout.is_version_1 and rows == present // size * size
        )

    def longest_pass(self, steps_per_epoch: int | None) -> int:
        """The rows of an epoch or of a validation, whichever has more, as far as they are known."""
        train = steps_per_epoch * (self.train.batch_size or 1) if steps_per_epoch else self.train.rows
        return max(train or 0, (self.val and self.val.rows) or 0)


def open_fit_data(
    train: Data,
    val: Data | float | None,
    schema: InputSchema,
    batching: Batching,
    wrap: Callable[[Source], Source],
    are_classes: bool | None = None,
) -> FitData:
    """Open and check `train` and `val`. `batching` is for the training data, and `wrap` is applied to each source."""
    _check_preparable(train, schema)
    has_batch_norm = any(isinstance(layer, private.BatchNorm) for layer in schema.module.modules())
    for_training = replace(batching, join_lone_row=has_batch_norm)
    in_order = replace(batching, shuffle=False, needs_all_rows=True)

    def open_like_val(data: Data) -> Source:
        _check_preparable(data, schema)
        source = wrap(
            open_source(data, schema, replace(in_order, collate_fn=None) if isinstance(data, DataLoader) else in_order)
        )
        _check_alike(train_source, source, schema.module)
        return source

    val_source: Source | None
    if isinstance(val, Number | float):
        holdout = Holdout(Splitter(train, val), are_classes)
        learn_preprocessing(train, holdout.rows[0], schema, batching)
        train_source, val_source = map(wrap, _parts(train, holdout, schema, (for_training, in_order)))
    else:
        holdout = Holdout(None, are_classes)
        learn_preprocessing(train, None, schema, batching)
        train_source = wrap(open_source(train, schema, for_training))
        val_source = None if val is None else open_like_val(val)
        if val_source:
            holdout.given_sizes = train_source.rows, val_source.rows
    data = FitData(train_source, val_source, schema, batching.dist, holdout, open_like_val)
    if batching.dist.size > 1:
        _check_same_everywhere(data)
    return data


def learn_preprocessing(train: Any, rows: Tensor | None, schema: InputSchema, batching: Batching) -> None:
    """Fit the preprocessor on these `rows` of the training data, or on all. A loader is read once more for this."""
    preprocessor, was_waiting = schema.preprocessor, schema.preprocessor.is_waiting
    are_arrays = is_arrays(train) and not batching.collate_fn
    if not (are_arrays or was_waiting):
        return
    if isinstance(train, Iterator):
        raise TypeError(
            "preprocess reads the training data once before the fit, which would use up a generator. "
            "Pass list(train) or a DataLoader."
        )
    batches = (
        None if are_arrays else batches_of(train if rows is None else Subset(train, rows.tolist()), schema, batching)
    )
    rng = RNGState(schema.device, getattr(batches, "generator", None))

    def raw() -> Iterator[Batch]:
        if batches is None:
            return iter([schema.with_named_targets(as_batch(train))])
        return map(schema.raw_batch, islice(batches, STREAM_BATCHES if length_of(batches) is None else None))

    def learn(findings: Findings) -> Findings:
        with nullcontext() if are_arrays else rng.seeded(0):
            return preprocessor.learn(raw(), rows if are_arrays else None, schema.module, schema.target_uses, findings)

    before = preprocessor.state_dict()
    if any(doubts := learn(Findings())):
        found = Findings()
        with rng.seeded(0), suppress(ValueError, IndexError):  # bad data is reported later, when it is opened
            x = next(raw()).x
            found = schema.probe(schema.inputs(take(Batch(x), np.arange(2)).x if are_arrays else x))
        if any({*doubted} & {*shown} for doubted, shown in zip(doubts, found, strict=True)):
            preprocessor.load_state_dict(before)
            learn(Findings({*doubts.features} & {*found.features}, found.limited))
    if was_waiting:
        preprocessor.check_declared()


def _check_same_everywhere(data: FitData) -> None:
    sizes = data.train.rows, data.val and data.val.rows
    (first_sizes, first), *others = data.dist.gather((sizes, data.fingerprints()))
    for rank, (sizes, own) in enumerate(others, start=1):
        found = [
            f"{name} {part}" for name in own.keys() & first.keys() for part in differing_parts(first[name], own[name])
        ]
        if found or sizes != first_sizes:
            raise ValueError(
                f"Every process must pass the same data to fit, which shards it, but processes 0 and {rank} differ in "
                f"{abridged(sorted(found), 3) if sizes == first_sizes else 'its size'}. Split it with fitkit.split or "
                "val=0.2, or seed whatever draws or splits it, such as random_split."
            )


def _check_preparable(data: Data, schema: InputSchema) -> None:
    if schema.prepare and is_arrays(data):
        raise ValueError(
            "prepare is for the batches of a Dataset or a loader, and would not be applied to these arrays. "
            "Prepare the arrays themselves, or pass them as a TensorDataset."
        )


def _parts(data: Any, holdout: Holdout, schema: InputSchema, batchings: tuple[Batching, Batching]) -> list[Source]:
    pairs = zip(batchings, holdout.rows, strict=True)
    if is_arrays(data):
        table = open_table(data, schema, batchings[0])
        return [array_source(table, batching, rows) for batching, rows in pairs]
    if not (holds_rows(data) or batchings[0].collate_fn):
        raise TypeError("A list of batches cannot be split by a fraction. Pass its rows, or give the validation data.")
    loaders = [(row_loader(Subset(data, rows.tolist()), schema, each), each) for each, rows in pairs]
    return [loader_source(loader, schema, each) for loader, each in loaders]


def _check_alike(train: Source, val: Source, module: nn.Module) -> None:
    """Refuse validation data that would fail after a whole epoch. Sequence lengths and image sizes may differ."""
    expected, found = train.row_shapes(), val.row_shapes()
    if expected is None or found is None:
        return
    layers = [layer for layer in module.modules() if list(layer.parameters(recurse=False))]
    is_dense = all(isinstance(layer, nn.Linear | private.BatchNorm | nn.LayerNorm) for layer in layers)
    for name in sorted((expected.keys() | found.keys()) - {"weight"}):
        if name not in expected or name not in found:
            raise ValueError(
                f"val must have the same inputs and targets as train. train has the parts {list(expected)}, but val "
                f"has {list(found)}."
            )
        is_flat = len(expected[name]) <= 1 and {expected[name], found[name]} != {(), (1,)}
        if is_dense and is_flat and expected[name] != found[name] and name.startswith("x"):
            hint = " If the second holds the targets, write fit((X, y))." * (list(found) == ["x"])
            raise ValueError(f"Rows of {name} have shape {expected[name]} in train, but {found[name]} in val.{hint}")
