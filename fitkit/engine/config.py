"""The arguments of `fit`, checked, with the data opened."""

from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import torch
from torch import nn

from fitkit._utils import private
from fitkit._utils.checks import whole_number
from fitkit._utils.rng import RNGState
from fitkit.data.arrays import ArraySource, Table
from fitkit.data.batch import as_batch
from fitkit.data.loaders import LoaderSource
from fitkit.data.schema import InputSchema
from fitkit.data.sources import Batching, Source, array_source, check_repeatable, is_one_shot, open_source
from fitkit.data.split import check_splittable, split_rows
from fitkit.engine.distributed import join_job
from fitkit.engine.setup import TrainSetup
from fitkit.objectives.class_weights import ClassWeights
from fitkit.optim.optimizers import check_unchanged
from fitkit.optim.settings import trainables


@dataclass
class FitConfig:
    epochs: int = 1
    val_every: int = 1
    steps_per_epoch: int | None = None
    eval_train: bool = False
    seed: int | None = None
    batch_size: int | str | None = None
    shuffle: bool = True
    class_weight: Any = None

    def __post_init__(self) -> None:
        self.epochs = whole_number("epochs", self.epochs)
        self.val_every = whole_number("val_every", self.val_every)
        if self.steps_per_epoch is not None:
            self.steps_per_epoch = whole_number("steps_per_epoch", self.steps_per_epoch)
        if self.seed is not None:
            self.seed = whole_number("seed", self.seed, least=0)

    def open(self, setup: TrainSetup, schema: InputSchema, train: Any, val: Any) -> None:
        check_unchanged(setup.settings.names, trainables(setup.module, setup.loss), setup.optimizer)
        self.dist = join_job(setup.device)
        self.feature_names = schema.feature_names
        self.is_one_shot = is_one_shot(train)
        if self.dist.size > 1 and setup.needs_closure:
            raise ValueError(f"{type(setup.optimizer).__name__} cannot train on several processes.")
        if (self.epochs > 1 and self.steps_per_epoch is None) or self.eval_train:
            check_repeatable("train", train)
        if self.epochs >= 2 * self.val_every:
            check_repeatable("val", val)
        if val is not None and self.val_every > self.epochs:
            raise ValueError(f"With val_every={self.val_every}, a fit of {self.epochs} epochs never validates.")

        has_batch_norm = any(isinstance(layer, private.BatchNorm) for layer in setup.module.modules())
        in_order = Batching(self.batch_size, dist=self.dist, fast=setup.options.fast)
        for_training = replace(in_order, shuffle=self.shuffle, join_lone_row=has_batch_norm)
        self.train: Source
        self.val: Source | None
        if isinstance(val, Number):
            check_splittable(train)
            table = Table(as_batch(train), schema)
            train_rows, val_rows = map(torch.from_numpy, split_rows(train, val))  # type: ignore[arg-type]
            self.train = array_source(table, for_training, train_rows)
            self.val = array_source(table, in_order, val_rows)
        else:
            self.train = open_source(train, schema, for_training)
            self.val = None if val is None else open_source(val, schema, in_order)
            _check_alike(self.train, self.val, setup.module)
        self.reads_only_arrays = not any(isinstance(each, LoaderSource) for each in (self.train, self.val))
        self.steps = self.steps_per_epoch or self.train.steps
        if len(set(self.dist.gather((self.train.rows, self.val and self.val.rows)))) > 1:
            raise ValueError("Every process must pass the same data to fit, which shards it; their sizes differ.")

        self.class_weights = None
        if self.class_weight is not None:
            with RNGState(setup.device, self.train.generator).kept():
                self.class_weights = ClassWeights(
                    self.class_weight, self.train, setup.loss.output_spec, schema.dtype, setup.device
                )

    def validates(self, epoch: int) -> bool:
        return epoch % self.val_every == 0


def _check_alike(train: Source, val: Source | None, module: nn.Module) -> None:
    """Find now what would otherwise fail after a whole epoch. Lengths and image sizes may differ."""
    if not (isinstance(train, ArraySource) and isinstance(val, ArraySource)):
        return
    expected, found = train.table.shapes(), val.table.shapes()
    layers = [layer for layer in module.modules() if list(layer.parameters(recurse=False))]
    is_dense = all(isinstance(layer, nn.Linear | private.BatchNorm | nn.LayerNorm) for layer in layers)
    for name in sorted((expected.keys() | found.keys()) - {"weight"}):
        if name not in expected or name not in found:
            raise ValueError(f"train has the parts {list(expected)}, but val has {list(found)}.")
        is_flat = len(expected[name]) <= 1 and {expected[name], found[name]} != {(), (1,)}
        if is_dense and is_flat and expected[name] != found[name] and name.startswith("x"):
            hint = " If the second holds the targets, write fit((X, y))." * (list(found) == ["x"])
            raise ValueError(f"Rows of {name} have shape {expected[name]} in train, but {found[name]} in val.{hint}")
