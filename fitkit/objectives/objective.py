"""The loss and the metrics of a model, taken together."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from fitkit._utils.names import described_options
from fitkit._utils.snapshot import restore_snapshot
from fitkit._utils.types import StateDict
from fitkit.data.batch import Batch
from fitkit.objectives.forward import LossResult, Result, as_result, score
from fitkit.objectives.losses import Count, Loss
from fitkit.objectives.metrics import Metric
from fitkit.objectives.outputs import OutputSpec


@dataclass
class Objective:
    """How a module is scored: its loss and metrics, and what each batch weighs in their means.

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

    @property
    def output_spec(self) -> OutputSpec:
        return self.loss.output_spec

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

    def loss_options(self) -> dict[str, object]:
        """The options of one of torch's losses, such as its class weights."""
        function = self.loss.function
        if not self.loss.is_torch:
            return {}
        buffers = {f"the loss's {name}": weights.float().tolist() for name, weights in function.named_buffers()}
        return {**described_options(vars(function)), **buffers}

    def state_dict(self) -> StateDict:
        function = self.loss.function
        return {"loss_parameters": dict(function.named_parameters()) if isinstance(function, nn.Module) else {}}

    def load_state_dict(self, state: StateDict) -> None:
        if isinstance(self.loss.function, nn.Module):
            restore_snapshot(self.loss.function, state["loss_parameters"])
