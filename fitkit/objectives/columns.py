"""Calling the user's function of an output of shape (N, 1) with targets of shape (N,).

`out - y` needs the targets as a column, and `out.squeeze(1) - y` needs them flat. In the other form, each
silently broadcasts to (N, N). So the first call is watched, and what it shows holds for all later ones.
"""

import math
import warnings
from collections.abc import Callable
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor

from fitkit._utils import private
from fitkit._utils.rng import RNGState
from fitkit.data.batch import leaves, with_leaves

MOST_FORMS = 16
MOST_SQUARE_ELEMENTS = 1 << 22
_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError, UserWarning)
Form = tuple[bool, ...]  # for each flat target, whether it becomes a column


class TooLarge(BaseException):
    """An (N, N) tensor was about to be made, which might not fit in memory."""


class SquareCounter(private.DispatchMode):
    """Counts the new tensors that have two axes of length `rows`."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows, self.squares = rows, 0

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shapes = [leaf.shape for leaf in args if isinstance(leaf, Tensor)]
        if torch.Tag.pointwise in operator.tags:
            self._stop_if_large(torch.broadcast_shapes(*shapes))
        result = operator(*args, **kwargs)
        if isinstance(result, Tensor) and self.rows > 1 and result.shape.count(self.rows) > 1:
            self._stop_if_large(result.shape)
            self.squares += all(shape.count(self.rows) < 2 for shape in shapes)
        return result

    def _stop_if_large(self, shape: torch.Size) -> None:
        if shape.count(self.rows) > 1 and shape.numel() > MOST_SQUARE_ELEMENTS:
            raise TooLarge


class ColumnRule:
    """Targets stay as they were given, unless a column avoids an error or an (N, N) tensor."""

    def __init__(self) -> None:
        self._forms: dict[object, Form] = {}

    def __call__(self, function: Callable[[Any, Any], Any], output: Any, target: Any) -> Any:
        if self.is_in_doubt(output, target):
            return self._choose(function, output, target, _flat_targets(output, target))
        return function(output, self.in_form(output, target))

    def is_in_doubt(self, output: Any, target: Any) -> bool:
        """Whether this pair has flat targets for which no form has been chosen."""
        flat = _flat_targets(output, target)
        return bool(flat) and _case(flat) not in self._forms

    def in_form(self, output: Any, target: Any) -> Any:
        """The targets in the chosen form."""
        flat = _flat_targets(output, target)
        return _in_form(target, flat, self._forms[_case(flat)]) if flat else target

    def _choose(self, function: Callable[[Any, Any], Any], output: Any, target: Any, flat: dict[int, Tensor]) -> Any:
        """Try the given form and, only if it is in doubt, the others. No random draw is repeated or lost."""
        column = next(iter(flat.values()))
        rng = RNGState(column.device)
        start, given, columns = rng.state_dict(), (False,) * len(flat), (True,) * len(flat)
        costs: dict[Form, float] = {}
        for form in dict.fromkeys([given, columns, *islice(product((False, True), repeat=len(flat)), MOST_FORMS)]):
            counter = SquareCounter(len(column))
            try:
                with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"), counter:
                    warnings.filterwarnings("error", "Using a target size")
                    result = function(output, _in_form(target, flat, form))
                costs[form] = counter.squares
            except TooLarge:
                costs[form] = MOST_SQUARE_ELEMENTS
            except _ERRORS:
                costs[form] = math.inf
            if costs[form] == 0:
                self._forms[_case(flat)] = form
                return result
            rng.load_state_dict(start)
        best = min(costs, key=costs.__getitem__)
        result = function(output, _in_form(target, flat, best))
        self._forms[_case(flat)] = best
        return result


def _flat_targets(output: Any, target: Any) -> dict[int, Tensor]:
    """The places of the targets of shape (N,), each with an output of shape (N, 1)."""
    if type(output) is type(target) is Tensor:
        return {0: output} if target.ndim == 1 and output.shape == (target.shape[0], 1) else {}
    columns = {part.shape[:1]: part for part in leaves(output) if isinstance(part, Tensor) and part.shape[1:] == (1,)}
    parts = enumerate(leaves(target)) if columns else ()
    return {place: columns[part.shape] for place, part in parts if isinstance(part, Tensor) and part.shape in columns}


def _case(flat: dict[int, Tensor]) -> object:
    """A batch of one row broadcasts to nothing, so it settles nothing for larger ones."""
    return tuple((place, output.shape[0] == 1) for place, output in flat.items())


def _in_form(target: Any, flat: dict[int, Tensor], form: Form) -> Any:
    if not any(form):
        return target
    parts = leaves(target)
    for (place, output), is_column in zip(flat.items(), form, strict=True):
        if is_column:
            dtype = parts[place].dtype if parts[place].is_floating_point() else torch.float32
            parts[place] = parts[place].unsqueeze(1).to(torch.promote_types(output.dtype, dtype))
    return with_leaves(target, parts)
