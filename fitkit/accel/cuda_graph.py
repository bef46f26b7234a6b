"""A small recording as one CUDA graph: one launch in place of dozens."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fitkit.accel.recording import Node, Recording, values_in
from fitkit.data.batch import map_tensors

MOST_GRAPH_BYTES = 256 << 20  # a graph keeps its memory, and a step this large is not waiting for launches
WARM_UP_CALLS = 2
# A capture that fails spoils the device's state, so only operators known not to wait for the host go in.
_CAPTURABLE = re.compile(
    r"(addmm|mm|bmm|baddbmm|mv|dot|sum|mean|amax|amin|max|min|var|std|cat|stack|clone|copy|to_copy|unsafe_view"
    r"|unsafe_split|(new_)?(empty|zeros|ones|full|rand|randn)(_like|_strided)?|zero|fill|arange|flip|roll|tri[lu]"
    r"|masked_fill|where|gather|(slice|select|threshold|relu|gelu|silu|elu|leaky_relu|glu|tanh|sigmoid|softplus)"
    r"|prelu_kernel|hardtanh|(safe_|log_)?softmax|log_sigmoid|(nll|nll_loss2d|mse|huber|smooth_l1)(_loss)?"
    r"|binary_cross_entropy(_with_logits)?|convolution|(cudnn|native)_(batch|layer|group)_norm|native_dropout"
    r"|(adaptive_)?(avg|max)_pool2d(_with_indices)?|embedding(_dense)?|constant_pad_nd|upsample_nearest2d"
    r"|scaled_dot_product_(efficient|flash)_attention)(_forward|_backward|_backward_data)?"
)
# These take a number as a tensor, and read it on the host.
_READ_ON_HOST = {getattr(torch.ops.aten, name).Tensor for name in ("masked_fill", "masked_fill_", "fill", "fill_")}


def can_be_graph(recording: Recording, device: torch.device) -> bool:
    """A graph repeats only the work of `device`, so it would freeze whatever the host computes or sends."""
    given = [*recording.inputs, *(v for node in recording.nodes for v in node.reads if v.constant is not None)]
    return (
        recording.allocated_bytes() < MOST_GRAPH_BYTES
        and all(value.device == device for value in given)
        and all(_is_capturable(node, device) for node in recording.nodes)
    )


def _is_capturable(node: Node, device: torch.device) -> bool:
    # Only the first result is judged, since attention also returns its random seed, on the host.
    if any(value.device != device for value in values_in(node.results)[:1]) or node.operator in _READ_ON_HOST:
        return False
    name = getattr(node.operator, "__name__", "").partition(".")[0].strip("_")
    return node.is_view or node.has_tag(torch.Tag.pointwise) or bool(_CAPTURABLE.fullmatch(name))


class CudaGraph:
    """Captures a replay after a few warm-up calls, and from then on launches it whole.

    With `has_gradients`, the function returns `(result, gradients)`, and the gradients are not copied.
    """

    def __init__(self, replay: Callable[..., Any], device: torch.device, has_gradients: bool) -> None:
        self.replay, self.device, self.has_gradients = replay, device, has_gradients
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Any:
        self._calls += 1
        if self._calls == WARM_UP_CALLS + 1:
            self._capture(inputs)
        if self._graph is None:
            return self.replay(*inputs)
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            fixed.copy_(tensor)
        self._graph.replay()
        if self.has_gradients:
            return map_tensors(Tensor.clone, self._outputs[0]), self._outputs[1]
        return map_tensors(Tensor.clone, self._outputs)

    def _capture(self, inputs: tuple[Tensor, ...]) -> None:
        self._inputs = [tensor.clone() for tensor in inputs]
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self.device)
        # torch.cuda.graph would also collect garbage and empty the cache, which takes longer than an epoch.
        with torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._outputs = self.replay(*self._inputs)
            finally:
                graph.capture_end()
        self._graph = graph


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """All graphs share one stream, since cuBLAS keeps a workspace for each stream that it has seen."""
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        square = torch.ones(8, 8, device=device)
        torch.addmm(square[0], square, square @ square)
    return stream
