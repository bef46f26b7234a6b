"""Clipping the norm of the whole gradient."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn


def clip_gradients(parameters: Iterable[Tensor], most: float) -> Tensor:
    """Clip like `clip_grad_norm_`, but also accept sparse gradients. Returns the norm before clipping."""
    gradients = {parameter: gradient for parameter in parameters if (gradient := parameter.grad) is not None}
    if gradients and all(map(_suits_dot, gradients.values())):
        return _clip_on_cpu(list(gradients.values()), most)
    with torch.no_grad():
        sparse = {parameter: gradient.coalesce() for parameter, gradient in gradients.items() if gradient.is_sparse}
        dense = [parameter for parameter in gradients if parameter not in sparse]
        norm = nn.utils.get_total_norm([sparse[p].values() if p in sparse else g for p, g in gradients.items()])
        nn.utils.clip_grads_with_norm_(dense, most, norm)
        for parameter, gradient in sparse.items():
            parameter.grad = gradient * (most / (norm + 1e-6)).clamp(max=1)
    return norm


def _suits_dot(gradient: Tensor) -> bool:
    is_dense = type(gradient) is Tensor and gradient.layout is torch.strided and not gradient.requires_grad
    return is_dense and gradient.is_cpu and gradient.dtype is torch.float32


def _clip_on_cpu(gradients: list[Tensor], most: float) -> Tensor:
    """On the CPU, a dot product is several times faster than a norm, and testing whether to scale costs nothing."""
    norm = math.sqrt(sum(flat.dot(flat).item() for flat in map(Tensor.flatten, gradients)))
    if not (factor := most / (norm + 1e-6)) >= 1:
        for gradient in gradients:
            gradient.mul_(factor)
    return torch.scalar_tensor(norm, dtype=torch.float32, device="cpu")
