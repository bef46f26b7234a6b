"""Reading torchvision's data sets once, where it is known that each reading would give the same items."""

import sys
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset

from fitkit._utils.rng import RNGState
from fitkit.accel.guards import Change, Guards
from fitkit.accel.inspector import Inspector
from fitkit.accel.known import Trust
from fitkit.accel.reasons import Refusal
from fitkit.data.caching import Room, stack_if_alike, stacked
from fitkit.data.columns import pieces

# These hold their images as one array of bytes. The first ones give that array's rows, with the channels last.
_WHOLE = ("MNIST", "FashionMNIST", "KMNIST", "EMNIST", "CIFAR10", "CIFAR100", "USPS")
_DATASETS = (*_WHOLE, "QMNIST", "SVHN", "STL10", "SEMEION", "ImageFolder", "Imagenette", "EuroSAT")
# These map each value of a channel by itself.
_POINTWISE = (
    "Compose",
    "ToTensor",
    "PILToTensor",
    "ToImage",
    "ToDtype",
    "ConvertImageDtype",
    "Normalize",
    "ToPureTensor",
)
_TRANSFORMS = (*_POINTWISE, "Resize", "CenterCrop", "Grayscale", "RGB", "Pad", "Identity", "Lambda")
FEWEST_READINGS = 2  # a copy that is made item by item saves time only if each item is read this often


class _Drawn(Exception):
    """Reading an item has drawn a random number."""


class VisionCopy:
    """The items of a loader's data set as tensors. Raises `Refusal` if a copy would not be safe, fit or pay.

    Args:
        readings: How many items the loader is going to read in all.
    """

    def __init__(self, loader: DataLoader[Any], readings: int, room: Room) -> None:
        self.original = loader.dataset
        *self._subsets, base = _nested(loader.dataset)
        self._base, self._guards = base, Guards()
        self._options: list[object] = []
        steps = self._inspect(base)
        self._guards.remember()
        self._checksum = self._present_checksum()
        is_whole = _name_in(base, "datasets") in _WHOLE and base.target_transform is None
        is_whole = is_whole and all(name in _POINTWISE for name in steps)
        length = len(loader.dataset)  # type: ignore[arg-type]
        if readings < length * (0.1 if is_whole else FEWEST_READINGS):
            raise Refusal("too few of its items are read twice")
        rng = RNGState(torch.device("cpu"))
        try:
            with rng.seeded(0):
                tensors = self._transformed_whole(length, room) if is_whole else self._read(loader, room)
        except Refusal:
            raise
        except _Drawn:
            raise Refusal("a transform draws random numbers") from None
        except Exception as error:  # the loader itself will raise it, if it ever reads that item
            raise Refusal(f"reading all of it raised a {type(error).__name__}") from None
        self.dataset = TensorDataset(*tensors)
        weakref.finalize(self, room.give_back, sum(tensor.nbytes for tensor in tensors))

    def looks_unchanged(self) -> bool:
        """A check that is quick enough for each step, since it does not look into arrays and long lists."""
        return self._guards.check() is Change.NOTHING

    def is_unchanged(self) -> bool:
        return self.looks_unchanged() and self._present_checksum() == self._checksum

    def _inspect(self, base: Any) -> list[str]:
        """Guard all that makes an item, and return the names of the transforms."""
        is_own_loader = getattr(getattr(base, "loader", base), "__module__", "").startswith("torchvision.datasets.")
        if _name_in(base, "datasets") not in _DATASETS or not is_own_loader:
            raise Refusal(f"a {type(base).__name__} is not known to give the same items each time")
        inspector, names = Inspector(None), []
        self._guards = guards = inspector.guards
        owners, waiting = [*self._subsets, base], [base.transform, base.target_transform]
        while waiting:
            if (step := waiting.pop()) is None:
                continue
            name = _name_in(step, "transforms")
            if name in _TRANSFORMS and not any(map(len, _hooks(step))):
                owners.append(step)
                waiting += step.transforms if name == "Compose" else [step.lambd] if name == "Lambda" else []
            elif name or not _is_fixed(step, inspector):
                raise Refusal(
                    f"the transform {getattr(step, '__name__', type(step).__name__)} is not known to be fixed"
                )
            names.append(name)
        for owner in owners:
            guards.watch_type(owner)
            guards.watch_items(vars(owner))
            for kind in type(owner).__mro__[:2]:
                guards.watch_items(vars(kind), kind)
        for step in owners[len(self._subsets) + 1 :]:
            for value in vars(step).values():
                if isinstance(value, list | dict):
                    guards.watch_container(value)
        self._options = [value for step in owners[len(self._subsets) + 1 :] for value in vars(step).values()]
        self._options += guards.tensors.values()
        return names

    def _present_checksum(self) -> object:
        parts = [*(subset.indices for subset in self._subsets), *vars(self._base).values(), *self._options]
        return [_checksum(part) for part in parts if isinstance(part, Tensor | np.ndarray | list)]

    def _read(self, loader: DataLoader[Any], room: Room) -> tuple[Tensor, ...]:
        if (tensors := stacked(loader, room, _stack_unless_random)) is None:
            raise Refusal(f"its items differ in shape, or need more than {room}")
        return tensors

    def _transformed_whole(self, length: int, room: Room) -> tuple[Tensor, ...]:
        """The transforms are run on an image of all 256 values, which gives a table for each channel."""
        from PIL import Image  # torchvision needs it too

        base, rows = self._base, torch.arange(length)
        for subset in self._subsets:
            rows = torch.as_tensor(subset.indices)[rows]
        images = torch.as_tensor(base.data)
        images = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2)
        channels, first = images.shape[1], self.original[0]
        if images.dtype is not torch.uint8 or not isinstance(first[0], Tensor):
            raise Refusal("its items are not tensors made from bytes")
        ramp = np.arange(256, dtype=np.uint8)[None, :, None].repeat(channels, 2)
        tables = torch.Tensor.as_subclass(
            base.transform(Image.fromarray(ramp.squeeze(2) if channels == 1 else ramp)), Tensor
        )[:, 0]
        if not room.take(length * (first[0].nbytes + 8)):
            raise Refusal(f"its items need more than {room}")
        x = torch.empty(length, *images.shape[1:], dtype=tables.dtype)
        for span in pieces(length, 8 * x[0].numel()):
            piece = images[rows[span]].long()
            for channel, table in enumerate(tables):
                x[span, channel] = table.take(piece[:, channel])
        y = torch.as_tensor(base.targets)[rows].long()
        if not (x[0].equal(first[0]) and y[0] == first[1]):
            raise Refusal("its items are not the rows of its array")
        return x, y


