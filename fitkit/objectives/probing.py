"""Calls a module once to find out, for preprocessing, which inputs are features and which outputs are bounded."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fitkit._utils.modes import Modes
from fitkit.data.batch import leaves, named_leaves, parts_of
from fitkit.data.preprocessing.preprocessor import Findings
from fitkit.objectives.forward import call
from fitkit.objectives.heads import SOLE_OUTPUT
from fitkit.objectives.operators import REARRANGING, operator_of, plain_name

_CARRYING = REARRANGING | {"getitem", "concat", "hstack", "flatten", "to", "float", "double", "typeas", "dropout"}
_WEIGHTED = ("linear", "bilinear", "conv1d", "conv2d", "conv3d", "matmul", "lstm", "gru", "batchnorm", "layernorm")
_INDEXING = {"embedding": 0, "embeddingbag": 0, "onehot": 0, "getitem": 1}  # and which argument holds the indexes
_FREE = ("addmm", "mm", "bmm", "mv", "convolution", "embedding", "nativebatchnorm", "cudnnbatchnorm", "nativelayernorm")
_LIMITING = frozenset(
    "sigmoid hardsigmoid logsigmoid tanh hardtanh relu softplus softmax logsoftmax exp expm1 abs pow sqrt clamp "  # noqa: SIM905
    "clampmin clampmax maximum minimum elu gelu silu mish sin cos linalgvectornorm".split()
)


def probe(module: nn.Module, x: Any, outputs: list[str]) -> Findings:
    """`x` is a few rows as the module would get them, and `outputs` are the names of those that have a loss."""
    if any(map(nn.parameter.is_lazy, module.parameters())):  # the call would fix their sizes and draw their weights
        module = copy.deepcopy(module)
    flow, limited = _Flow(named_leaves(x, "x")), set()
    # If the module cannot take the data, the first training step gives a better error.
    with suppress(Exception), Modes(module).kept(training=False), torch.enable_grad():
        with flow:
            output = call(module, x)
        parts = {SOLE_OUTPUT: output} if isinstance(output, Tensor) else parts_of(output, outputs)
        limited = {name for name, part in parts.items() if isinstance(part, Tensor) and _is_limited(part.grad_fn, {})}
    return Findings(flow.features - flow.indexes, limited)


class _Flow(TorchFunctionMode):
    """Follows the inputs for as long as their values stay the same.

    Attributes:
        features: The inputs that reach a layer with weights.
        indexes: The inputs that are used as indexes, as by an embedding.
    """

    def __init__(self, inputs: dict[str, Any]) -> None:
        super().__init__()
        self.features, self.indexes = set[str](), set[str]()
        self._sources = WeakIdKeyDictionary({x: {name} for name, x in inputs.items() if isinstance(x, Tensor)})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = plain_name(getattr(func, "__name__", ""))
        if name in _INDEXING and len(args) > _INDEXING[name]:
            self.indexes |= self._of(args[_INDEXING[name]])
        if name in _WEIGHTED:
            self.features |= self._of(args[:1])
        result = func(*args, **(kwargs or {}))
        if name in (*_CARRYING, "long", "contiguous") and (sources := self._of(args[:1])):
            self._sources.update({leaf: sources for leaf in leaves(result) if isinstance(leaf, Tensor)})
        return result

    def _of(self, tree: Any) -> set[str]:
        return set().union(*(self._sources.get(leaf, ()) for leaf in leaves(tree) if isinstance(leaf, Tensor)))


def _is_limited(node: Any, known: dict[Any, bool]) -> bool:
    """Whether the result of this autograd node has a limited range, as it does after a sigmoid or ReLU."""
    if node is None or (name := operator_of(node)) in _FREE:
        return False
    if node not in known:
        # A learnt factor does not lift a limit at zero, but a learnt offset does.
        sources = [
            each for each, _ in node.next_functions if each and not (name == "mul" and hasattr(each, "variable"))
        ]
        of_sources = (_is_limited(each, known) for each in sources)
        known[node] = name in _LIMITING or (bool(sources) and (any if name in ("cat", "stack") else all)(of_sources))
    return known[node]
