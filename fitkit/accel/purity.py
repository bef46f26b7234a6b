"""Deciding whether a forward pass is nothing but tensor operations.

A recording repeats the operators of one call, and none of its Python. That is right only if the Python reads
nothing but its batch and guarded objects, and changes nothing but tensors. Its path is then the same in every
call, so a line that does anything else is harmless as long as the recorded call does not reach it.
"""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor, nn

from fitkit._utils import private
from fitkit.accel.guards import Change, Guards, has_special_mode
from fitkit.accel.inspector import Inspector
from fitkit.accel.known import Trust
from fitkit.accel.reasons import Place, Refusal
from fitkit.config.train_setup import TrainSetup


@dataclass(frozen=True)
class PureCode:
    """What the inspection of a module found. It holds for as long as its guards see no change of code.

    Attributes:
        attributes: The names that the user's code loads.
        has_user_code: False for torch's own layers and losses alone.
        is_certain: Whether every call is pure. If not, each real call must be `watched`, and may not be rewritten.
        reads_values: Whether it uses a function, such as NumPy's, that can read a tensor without an operator.
        doubts: The lines that a pure call does not reach, each with the reason.
        writes: The lines that may change a guarded object.
        may_catch: Whether it may go on after an operator has failed.
        foreign: Tensors to which a pure call gives no gradient, such as a teacher's weights.
    """

    guards: Guards
    layers: list[nn.Module]
    attributes: Collection[str]
    has_user_code: bool
    is_certain: bool
    reads_values: bool
    doubts: dict[Place, str]
    writes: dict[Place, str]
    may_catch: bool
    foreign: list[Tensor]

    def has_layer(self, *kinds: type[nn.Module]) -> bool:
        return any(isinstance(layer, kinds) for layer in self.layers)

    @contextmanager
    def watched(self) -> Iterator[list[Refusal]]:
        """Trace a real call. Afterwards, the yielded list holds the reasons why the call was not pure, if any."""
        found: list[Refusal] = []
        in_doubt = {place.code for place in (*self.doubts, *self.writes)}
        written: list[Refusal] = []

        def trace(frame: FrameType, event: str, _: object) -> Any:
            if found or frame.f_code not in in_doubt:
                return None
            place = Place(frame.f_code, 0 if event == "call" else frame.f_lineno)
            if place in self.doubts:
                found.append(Refusal(self.doubts[place], place))
            elif place in self.writes and not written:
                written.append(Refusal(self.writes[place], place))
            return trace

        if in_doubt and sys.gettrace():  # a thread has only one trace function, and a debugger needs it
            found.append(Refusal("a debugger or another tracer, such as coverage.py, is running"))
        elif in_doubt:
            sys.settrace(trace)
        try:
            yield found
        finally:
            if sys.gettrace() is trace:
                sys.settrace(None)
        if not found and self.guards.check() is not Change.NOTHING:
            found += written or [Refusal("it changes a list, a dict, an array or a layer that outlives the call")]
        if any(tensor.grad is not None for tensor in self.foreign):
            found.append(Refusal("a tensor that is not among the module's parameters has a gradient"))


def inspect_loss(setup: TrainSetup, trained: Collection[Tensor] | None = None) -> PureCode:
    """Inspect all that goes into a batch's loss."""
    objective = setup.objective
    tables = (*map(vars, objective.heads.losses.values()), setup.settings.rules)
    names = ("has_ignored", "spec") if trained is None else ("has_ignored",)  # a fit's first step settles the spec
    flags = [(vars(head), name) for head in objective.heads.by_name.values() for name in names]
    return inspect_code(setup.module, (*objective.functions.values(), objective.custom_loss), tables, flags, trained)


def inspect_code(
    module: nn.Module,
    losses: tuple[object, ...] = (),
    tables: Iterable[Mapping[str, object]] = (),
    entries: Iterable[tuple[Mapping[str, object], str]] = (),
    trained: Collection[Tensor] | None = None,
) -> PureCode:
    """Inspect a module and its loss. Raises `Refusal` if every call may do more than tensor operations.

    Args:
        module: The network.
        losses: The loss functions or modules.
        tables: Further dicts that the computation reads, to be guarded too.
        entries: Likewise, single entries of dicts.
        trained: In training, the parameters whose gradients a replay hands back. No other tensor may get one.
    """
    if any(private.GLOBAL_HOOKS) or has_special_mode():
        raise Refusal("a global hook, autocast, inference mode or anomaly detection is on")
    found = Inspector(trained)
    found.run(module, *losses)
    for table in (*private.GLOBAL_HOOKS, *tables):
        found.guards.watch_items(table)
    for table, name in entries:
        found.guards.watch_entry(table, name)
    found.guards.remember()
    return PureCode(
        found.guards,
        found.layers,
        found.names.keys(),
        has_user_code=bool(found.functions),
        is_certain=not found.doubts and Trust.WATCHED not in found.trusts,
        reads_values=Trust.READS_VALUES in found.trusts,
        doubts=found.doubts,
        writes=found.writes,
        may_catch=found.may_catch,
        foreign=found.foreign,
    )
