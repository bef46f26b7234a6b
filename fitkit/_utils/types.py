"""Types that several packages share."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy.typing import NDArray

PathLike: TypeAlias = str | os.PathLike[str]
StateDict: TypeAlias = dict[str, Any]
AxesLike: TypeAlias = "Axes | Sequence[Axes] | NDArray[Any] | None"  # one for each panel, as `subplots` gives them


class Stateful(Protocol):
    """A part of a fit that owns its share of a checkpoint."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict, /) -> None: ...


def do_nothing() -> None:
    """The default for a `before_user_code` argument."""
