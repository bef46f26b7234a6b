"""The loss and the metrics of a model, taken together."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from fitkit.data.batch import Batch
from fitkit.objectives.forward import LossResult, Result, as_result, score
from fitkit.objectives.losses import Count, Loss
from fitkit.objectives.metrics import Metric


@dataclass
class Objective:
    """How a module is scored. The engine knows of losses, metrics and outputs only through this class.

    Attributes:
        custom_loss: The `compute_loss` of a subclass of `Model`, in place of the standard one.
    """

    module: nn.Module
    loss: Loss
    metrics: dict[str, Metric]
    custom_loss: Callable[[Batch], LossResult] | None = None

    @property
    def is_summed(self) -> bool:
        """Whether a batch's loss is the sum over its rows, not their mean."""
        return self.loss.reduction == "sum"

    def count(self, batch: Batch) -> Count:
        """The divisor of this batch's mean: what it weighs in a mean over many batches."""
        return self.loss.count(batch)

    def compute(self, batch: Batch) -> Result:
        """The loss of one batch, and its output if a metric needs it."""
        if self.custom_loss is None:
            result = score(self.module, self.loss, batch)
        else:
            result = as_result(self.custom_loss(batch), batch)
            if self.loss.function is None:
                self.loss.output_spec.learn(result.get("output"), batch.y)
        if not self.metrics:
            result.pop("output", None)
        elif "output" not in result:
            raise ValueError(
                "Metrics need the module's output. Return it beside the loss: as 'output' in the dict of "
                "compute_loss, or as `logits` in the module's own result."
            )
        return result

    def loss_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters that the loss has of its own, such as a learnt temperature."""
        if not isinstance(self.loss.function, nn.Module):
            return {}
        shared = set(self.module.parameters())
        return {name: p for name, p in self.loss.function.named_parameters("loss") if p not in shared}

    def parameters(self) -> dict[str, nn.Parameter]:
        """All that an optimizer may train."""
        return dict(self.module.named_parameters()) | self.loss_parameters()
