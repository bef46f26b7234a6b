"""Computes a model's loss over its heads, and the weight of each batch in a mean over many."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fitkit._utils.names import described_options
from fitkit._utils.snapshot import restore_snapshot
from fitkit._utils.types import StateDict
from fitkit.data.batch import Batch, count_rows, target_of
from fitkit.data.schema import NO_TARGETS
from fitkit.objectives import hugging_face
from fitkit.objectives.forward import LossResult, Result, as_result, call, own_loss
from fitkit.objectives.head import Head
from fitkit.objectives.heads import SOLE_OUTPUT, Heads
from fitkit.objectives.losses import Scored, TorchLoss
from fitkit.objectives.metrics import Metrics
from fitkit.objectives.mistakes import ReadWatch, check_activation
from fitkit.objectives.operators import finding_last_operators
from fitkit.objectives.weights import Count

Counts = Count | dict[str, Count]  # one count, or one for each head under the logged name of its loss


class Objective:
    """How a module is scored. With several heads, `loss` is the weighted sum of each head's own mean.

    Attributes:
        custom_loss: The `compute_loss` of a subclass of `Model`, in place of `score`.
        loss_module: The loss objects, which may have parameters and buffers.
        shares_updates: Whether several batches or processes add up their gradients in the present fit.
    """

    def __init__(
        self,
        module: nn.Module,
        heads: Heads,
        metrics: Metrics,
        custom_loss: Callable[[Batch], LossResult] | None = None,
    ) -> None:
        self.module, self.heads, self.metrics, self.custom_loss = module, heads, metrics, custom_loss
        self.functions = {name: loss.function for name, loss in heads.losses.items()}
        modules = [function for function in self.functions.values() if isinstance(function, nn.Module)]
        self.loss_module = modules[0] if heads.sole and modules else nn.ModuleList(modules)
        self.shares_updates = self._has_checked_module = self._has_checked_weights = False

    @property
    def name(self) -> str:
        return ", ".join(f"{name}: {loss.name}" if name else loss.name for name, loss in self.heads.losses.items())

    @property
    def is_torch(self) -> bool:
        """Whether every loss is one of torch's, which need targets and give the same mean at any batch size."""
        return self.custom_loss is None and all(isinstance(loss, TorchLoss) for loss in self.heads.losses.values())

    def prepare(self, device: torch.device, dtype: torch.dtype) -> None:
        """Get ready for new data."""
        for loss in self.heads.losses.values():
            if isinstance(loss.function, nn.Module):
                loss.function.to(device, dtype if isinstance(loss, TorchLoss) else None)
        self.forget_targets()

    def forget_targets(self) -> None:
        for head in self.heads.by_name.values():
            head.forget_targets()

    def check_seen_targets(self) -> None:
        for head in self.heads.by_name.values():
            head.check_seen()

    def validate_targets(self, target: Any) -> Tensor | None:
        """Check some targets. Return a mask of the rows that have no label for any head, or `None`."""
        if not self.heads.are_several(target):
            return self.heads[SOLE_OUTPUT].validate(target)
        if target is None:
            return None
        flags = [self.heads[name].validate(part) for name, part in self.heads.targets(target).items()]
        found = [each for each in flags if each is not None]
        is_everywhere = len(found) == len(flags) and len({each.shape for each in found}) == 1
        return torch.stack(found).all(dim=0) if is_everywhere else None

    def compute(self, batch: Batch, with_output: bool = False) -> Result:
        """The loss of one batch, and its output if that is asked for or a metric needs it."""
        if self.custom_loss:
            return self.result_of(self.custom_loss, batch)
        return self.score(batch) if with_output else self._for_metrics(self.score(batch))

    def result_of(self, function: Callable[[Batch], LossResult], batch: Batch) -> Result:
        """Call the user's `compute_loss` or `train_step` on a batch, and return a checked `Result`."""
        name = "compute_loss" if function is self.custom_loss else "train_step"
        watch = ReadWatch(batch.weight) if batch.weight is not None and not self._has_checked_weights else None
        with watch or nullcontext():
            result = as_result(function(batch), name)
        if watch and not watch.was_read and result["loss"].ndim == 0:
            raise ValueError(
                f"Row and class weights cannot be applied to the mean that {name} returns. Give one loss "
                "for each row, as reduction='none' does, or weigh the rows there by batch.weight."
            )
        self._has_checked_weights |= watch is not None
        head = self.heads[SOLE_OUTPUT]
        if head.loss.function is None and "target" not in result:
            head.settle(result.get("output"), target_of(batch))
        return self._for_metrics(self._reduced(head, result, batch))

    def checked(self, loss: LossResult, batch: Batch) -> Result:
        """Check a loss that the user passes to `minimize`, and reduce it to a scalar."""
        return self._reduced(self.heads[SOLE_OUTPUT], as_result(loss, "minimize"), batch)

    def score(self, batch: Batch) -> Result:
        """Call the module, and score what it returns by the declared losses."""
        if (sole := self.heads.sole) and sole.loss.function is None:
            return self._own_loss(sole, batch)
        return self.score_output(self._output(batch) if self._has_checked_module else self._first_output(batch), batch)

    def score_output(self, output: Any, batch: Batch) -> Result:
        sole, target = self.heads.sole, target_of(batch)
        try:
            if sole and not self.heads.are_several(target):
                scored = batch if target is batch.y else Batch(batch.x, target, batch.weight)
                is_guarded = self.shares_updates and not isinstance(sole.loss, TorchLoss)
                loss, count = self._scored(sole, output, scored, is_guarded)
                result = {"loss": loss, "output": hugging_face.without_wrapping(output)}
                return result if count is None else result | {"count": count}
            return self._sum_of_heads(output, target, batch)
        except (TypeError, AttributeError) as error:
            if target is None:
                raise ValueError(NO_TARGETS) from error
            raise

    def by_head(self, output: Any, target: Any) -> list[tuple[Head, Any, Any]]:
        """Each head that has a loss, with its output and its targets."""
        if self.heads.sole and not self.heads.are_several(target):
            return [(self.heads.sole, output, target)]
        targets = self.heads.targets(target)
        outputs = self.heads.outputs(output, list(targets))
        return [(self.heads[name], outputs[name], part) for name, part in targets.items()]

    def by_row(self, output: Any, batch: Batch) -> Tensor | None:
        """Return summed losses and counts in the shape (2, rows, heads), or `None` unless all losses are torch's."""
        if not self.is_torch:
            return None
        shares = []
        for head, part, target in self.by_head(output, target_of(batch)):
            assert isinstance(head.loss, TorchLoss)
            shares.append(head.loss.by_row(head.spec, part, Batch(None, target, batch.weight), head.has_ignored))
            shares[-1][0] *= head.declared.weight
        return torch.stack(shares, dim=2) if {each.shape[1] for each in shares} == {count_rows(batch)} else None

    def check_can_score(self) -> None:
        if self.custom_loss is None and type(self.module).forward is nn.Module.forward:
            raise ValueError(
                f"Validation and weight averaging use compute_loss, which calls the module, but a "
                f"{type(self.module).__name__} has no forward. Override compute_loss too."
            )

    def has_several_means(self, batch: Batch) -> bool:
        """Whether each head's loss is a separate mean. The loss of `compute_loss` always counts as a single mean."""
        return self.custom_loss is None and self.heads.are_several(target_of(batch))

    def count(self, batch: Batch, result: Result | None = None) -> Counts:
        """Return the divisor of this batch's mean, or of each head's. It is the batch's weight among batches."""
        if result and "count" in result:
            return result["count"]  # type: ignore[no-any-return]
        sole = self.heads.sole
        if sole and type(batch.y) is Tensor:
            return sole.count(batch)
        target = target_of(batch)
        if sole and not self.heads.are_several(target):
            return sole.count(batch._replace(y=target))
        if self.custom_loss:
            return count_rows(batch) if batch.weight is None else batch.weight.sum()
        parts = self.heads.targets(target).items()
        return {f"loss/{name}": self.heads[name].count(batch._replace(y=part)) for name, part in parts}

    def is_summed(self, name: str) -> bool:
        """Whether a loss is the sum over a batch's rows, not their mean."""
        head = self.heads.sole if name == "loss" else self.heads.by_name.get(name.removeprefix("loss/"))
        return head is not None and name.startswith("loss") and head.loss.reduction == "sum"

    def weight_of(self, name: str) -> float:
        """The factor on a logged loss in the total."""
        return 1.0 if name == "loss" else self.heads[name.removeprefix("loss/")].declared.weight

    def loss_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters that the loss has of its own, such as a learnt temperature."""
        own = dict(self.loss_module.named_parameters("loss"))
        shared = set(self.module.parameters()) if own else ()
        return {name: parameter for name, parameter in own.items() if parameter not in shared}

    def parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters of the module and of the loss."""
        return dict(self.module.named_parameters()) | self.loss_parameters()

    def loss_options(self) -> dict[str, object]:
        """The options of `compile` for the outputs, and those of torch's losses, such as their class weights."""
        options: dict[str, object] = dict(self.heads.options)
        for name, loss in self.heads.losses.items():
            if type(loss.function).__module__.startswith("torch.") and isinstance(loss, TorchLoss):
                buffers = {f"the loss's {key}": part.float().tolist() for key, part in loss.function.named_buffers()}
                own = {**described_options(vars(loss.function)), **buffers}
                options |= {f"{key} of {name}" if name else key: value for key, value in own.items()}
        return options

    def state_dict(self) -> StateDict:
        return {"loss_parameters": dict(self.loss_module.named_parameters())}

    def load_state_dict(self, state: StateDict) -> None:
        restore_snapshot(self.loss_module, state["loss_parameters"])

    def _output(self, batch: Batch) -> Any:
        caller = self.heads.caller
        returned = call(self.module, batch.x if caller.pretrained is None else caller.inputs(batch))
        if not self._has_checked_module and self.heads.sole:
            self._check_shift(self.heads.sole, returned, batch)
        sole = self.heads.sole
        return hugging_face.without_wrapping(returned) if sole and not sole.loss.reads_logits else returned

    def _first_output(self, batch: Batch) -> Any:
        """Make the first call of the module, and check that each output's last activation suits its loss."""
        takers = {name: head for name, head in self.heads.by_name.items() if head.checks_activation}
        with finding_last_operators() if takers else nullcontext() as last_operator:
            output = self._output(batch)
        target = target_of(batch)
        if self.heads.are_several(target):
            names = list(self.heads.targets(target))
            outputs = {name: part for name, part in self.heads.outputs(output, names).items() if name in names}
        else:
            outputs = {SOLE_OUTPUT: output}
            self.heads.check_one_output()
        for name, part in outputs.items():
            if last_operator and isinstance(part, Tensor) and (head := self.heads[name]).checks_activation:
                check_activation(last_operator(part), head.loss.outputs, head.loss.name)
        self._has_checked_module = True
        return output

    def _check_shift(self, head: Head, returned: Any, batch: Batch) -> None:
        """A language model inside another module, or with a new head, is shifted only if its labels are its tokens."""
        if not head.is_shift_implied or hugging_face.are_the_tokens(batch.x, target_of(batch), ahead=0):
            return
        if not hugging_face.predicts_tokens(self.heads.caller.pretrained, returned, head.loss.function is None):
            head.drop_implied_shift()
        elif isinstance(head.loss, TorchLoss) and hugging_face.are_the_tokens(batch.x, target_of(batch), ahead=1):
            raise ValueError(
                "For Hugging Face's causal language models, position t is scored against label t + 1, but these labels "
                "are the next tokens already. Pass shift_labels=False to compile, or give the input ids as the labels."
            )

    def _sum_of_heads(self, output: Any, target: Any, batch: Batch) -> Result:
        targets = self.heads.targets(target)
        outputs = self.heads.outputs(output, list(targets))
        losses = {
            name: self._scored(self.heads[name], outputs[name], Batch(batch.x, part, batch.weight), True)[0]
            for name, part in targets.items()
        }
        weights = (self.heads[name].declared.weight for name in losses)
        first, *rest = (loss if w == 1 else loss * w for loss, w in zip(losses.values(), weights, strict=True))
        logged = {f"loss/{name}": loss for name, loss in losses.items()}
        return {
            "loss": sum(rest, first),
            **logged,
            "output": output if isinstance(output, tuple | list | Mapping) else outputs,
        }

    def _scored(self, head: Head, output: Any, batch: Batch, is_guarded: bool) -> Scored:
        """Score one head. With `is_guarded`, a batch without labels gives 0, because NaN would spoil a sum."""
        if is_guarded and head.has_ignored and isinstance(output, Tensor):
            head.settle(output, batch.y)
            if isinstance(expected := head.count(batch), Tensor):
                output = torch.where(expected > 0, output, output.detach())
                loss, count = head.score(output, batch, self.module.training)
                return torch.where(expected > 0, loss, 0), count
        return head.score(output, batch, self.module.training)

    def _own_loss(self, head: Head, batch: Batch) -> Result:
        returned = self.heads.caller.with_targets(batch)
        value, logits = own_loss(returned)
        if not self._has_checked_module:
            self._check_shift(head, returned, batch)
            self._has_checked_module = True
        result = {"loss": value}
        if logits is not None:
            result["output"] = logits
            if head.spec.outputs is None:
                head.spec = replace(head.spec, outputs="logits")
            head.settle(logits, target_of(batch))
        if value.ndim == 0 and batch.weight is not None:
            raise ValueError(
                "Row and class weights cannot be applied to the mean that the module returns as its loss. Let fitkit "
                "take the loss of the logits, as in compile('adam', 'cross_entropy'), or return one loss for each row."
            )
        return self._reduced(head, result, batch)

    def _reduced(self, head: Head, result: Result, batch: Batch) -> Result:
        """Reduce the result's loss to a scalar, if the user's code gave one loss for each row or item."""
        if result["loss"].ndim:
            scored = batch._replace(y=target_of(batch))
            result["loss"], count = head.loss.reduce(head.spec, result["loss"], scored, head.has_ignored)
            result.setdefault("count", count)
        return result

    def _for_metrics(self, result: Result) -> Result:
        if not self.metrics:
            result.pop("output", None)
            result.pop("target", None)
        elif "output" not in result:
            raise ValueError(
                "Metrics need the module's output. Return it beside the loss: as 'output' in the dict of "
                "compute_loss or train_step, or as `logits` in the module's own result."
            )
        return result
