"""One training step: the gradients of a batch, then the update."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fitkit.accel.compiler import CompiledLoss
from fitkit.accel.fused import FusedUpdate
from fitkit.accel.masks import Masks
from fitkit.accel.passes import BUFFER_BYTES
from fitkit.accel.subnormals import FLUSH_EVERY, flush_subnormals
from fitkit.accel.threads import is_tiny, one_thread
from fitkit.accel.trace_cache import TraceCache
from fitkit.accel.watch import UserCodeWatch
from fitkit.data.batch import Batch, map_tensors
from fitkit.data.dist import DistContext
from fitkit.data.sources import Source
from fitkit.engine.distributed import SharedGradients
from fitkit.engine.evaluation import inspect_loss
from fitkit.engine.setup import TrainSetup
from fitkit.objectives.forward import Result
from fitkit.objectives.losses import Count
from fitkit.optim.settings import trainables, weights_of

LARGE_BYTES = 16 << 20
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Step:
    def __init__(self, setup: TrainSetup, dist: DistContext) -> None:
        self.setup, self.options = setup, setup.options
        self.optimizer, self.scaler, self.rules = setup.optimizer, setup.scaler, setup.settings.rules
        self.parameters = list(trainables(setup.module, setup.loss).values())
        self.weights = weights_of(setup.module)
        self.updates = self._batches = 0
        self.masks = Masks()
        self.fused = FusedUpdate(self.optimizer, allowed=self.options.fast and self.scaler is None)
        self._compiler = CompiledLoss(setup) if self.options.torch_compile else None
        self._compute = self._compiler or setup.compute
        self._shared = SharedGradients(setup, self._compute, self.parameters) if dist.size > 1 else None
        # Shares of a summed loss do not add up to one, so its penalty would count several times.
        is_summed = self.options.accumulate > 1 and setup.loss.reduction == "sum"
        is_whole_step = not (is_summed or self.scaler or self._shared)
        self._watch = UserCodeWatch()
        allowed = is_whole_step and not self.options.torch_compile
        inspect = partial(inspect_loss, setup, allowed, self.parameters)
        self._shortcut = TraceCache(self._fresh_gradients, inspect, self._watch, setup.device, self.masks)
        self._lent: list[Tensor | None] | None = None  # the shortcut's gradients, while they are in `.grad`
        self._bytes = sum(p.nbytes for p in self.parameters if not nn.parameter.is_lazy(p)) or LARGE_BYTES

    def refresh(self) -> None:
        """Catch up with whatever a callback has changed."""
        self._watch.before_user_code()
        self.fused.refresh()
        if self._compiler:
            self._compiler.refresh()
        if self._shared:
            self._shared.refresh()

    @property
    def is_pure(self) -> bool:
        """Whether, as of the last `refresh`, a step runs none of the user's code but a pure forward pass."""
        return self._shortcut.is_pure() and self.fused.is_safe

    def threads_for(self, source: Source) -> AbstractContextManager[None]:
        return one_thread() if self._shortcut.is_pure() and is_tiny(self._bytes, source) else nullcontext()

    def gradients(self, batch: Batch, share: Count | None = None, opens: bool = True, closes: bool = True) -> Result:
        """Leave the batch's gradients in `.grad`. It may be one `share` of a larger batch."""
        if not self._shortcut.accepts(batch):
            if opens:
                self._clear_gradients()
            with self._shared.syncing(closes) if self._shared else nullcontext():
                return self._differentiate(batch, share, closes)
        self._batches += 1
        self.masks.begin(self._batches)
        if share is not None:
            return self._accumulate(batch, share, opens)
        if self._bytes >= LARGE_BYTES or not self.fused.is_safe:  # never hold two large sets
            self._clear_gradients()
        result, gradients = self._shortcut(batch)
        if gradients is not self._lent:
            self._lent = gradients
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient
        if not self.fused.is_safe:
            self.hand_over_gradients()
        return result  # type: ignore[no-any-return]

    def hand_over_gradients(self) -> None:
        """Before the user's code runs, since it may keep a `.grad` that the next step would overwrite."""
        for parameter, gradient in zip(self.parameters, self._lent or (), strict=False):
            # More elements than the buffers have bytes cannot lie in one. A sparse tensor has no `nbytes`.
            if gradient is not None and (gradient.is_cuda or gradient.numel() <= BUFFER_BYTES):
                parameter.grad = gradient.clone()
        self._lent = None

    def update(self, batch: Batch, result: Result) -> None:
        if self.options.clip_grad_norm:
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            norm = nn.utils.clip_grad_norm_(self.parameters, self.options.clip_grad_norm)
            if not self.scaler or norm.isfinite():  # the scaler skips a step that overflowed
                result["grad_norm"] = norm
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        elif self.setup.needs_closure:
            self.optimizer.step(self._closure(batch, result))
        elif not self.fused.step(self._lent if self._bytes < LARGE_BYTES else None):
            self.optimizer.step()
        if caps := self.rules.get("max_weight_norm"):
            self._cap_norms(caps)
        self.updates += 1
        if self.updates % FLUSH_EVERY == 0 and self.options.fast:
            flush_subnormals(self.optimizer)

    def finish(self) -> None:
        del self._shortcut  # it refers back to this step, so its memory would wait for the garbage collector
        if self.updates >= FLUSH_EVERY and self.options.fast:
            flush_subnormals(self.optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "batches": self._batches, "mask_key": self.masks.key}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates, self._batches, self.masks.key = state["updates"], state["batches"], state["mask_key"]
        if self._compiler:
            self._compiler.has_checked_data = self.updates > 0

    def _accumulate(self, batch: Batch, share: Count, opens: bool) -> Result:
        if opens:
            self._clear_gradients()
        totals = [parameter.grad for parameter in self.parameters]
        result, gradients = self._shortcut(batch)
        for parameter, total, gradient in zip(self.parameters, totals, gradients, strict=True):
            if gradient is None:
                parameter.grad = total
            else:
                parameter.grad = gradient * share if total is None else total.add_(gradient * share)
        return result  # type: ignore[no-any-return]

    def _clear_gradients(self) -> None:
        self._lent = None
        for parameter in self.parameters:
            parameter.grad = None
        if not self.fused.is_safe:
            self.optimizer.zero_grad()  # it may be overridden

    def _differentiate(self, batch: Batch, share: Count | None, closes: bool) -> Result:
        result = (self._shared or self._compute)(batch)
        objective = result["loss"] if share is None else result["loss"] * share
        if factors := self.rules.get("l1"):
            terms = [factor * self.weights[name].abs().sum() for name, factor in factors.items()]
            result["penalty"] = sum(terms[1:], terms[0])
            if closes:
                objective = objective + result["penalty"]
        if not objective.requires_grad:
            raise ValueError(
                "The loss does not depend on any trainable parameter. Check that none of forward and the "
                "loss uses detach, argmax or no_grad on the way, and that some layer is unfrozen."
            )
        objective = self.scaler.scale(objective) if self.scaler else objective
        objective.backward()
        return map_tensors(Tensor.detach, result)  # type: ignore[no-any-return]

    def _fresh_gradients(self, batch: Batch) -> tuple[Result, list[Tensor | None]]:
        for parameter in self.parameters:
            parameter.grad = None
        return self._differentiate(batch, None, True), [parameter.grad for parameter in self.parameters]

    def _closure(self, batch: Batch, first: Result) -> Callable[[], Any]:
        unused = [first]  # the gradients for the first call are already in place

        def closure() -> Any:
            if unused:
                result = unused.pop()
            else:
                self._batches -= 1  # a line search needs the same dropout at each point
                result = self.gradients(batch)
            return result["loss"] + result.get("penalty", 0)

        return closure

    @torch.no_grad()
    def _cap_norms(self, caps: dict[str, float]) -> None:
        for name, cap in caps.items():
            units = weight = self.weights[name]
            if not weight.requires_grad:
                continue
            if weight.ndim > 2:
                layer = self.setup.module.get_submodule(name.rpartition(".")[0])
                if isinstance(layer, _TRANSPOSED):  # stored with its inputs first
                    units = weight.unflatten(0, (layer.groups, -1)).transpose(1, 2)
            within = list(range(units.ndim - weight.ndim + 1, units.ndim))
            units.div_(torch.linalg.vector_norm(units, dim=within, keepdim=True).div_(cap).clamp_(min=1))
