"""Text labels as the numbers of their classes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fitkit._utils.names import abridged
from fitkit.data.columns import Column
from fitkit.data.frames import column_names, is_frame
from fitkit.data.preprocessing.fields import Field, fields_of


def is_text(raw: Any) -> bool:
    """Whether these targets are one column that holds text."""
    if isinstance(raw, list):
        return isinstance(next((item for item in raw if item is not None and not isinstance(item, float)), None), str)
    if isinstance(raw, np.ndarray):
        is_column = raw.dtype.kind in "OUT" and raw.shape[1:] in ((), (1,)) and raw.ndim > 0
    else:
        is_column = is_frame(raw) and len(column_names(raw) or "y") == 1
    return is_column and len(raw) > 0 and _field("y", raw).holds_text


@dataclass
class LabelEncoder:
    """The classes, in the order of the module's outputs."""

    classes: list[str] = field(default_factory=list)

    def observe(self, name: str, raw: Any, rows: Tensor | None) -> None:
        """Collect the classes from all rows. Including the validation rows leaks nothing but the names of classes."""
        self.classes = sorted({*self.classes, *filter(None, _field(name, raw).categories()[1])})

    def encode(self, name: str, raw: Any, dtype: torch.dtype) -> Column | None:
        """Labels that are numbers already are left as they are."""
        if not is_text(raw):
            return None
        codes, keys = _field(name, raw).categories()
        places = {label: place for place, label in enumerate(self.classes)}
        for code, key in enumerate(keys):
            if key is None:
                row = int((codes == code).argmax())
                raise ValueError(f"{name} has no label at row {row} (counting from 0). Drop the rows without one.")
            if key not in places:
                raise ValueError(
                    f"{name} has the label {key!r}, but the model's classes are {abridged(self.classes)}. If some are "
                    "not in the training data, name them all before the first fit: model.classes = [...]."
                )
        return Column(np.array([places[str(key)] for key in keys], dtype=np.int64)[codes], torch.int64)

    def decode(self, codes: Any) -> NDArray[np.object_]:
        places = codes.numpy(force=True) if isinstance(codes, Tensor) else codes
        return np.asarray(np.array(self.classes, dtype=object)[places])


def _field(name: str, raw: Any) -> Field:
    (only,) = [Field(name, raw)] if isinstance(raw, list) else fields_of(name, raw).values()
    return only
