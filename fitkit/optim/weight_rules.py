"""The regularizers that act on the weights themselves: `l1` and `max_weight_norm`."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fitkit._utils.module_index import ModuleIndex

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def weights_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters with two or more dimensions, which leaves out biases and normalization scales."""
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if (name.endswith("weight") if nn.parameter.is_lazy(parameter) else parameter.ndim >= 2)
    }


def l1_penalty(index: ModuleIndex, factors: Mapping[str, float]) -> Tensor:
    weights = index.parameters
    terms = [factor * weights[name].abs().sum() for name, factor in factors.items() if name in weights]
    return sum(terms[1:], terms[0]) if terms else torch.zeros(())


@torch.no_grad()
def cap_norms(index: ModuleIndex, caps: Mapping[str, float]) -> None:
    """Scale down each unit whose incoming weights have a norm above the cap."""
    for name, weight in index.parameters.items():
        if name not in caps or not weight.requires_grad:
            continue
        units: Tensor = weight
        if weight.ndim > 2:
            layer = index.module.get_submodule(name.rpartition(".")[0])
            if isinstance(layer, _TRANSPOSED):  # stored with its inputs first
                units = weight.unflatten(0, (layer.groups, -1)).transpose(1, 2)
        within = list(range(units.ndim - weight.ndim + 1, units.ndim))
        units.div_(torch.linalg.vector_norm(units, dim=within, keepdim=True).div_(caps[name]).clamp_(min=1))
