"""Output in Jupyter, without widgets."""

import sys
from typing import Any


def is_active() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Output:
    """One place in a cell's output, which each `show` fills anew."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, by_mime_type: dict[str, Any]) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display(by_mime_type, raw=True, display_id=True)
        else:
            self._handle.update(by_mime_type, raw=True)