def is_torchvisions(dataset: object) -> bool:
    return "torchvision" in sys.modules and isinstance(
        [*_nested(dataset)][-1], sys.modules["torchvision"].datasets.VisionDataset
    )


def _nested(dataset: Any) -> Iterator[Any]:
    yield dataset
    if type(dataset) is Subset:
        yield from _nested(dataset.dataset)


def _name_in(value: object, package: str) -> str:
    """The name of its class, if that is exactly one of that part of torchvision, with no method replaced."""
    kind = type(value)
    functions = [
        vars(base).get(name) for base in kind.__mro__ for name in ("__getitem__", "__call__", "forward", "transform")
    ]
    homes = {getattr(each, "__globals__", {}).get("__name__", "torch").partition(".")[0] for each in functions}
    is_theirs = kind.__module__.startswith(f"torchvision.{package}") and homes <= {"torch", "torchvision"}
    return kind.__name__ if is_theirs and "forward" not in getattr(value, "__dict__", ()) else ""


def _hooks(step: object) -> list[Any]:
    return [table for name, table in vars(step).items() if name.endswith("_hooks")]


def _is_fixed(function: object, inspector: Inspector) -> bool:
    """Whether the user's function, such as `lambda x: x.view(-1)`, is pure. It may still draw through torch."""
    try:
        inspector.run(function)
    except Refusal:
        return False
    return not (inspector.doubts or inspector.layers or Trust.WATCHED in inspector.trusts)


def _stack_unless_random(items: list[Any]) -> list[Tensor]:
    """Stack items, unless reading them drew from torch's generator. As a `collate_fn`, this runs in workers too."""
    untouched = torch.Generator().manual_seed(torch.initial_seed()).get_state()
    if not torch.equal(torch.get_rng_state(), untouched):
        raise _Drawn
    return stack_if_alike(items)


def _checksum(values: Any) -> object:
    if isinstance(values, list):
        return list(values)
    array: Any = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
    return zlib.crc32(array.ravel(order="K").data) if array.dtype.kind in "biuf" else None
