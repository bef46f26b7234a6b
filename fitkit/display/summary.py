"""The table of `model.summary()`."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack

from torch import Tensor, nn
from torch.jit import ScriptModule

from fitkit.data.batch import leaves
from fitkit.display import notebook
from fitkit.display.tables import Table
from fitkit.display.text import count_of


class Summary:
    """Layers and parameter counts. A shared parameter counts once in `total` and `trainable`.

    With `run`, which calls the module once, each layer's output shape is shown too.
    """

    def __init__(self, module: nn.Module, run: Callable[[], object] | None = None) -> None:
        outputs = _output_shapes(module, run) if run else None
        self.total = _count(module.parameters())
        self.trainable = _count(parameter for parameter in module.parameters() if parameter.requires_grad)
        rows = []
        for name, layer in module.named_modules():
            own = list(layer.parameters(recurse=False))
            if own or not list(layer.children()):
                shapes = ", ".join("lazy" if nn.parameter.is_lazy(p) else "x".join(map(str, p.shape)) for p in own)
                frozen = " (frozen)" * (bool(own) and not any(parameter.requires_grad for parameter in own))
                rows.append([name or "(top)", type(layer).__name__ + frozen, shapes, f"{_count(own):,}"])
                if outputs is not None:
                    rows[-1].insert(3, "; ".join(outputs.get(layer, ["not called"])))
        caption = f"{count_of(self.total, 'parameter')}, {self.trainable:,} trainable."
        if any(map(nn.parameter.is_lazy, module.parameters())):
            caption += " Lazy layers are not counted until they have seen data, as in summary(X)."
        header = ["layer", "type", "shapes", *["output"] * (outputs is not None), "parameters"]
        self._table = Table(header, rows, caption, text_columns=len(header) - 1)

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


def _output_shapes(module: nn.Module, run: Callable[[], object]) -> dict[nn.Module, dict[str, None]]:
    """The different shapes that each layer gave, since one may be called several times."""
    found: dict[nn.Module, dict[str, None]] = {}

    def note(layer: nn.Module, inputs: object, output: object) -> None:
        shapes = [str(tuple(leaf.shape)) for leaf in leaves(output) if isinstance(leaf, Tensor)]
        found.setdefault(layer, {})[", ".join(shapes) or type(output).__name__] = None

    with ExitStack() as hooks:
        for layer in module.modules():
            if not isinstance(layer, ScriptModule):  # it takes no hooks
                hooks.enter_context(layer.register_forward_hook(note))
        run()
    return found


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters if not nn.parameter.is_lazy(parameter))
