"""Types that several packages share."""

import os
from typing import Any, Protocol, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
StateDict: TypeAlias = dict[str, Any]


class Stateful(Protocol):
    """A part of a fit that owns its share of a checkpoint."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict, /) -> None: ...


def do_nothing() -> None:
    """The default for a `before_user_code` argument."""
