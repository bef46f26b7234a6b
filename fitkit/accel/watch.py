"""The one signal that every shortcut obeys: the user's code is about to run."""

from collections.abc import Callable


class UserCodeWatch:
    """Counts the times that the user's code has run. All shortcuts of one fit share it.

    A cache notes `runs` when it checks its guards, and trusts them only while that number stays the same.
    """

    def __init__(self) -> None:
        self.runs = 0
        self._undo: dict[Callable[[], None], None] = {}

    def undo_before_user_code(self, undo: Callable[[], None]) -> None:
        """Call `undo` once, before the user's code can see what a shortcut has left behind."""
        self._undo[undo] = None

    def before_user_code(self) -> None:
        self.runs += 1
        while self._undo:
            undo, _ = self._undo.popitem()
            undo()
