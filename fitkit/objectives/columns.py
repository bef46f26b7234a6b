"""Chooses the shape in which a user's function gets targets of shape (N,) when the output has shape (N, 1).

`out - y` needs the targets as a column, and `out.squeeze(1) - y` needs them flat. In the other form, each
silently broadcasts to (N, N). So the first call is traced, and the form that works is used from then on.
"""

import math
import warnings
from collections.abc import Callable
from itertools import islice, product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fitkit._utils import private
from fitkit._utils.calls import CallLog
from fitkit._utils.rng import RNGState
from fitkit.data.batch import leaves, with_leaves

MOST_FORMS = 16
MOST_SQUARE_ELEMENTS = 1 << 22
_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError, UserWarning, MemoryError)
Function = Callable[[Any, Any], Any]
Form = tuple[str, ...]  # for each flat target: "flat", "column", or "floats" (a column of floats)


class TooLarge(BaseException):
    """An (N, N) tensor was about to be made, which might not fit in memory."""


class SquareCounter(private.DispatchMode):
    """Counts the operators that broadcast outputs against targets into an (N, N) tensor.

    Comparing outputs with outputs, or targets with targets, is not counted, because ranking losses do it on purpose.
    """

    def __init__(self, rows: int, output: Any, target: Any) -> None:
        super().__init__()
        self.rows, self.squares = rows, 0
        self._origins = WeakIdKeyDictionary()
        for origin, tree in (("output", output), ("target", target)):
            self._note(tree, {origin})

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
        origins = set().union(*(self._origins.get(tensor, ()) for tensor in tensors))
        if len(origins) == 2 and torch.Tag.pointwise in operator.tags and not any(map(self._is_square, tensors)):
            joint = torch.empty(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)), device="meta")
            if self._is_square(joint) and joint.numel() > MOST_SQUARE_ELEMENTS:
                raise TooLarge
            self.squares += self._is_square(joint)
        result = operator(*args, **kwargs)
        self._note(result, origins)
        return result

    def _is_square(self, tensor: Tensor) -> bool:
        return self.rows > 1 and tensor.shape.count(self.rows) > 1

    def _note(self, tree: Any, origins: set[str]) -> None:
        for leaf in leaves(tree):
            if isinstance(leaf, Tensor):
                self._origins[leaf] = origins


class ColumnRule:
    """Targets stay as they were given, unless a column avoids an error or an (N, N) tensor."""

    def __init__(self) -> None:
        self._forms: dict[object, Form] = {}

    def __call__(self, function: Function, output: Any, target: Any) -> Any:
        if self.is_in_doubt(output, target):
            return self._choose(function, output, target, _flat_targets(output, target))
        return function(output, self.in_form(output, target))

    def is_in_doubt(self, output: Any, target: Any) -> bool:
        """Whether this pair has flat targets for which no form has been chosen."""
        flat = _flat_targets(output, target)
        return bool(flat) and _case(flat) not in self._forms

    def in_form(self, output: Any, target: Any) -> Any:
        """Return the targets in the chosen form."""
        flat = _flat_targets(output, target)
        return _in_form(target, flat, self._forms[_case(flat)]) if flat else target

    def _choose(self, function: Function, output: Any, target: Any, flat: dict[int, Tensor]) -> Any:
        """Try the given form first, and the others if it fails or broadcasts. Each try starts from one RNG state."""
        column = next(iter(flat.values()))
        rng = RNGState(column.device)
        start, costs = rng.state_dict(), dict[Form, float]()
        alike = [(each,) * len(flat) for each in ("flat", "floats", "column")]
        for form in dict.fromkeys([*alike, *islice(product(("flat", "floats"), repeat=len(flat)), MOST_FORMS)]):
            costs[form], result = _tried(function, output, _in_form(target, flat, form), len(column))
            if costs[form] == 0:
                self._forms[_case(flat)] = form
                return result
            rng.load_state_dict(start)
        best = min(costs, key=costs.__getitem__)
        result = function(output, _in_form(target, flat, best))
        self._forms[_case(flat)] = best
        return result


def _tried(function: Function, output: Any, target: Any, rows: int) -> tuple[float, Any]:
    """Call the function, and return a cost and its result. The cost is 0 for a clean call, and infinite on error."""
    counter, to_numpy = SquareCounter(rows, output, target), CallLog(Tensor.numpy, Tensor.__array__)
    try:
        with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"), to_numpy, counter:
            warnings.filterwarnings("error", "Using a target size")
            result = function(output, target)
    except TooLarge:
        return MOST_SQUARE_ELEMENTS, None
    except _ERRORS:
        return math.inf, None
    return counter.squares + bool(to_numpy.calls and _ignores_pairing(function, output, target)), result


def _ignores_pairing(function: Function, output: Any, target: Any) -> bool:
    """Detect a broadcast in NumPy, which cannot be traced, by testing whether the order of the targets matters."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return False
    outputs = output.new_tensor([-1, 0.2, 0.3, 0.6, 0.7, 0.8, 0.9]).unsqueeze(1)
    targets = target.new_tensor([0, 0, 0, 1, 1, 1, 1]).reshape(-1, *target.shape[1:])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            first, second = (float(function(outputs, each)) for each in (targets, targets.flip(0)))
    except (*_ERRORS, TypeError):
        return False
    return bool(np.isclose(first, second))


def _flat_targets(output: Any, target: Any) -> dict[int, Tensor]:
    """Map the position of each target of shape (N,) to an output of shape (N, 1), where there is one."""
    if type(output) is type(target) is Tensor:
        return {0: output} if target.ndim == 1 and output.shape == (target.shape[0], 1) else {}
    columns = {part.shape[:1]: part for part in leaves(output) if isinstance(part, Tensor) and part.shape[1:] == (1,)}
    parts = enumerate(leaves(target)) if columns else ()
    return {place: columns[part.shape] for place, part in parts if isinstance(part, Tensor) and part.shape in columns}


def _case(flat: dict[int, Tensor]) -> object:
    """Return the key under which a form is stored. A batch of one row cannot show a broadcast, so it has its own."""
    return tuple((place, output.shape[0] == 1) for place, output in flat.items())


def _in_form(target: Any, flat: dict[int, Tensor], form: Form) -> Any:
    if set(form) == {"flat"}:
        return target
    parts = leaves(target)
    for (place, output), shape in zip(flat.items(), form, strict=True):
        if shape != "flat":
            parts[place] = parts[place].unsqueeze(1)
        if shape == "floats" and not parts[place].is_floating_point():
            parts[place] = parts[place].to(torch.promote_types(output.dtype, torch.float32))
    return with_leaves(target, parts)
