"""A batch, and ways to walk the tuples and dicts inside one."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import is_dataclass
from numbers import Number
from statistics import mode
from typing import Any, NamedTuple

from torch import Size, Tensor
from torch.nn.utils.rnn import PackedSequence

from fitkit._utils.names import abridged

_TARGET_KEYS = ("y", "label", "target", "targets")


class Batch(NamedTuple):
    """Inputs, targets and row weights: one step's worth, or a whole data set.

    A tuple `x` goes to the module as positional arguments, a dict as keywords. `weight` holds one number
    for each row, time step or pixel, and weighs the loss but not the metrics: `model.fit(Batch(X, y, weight))`.
    """

    x: Any
    y: Any = None
    weight: Any = None


class Inputs(dict[Any, Any]):
    """A dict of inputs whose entries differ in length. `rows` says how many rows the batch has."""

    def __init__(self, entries: Mapping[Any, Any], rows: int) -> None:
        super().__init__(entries)
        self.rows = rows


def map_leaves(function: Callable[[Any], Any], tree: Any, *, lists: bool = True) -> Any:
    """Rebuild `tree` with `function` applied to each leaf. With `lists=False`, a list is a leaf."""
    if isinstance(tree, Tensor | PackedSequence | Size):
        return function(tree)
    if tree is None:
        return None
    if isinstance(tree, tuple) or (lists and isinstance(tree, list)):
        items = [map_leaves(function, item, lists=lists) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, item, lists=lists) for key, item in tree.items()}
    return function(tree)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if type(tree) is Tensor:
        return function(tree)
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def leaves(tree: Any, *, lists: bool = True) -> list[Any]:
    if type(tree) is Tensor:
        return [tree]
    found: list[Any] = []
    map_leaves(found.append, tree, lists=lists)
    return found


def with_leaves(tree: Any, new_leaves: Any, *, lists: bool = True) -> Any:
    """A copy of `tree` with its leaves replaced by `new_leaves`."""
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), tree, lists=lists)


def named_leaves(tree: Any, name: str = "") -> dict[str, Any]:
    """The arrays of raw data, in the order of `leaves`, under names such as `x[0]` or `y['age']`."""
    if tree is None:
        return {}
    if isinstance(tree, Batch):
        parts = tree._asdict()
    elif isinstance(tree, Mapping):
        parts = {f"{name}[{key!r}]": item for key, item in tree.items()}
    elif isinstance(tree, tuple) and not isinstance(tree, PackedSequence):
        parts = {f"{name}[{index}]": item for index, item in enumerate(tree)}
    else:
        return {name: tree}
    return {path: leaf for key, part in parts.items() for path, leaf in named_leaves(part, key).items()}


def parts_of(tree: Any, names: Collection[str] | None = None) -> dict[str, Any]:
    """The parts of a dict, dataclass or tuple. A tuple's are "0", "1" and so on, unless `names` are its fields."""
    if isinstance(tree, Mapping):
        return {str(key): part for key, part in tree.items()}
    if names and set(names) <= set(getattr(tree, "_fields", ())):
        return dict(tree._asdict())
    if isinstance(tree, tuple | list):
        return {str(place): part for place, part in enumerate(tree)}
    return dict(vars(tree)) if is_dataclass(tree) else {}


def outline(value: Any) -> str:
    """A short description of a value, for an error message."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    parts = parts_of(value)
    described = f" of {len(parts)}" if isinstance(value, tuple | list) else f" with {abridged(parts)}" * bool(parts)
    return "None" if value is None else f"a {type(value).__name__}{described}"


def count_rows(batch: Batch) -> int:
    """The length of the targets, or else of the inputs. In a dict, that is the length that most entries have."""
    if isinstance(batch.y, Tensor) and batch.y.ndim:
        return batch.y.shape[0]
    if batch.y is None and type(batch.x) is Tensor and batch.x.ndim:
        return batch.x.shape[0]
    for part in (target_of(batch), batch.x):
        if isinstance(part, Inputs):
            return part.rows
        if isinstance(part, Mapping) and (lengths := entry_lengths(part)):
            named = (lengths[key] for key in _TARGET_KEYS if key in lengths)
            return next(named, None) or mode([length for length in lengths.values() if length != 1] or [1])
        if isinstance(part, list) and part and isinstance(part[0], Mapping | str):  # one for each row
            return len(part)
        for leaf in leaves(part):
            if (length := _length(leaf)) is not None:
                return length
    return 1


def entry_lengths(entries: Mapping[Any, Any]) -> dict[Any, int]:
    return {key: length for key, entry in entries.items() if (length := _length(entry)) is not None}


def _length(leaf: Any) -> int | None:
    if isinstance(leaf, Tensor):
        return leaf.shape[0] if leaf.ndim else None
    if isinstance(leaf, PackedSequence):
        return int(leaf.batch_sizes[0])
    return getattr(leaf, "num_graphs", None)  # a batch of torch_geometric


def target_of(batch: Batch) -> Any:
    """The targets, which Hugging Face's convention puts among the inputs."""
    if batch.y is None and isinstance(batch.x, Mapping):
        return batch.x.get("labels")
    return batch.y


def as_batch(parts: Any) -> Batch:
    """Read `(x, y)`, `(x,)`, a bare `x` or a Batch."""
    if isinstance(parts, Batch):
        return parts
    if not isinstance(parts, tuple) or isinstance(parts, PackedSequence):
        return Batch(parts)
    if len(parts) not in (1, 2):
        raise ValueError(
            f"Data must be (x, y) or a bare x, got {len(parts)} parts, which is ambiguous. Write "
            "((x1, x2), y) for two inputs, (x, (y1, y2)) for two targets, or "
            "fitkit.Batch(x, y, weight) for row weights."
        )
    # `zip(*samples)` gives the labels as a tuple, which would otherwise mean several targets.
    x, y, _ = batch = Batch(*parts)
    if type(y) is tuple and y and isinstance(y[0], Number | str):
        return Batch(list(x) if type(x) is tuple and len(x) == len(y) else x, list(y))
    return batch
