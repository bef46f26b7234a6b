"""A small recording as one CUDA graph: one launch in place of dozens."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fitkit.accel.recording import Recorder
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


def can_be_graph(recorder: Recorder) -> bool:
    def is_capturable(operator: Any) -> bool:
        name = operator.overloadpacket.__name__.strip("_")
        return bool(operator.is_view or torch.Tag.pointwise in operator.tags or _CAPTURABLE.fullmatch(name))

    is_small = recorder.bytes_made < MOST_GRAPH_BYTES
    return recorder.devices == {"cuda"} and is_small and all(map(is_capturable, recorder.operators))


class CudaGraph:
    """With `has_gradients`, the function returns `(result, gradients)`, and the gradients are not copied."""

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
    """One for all graphs, since cuBLAS keeps a workspace for each stream that it has seen."""
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        square = torch.ones(8, 8, device=device)
        torch.addmm(square[0], square, square @ square)
    return stream
