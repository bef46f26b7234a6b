"""The table of `model.summary()`."""

from collections.abc import Iterable

from torch import nn

from fitkit.display import notebook
from fitkit.display.tables import Table
from fitkit.display.text import count_of


class Summary:
    """Layers and parameter counts. A shared parameter counts once in `total` and `trainable`."""

    def __init__(self, module: nn.Module) -> None:
        self.total = _count(module.parameters())
        self.trainable = _count(parameter for parameter in module.parameters() if parameter.requires_grad)
        rows = []
        for name, layer in module.named_modules():
            own = list(layer.parameters(recurse=False))
            if own or not list(layer.children()):
                shapes = ", ".join("lazy" if nn.parameter.is_lazy(p) else "x".join(map(str, p.shape)) for p in own)
                frozen = " (frozen)" * (bool(own) and not any(parameter.requires_grad for parameter in own))
                rows.append([name or "(top)", type(layer).__name__ + frozen, shapes, f"{_count(own):,}"])
        caption = f"{count_of(self.total, 'parameter')}, {self.trainable:,} trainable."
        self._table = Table(["layer", "type", "shapes", "parameters"], rows, caption, text_columns=3)

    def __str__(self) -> str:
        return self._table.as_text()

    def __repr__(self) -> str:
        return f"Summary(total={self.total}, trainable={self.trainable})"

    def show(self) -> None:
        if notebook.is_active():
            notebook.Output().show({"text/html": self._table.as_html(), "text/plain": str(self)})
        else:
            from rich.console import Console

            Console().print(self._table.as_rich())

    def _ipython_display_(self) -> None:
        """`summary()` has shown it already."""


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters if not nn.parameter.is_lazy(parameter))
