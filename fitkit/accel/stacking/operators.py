"""The operators that vmap refuses or gets wrong, and what a stack calls in their place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fitkit._utils import private
from fitkit.accel.recording import Recording

aten = torch.ops.aten


def _embedding(table: Tensor, ids: Tensor, *options: object) -> Tensor:
    return table.index_select(0, ids.flatten()).reshape(*ids.shape, table.shape[1])


def _index_fill(tensor: Tensor, *arguments: Any) -> Tensor:
    return tensor.clone().index_fill_(*arguments)


# vmap joins the members' tensors and adds an offset to each index. One that is negative or too large would then
# reach into another member's rows.
_INDEXING: dict[object, Callable[..., Tensor]] = {
    aten.embedding.default: _embedding,
    aten.index_fill.int_Scalar: _index_fill,
}


def adapt_to_vmap(recording: Recording) -> None:
    written = recording.written()
    for node in recording.nodes:
        node.kernel = _INDEXING.get(node.operator)
        if node.operator in (aten.view.default, private.UNSAFE_VIEW) and node.args[0].base not in written:
            node.kernel = torch.reshape  # vmap may have laid the tensor out so that no view is possible
