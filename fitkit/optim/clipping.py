"""Clipping the norm of the whole gradient."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


@torch.no_grad()
def clip_gradients(parameters: Iterable[Tensor], most: float) -> Tensor:
    """As `clip_grad_norm_`, which cannot take the sparse gradient of an embedding. Returns the norm before the clip."""
    gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    sparse = {parameter: gradient.coalesce() for parameter, gradient in gradients.items() if gradient.is_sparse}
    dense = [parameter for parameter in gradients if parameter not in sparse]
    norm = nn.utils.get_total_norm([sparse[p].values() if p in sparse else g for p, g in gradients.items()])
    nn.utils.clip_grads_with_norm_(dense, most, norm)
    for parameter, gradient in sparse.items():
        parameter.grad = gradient * (most / (norm + 1e-6)).clamp(max=1)
    return norm
