"""The arguments of `fit`, checked."""

from dataclasses import dataclass

from fitkit._utils.checks import flag, whole_number
from fitkit.data.forms import BatchSize, check_repeatable
from fitkit.data.rows import Collate
from fitkit.objectives.class_weights import ClassWeightSpec


@dataclass
class FitConfig:
    """How long a fit runs, and how it reads its data. `Model.fit` describes each field."""

    epochs: int = 1
    val_every: int = 1
    steps_per_epoch: int | None = None
    eval_train: bool = False
    seed: int | None = None
    batch_size: BatchSize = None
    shuffle: bool = True
    class_weight: ClassWeightSpec | None = None
    collate_fn: Collate | None = None
    cache: bool = False

    def __post_init__(self) -> None:
        self.epochs = whole_number("epochs", self.epochs)
        self.val_every = whole_number("val_every", self.val_every)
        self.shuffle, self.eval_train = flag("shuffle", self.shuffle), flag("eval_train", self.eval_train)
        self.cache = flag("cache", self.cache)
        if self.steps_per_epoch is not None:
            self.steps_per_epoch = whole_number("steps_per_epoch", self.steps_per_epoch)
        if self.seed is not None:
            self.seed = whole_number("seed", self.seed, least=0)

    def passes_over(self, batches: int) -> float:
        """How often the fit will read a source of so many batches, unless it stops early."""
        return self.epochs * min(1, self.steps_per_epoch / batches) if self.steps_per_epoch else self.epochs

    def check_data(self, train: object, val: object) -> None:
        """Refuse data that cannot be read as often as this fit would read it."""
        if (self.epochs > 1 and self.steps_per_epoch is None) or self.eval_train:
            check_repeatable("train", train)
        if self.epochs >= 2 * self.val_every:
            check_repeatable("val", val)
        if val is not None and self.val_every > self.epochs:
            raise ValueError(
                f"With val_every={self.val_every}, a fit of {self.epochs} epochs never validates. "
                f"Use val_every={self.epochs} or less."
            )
