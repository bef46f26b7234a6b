"""Matrix products through oneDNN. torch gives them to MKL, which runs at half speed on AMD's CPUs."""

import platform
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from fitkit._utils import private

FEWEST_PRODUCTS = 3_000_000  # multiply-adds, below which oneDNN's overhead costs more than it saves


@cache
def is_onednn_quicker() -> bool:
    """This depends on the CPU's model and never on a timing, so that a seed always gives the same bits."""
    info = Path("/proc/cpuinfo")
    is_amd = "AuthenticAMD" in (info.read_text("utf-8") if info.exists() else platform.processor())
    has_both = torch.backends.mkl.is_available() and private.onednn_linear is not None
    return is_amd and has_both and torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits_mm(a: Tensor, b: Tensor) -> bool:
    if a.ndim != 2 or b.ndim != 2 or (rows := a.shape[0]) * b.numel() < FEWEST_PRODUCTS:
        return False
    is_matrix_product = rows > 1 and min(b.shape) > 1 and a.shape[1] == b.shape[0]
    is_wanted = is_onednn_quicker() and bool(torch.backends.mkldnn.enabled)
    return is_matrix_product and is_wanted and _is_floats(a) and _is_floats(b)


def suits_addmm(bias: Tensor, a: Tensor, b: Tensor, **factors: object) -> bool:
    return not factors and suits_mm(a, b) and bias.shape == b.shape[1:] and _is_floats(bias)


def mm(a: Tensor, b: Tensor) -> Tensor:
    """oneDNN takes `b` in either order but `a` only by rows, and a transposed copy can cost more than the product."""
    if not a.is_contiguous() and a.t().is_contiguous() and b.is_contiguous():
        (rows, inner), columns = a.shape, b.shape[1]
        if inner >= 2 * max(rows, columns):
            return _as_convolution(a.t(), b)
        if (inner + rows) * columns < rows * inner:
            return _linear(b.t(), a, None).t().contiguous()
    return _linear(a, b.t(), None)


def addmm(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _linear(a, b.t(), bias.contiguous())


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (weight.is_contiguous() or weight.t().is_contiguous()):
        weight = weight.contiguous()  # with gaps between its rows, oneDNN would take its slow reference kernel
    product: Tensor = private.onednn_linear(x.contiguous(), weight, bias, "none", [], "")
    return product


def _as_convolution(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b`, which a 1x1 convolution works out for its weights without transposing anything."""
    shape = a.shape[1], b.shape[1]
    images = [each.view(1, len(each), 1, -1).permute(0, 3, 1, 2) for each in (a, b)]
    kernel = a.new_empty(shape[0], 1, 1, shape[1]).permute(0, 3, 1, 2)
    options = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    product: Tensor = torch.ops.aten.convolution_backward(*images, kernel, None, *options, [False, True, False])[1]
    return product.view(shape)


def _is_floats(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float32 and private.is_ordinary_on_cpu(tensor)
