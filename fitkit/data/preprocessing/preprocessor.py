"""The encoders that a model learns in its first fit to turn its data into numbers."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from fitkit._utils.checks import one_of
from fitkit._utils.layers import feature_axis, first_width, has_embedding
from fitkit._utils.names import abridged
from fitkit._utils.types import StateDict
from fitkit.data.batch import Batch, named_leaves, with_leaves
from fitkit.data.columns import Column, column_of, is_sparse, numbers_of
from fitkit.data.frames import is_frame, wrapped
from fitkit.data.preprocessing.column_roles import ROLES, Role
from fitkit.data.preprocessing.fields import is_raw_table
from fitkit.data.preprocessing.labels import LabelEncoder, is_text
from fitkit.data.preprocessing.scaling import Scaler
from fitkit.data.preprocessing.tables import TableEncoder

Preprocess: TypeAlias = bool | Mapping[str, Role] | Mapping[int, Role]
Encoder: TypeAlias = TableEncoder | Scaler | LabelEncoder
_KINDS: dict[str, Callable[..., Encoder]] = {"table": TableEncoder, "scaler": Scaler, "labels": LabelEncoder}


class TargetUse(NamedTuple):
    """What the losses say about one array of targets.

    Attributes:
        outputs: The names of the outputs that are scored against it.
        can_scale: Whether each of those is a regression that works as well in other units.
    """

    outputs: list[str]
    are_values: bool = False
    can_scale: bool = False
    ignore_index: int | None = None


class Findings(NamedTuple):
    """What a trial call of the module has shown.

    Attributes:
        features: The inputs that go unchanged into a layer with weights, and are not used as indexes.
        limited: The outputs whose range is limited, for example by a sigmoid.
    """

    features: Collection[str] = ()
    limited: Collection[str] = ()


class Survey(NamedTuple):
    """The classes and column roles that all folds share, since a single fold may lack a class or misjudge a column."""

    classes: dict[str, list[str]]
    roles: dict[str, dict[str, Role]]


# Takes the targets with each array replaced by its name, and returns how the losses use each name.
TargetUses: TypeAlias = Callable[[Any], Mapping[str, TargetUse]]


class Preprocessor:
    """An encoder for each array of the data, under names such as `x` or `y['price']`. The first fit makes them.

    Attributes:
        declared: The roles that the user gave to columns, or `None` if only text labels are encoded.
        encoders: `None` stands for an array that stays as it is.
        of_outputs: The encoder of each output's targets.
    """

    def __init__(self, preprocess: Preprocess = False) -> None:
        if not isinstance(preprocess, bool | Mapping):
            raise TypeError(f"preprocess must be True, False or a dict such as {{'id': 'drop'}}, got {preprocess!r}.")
        roles = {str(name): role for name, role in preprocess.items()} if isinstance(preprocess, Mapping) else {}
        for name, role in roles.items():
            one_of(f"The role of the column {name!r}", role, ROLES)
        self.declared: dict[str, Role] | None = None if preprocess is False else roles
        self.encoders: dict[str, Encoder | None] = {}
        self.of_outputs: dict[str, Encoder] = {}
        self._surveyed: dict[str, dict[str, Role]] = {}

    @property
    def is_on(self) -> bool:
        return self.declared is not None

    @property
    def is_waiting(self) -> bool:
        """Whether preprocessing is on but has not been fitted yet."""
        return self.is_on and not any(name[0] == "x" for name in self.encoders)

    @property
    def takes_table(self) -> bool:
        """Whether a list of dicts or of lists is the rows of a table."""
        return self.is_waiting or isinstance(self.encoders.get("x"), TableEncoder)

    def learn(
        self, batches: Iterable[Batch], rows: Tensor | None, module: nn.Module, uses: TargetUses, findings: Findings
    ) -> Findings:
        """Make an encoder for each array that has none, from these `rows` of each batch.

        Returns the findings that would have changed the outcome.
        """
        new: dict[str, Encoder | None] = {}
        learns_inputs, of_outputs = self.is_waiting, dict[str, Encoder]()
        whole: list[str] = []
        for number, batch in enumerate(batches):
            inputs, targets = named_leaves(batch.x, "x") if learns_inputs else {}, named_leaves(batch.y, "y")
            if not number:
                new = {n: self._for_input(n, raw, module, n in findings.features) for n, raw in inputs.items()}
                whole = [name for name, raw in inputs.items() if not new[name] and _may_be_features(name, raw)]
                if any(self._is_open(name, raw) or is_text(raw) for name, raw in targets.items()):
                    found = uses(with_leaves(batch.y, targets, lists=False))
                    for name, raw in targets.items():
                        use = found.get(name, TargetUse([name]))
                        if any(output in findings.limited for output in use.outputs):
                            use = use._replace(can_scale=False)
                        if self._is_open(name, raw) or (use.are_values and is_text(raw)):
                            new[name] = self._for_target(name, raw, use)
                        if encoder := new.get(name, self.encoders.get(name)):
                            of_outputs |= dict.fromkeys(use.outputs, encoder)
            if not any(new.values()):
                break
            for name, raw in (inputs | targets).items():
                if encoder := new.get(name):
                    encoder.observe(name, raw, rows)
        self.encoders |= new
        for output, encoder in list(self.of_outputs.items()):
            if any(encoder is each for each in of_outputs.values()):  # the user may have named it by its targets
                del self.of_outputs[output]
        self.of_outputs |= of_outputs
        scalers = [id(each) for each in new.values() if isinstance(each, Scaler)]
        return Findings(whole, [output for output, each in of_outputs.items() if id(each) in scalers])

    def survey(self) -> Survey:
        tables = {name: each for name, each in self.encoders.items() if isinstance(each, TableEncoder)}
        return Survey(self.classes(), {name: table.roles for name, table in tables.items()})

    def adopt(self, survey: Survey) -> None:
        self._surveyed = survey.roles
        if not self.classes():
            self.set_classes(survey.classes)

    def column(self, name: str, raw: Any, module: nn.Module, dtype: torch.dtype) -> Column | None:
        """An array as its encoder makes it, or `None` if it stays as it is."""
        if self.is_on and name[0] == "x" and name not in self.encoders and name != "x['labels']":
            raise ValueError(
                "preprocess learns from the first fit, so call fit, or load a saved model, before this."
                if self.is_waiting
                else f"The model was fitted on the inputs {abridged(self._inputs())}, but was given {name}."
                + " A table must be a frame, or a list with a dict for each row." * self.takes_table
            )
        encoder = self.encoders.get(name)
        column = encoder.encode(name, raw, dtype) if encoder else None
        if column is not None and name == "x" and (width := first_width(module)) and width != column.shape[-1]:
            raise ValueError(
                f"Preprocessing makes {column.shape[-1]} features of x, but the first layer takes {width}. Begin the "
                "module with nn.LazyLinear(units), which finds the number itself."
            )
        return column

    def feature_names(self) -> dict[str, list[str]]:
        names = {name: getattr(self.encoders[name], "feature_names", None) for name in self._inputs()}
        return {name: found for name, found in names.items() if found}

    def classes(self) -> dict[str, list[str]]:
        """The classes of each output that has text labels."""
        return {name: list(each.classes) for name, each in self.of_outputs.items() if isinstance(each, LabelEncoder)}

    def set_classes(self, classes: Iterable[str] | Mapping[str, Iterable[str]]) -> None:
        for output, labels in classes.items() if isinstance(classes, Mapping) else [("", classes)]:
            listed = list(labels)
            if (
                isinstance(labels, str)
                or not all(isinstance(each, str) for each in listed)
                or len({*listed}) < max(2, len(listed))
            ):
                raise ValueError(f"classes must be two or more different strings, got {labels!r:.80}.")
            name = f"y[{output if str(output).isdigit() else repr(output)}]" if output != "" else "y"
            self.encoders[name] = self.of_outputs[str(output)] = LabelEncoder(list(map(str, listed)))

    def forget_target(self, output: str) -> None:
        encoder = self.of_outputs.pop(output)
        self.encoders = {name: each for name, each in self.encoders.items() if each is not encoder}

    def state_dict(self) -> StateDict:
        def state_of(encoder: Encoder) -> StateDict:
            kind = next(name for name, each in _KINDS.items() if each is type(encoder))
            outputs = [name for name, each in self.of_outputs.items() if each is encoder]
            return {"kind": kind, "outputs": outputs, "fields": copy.deepcopy(vars(encoder))}

        return {
            "declared": self.declared,
            "encoders": {n: each and state_of(each) for n, each in self.encoders.items()},
        }

    def load_state_dict(self, state: StateDict, parts: str = "xy") -> None:
        """Take the encoders of the inputs ("x"), of the targets ("y") or of both."""
        if "x" in parts:
            self.declared = state["declared"]
        if "y" in parts:
            self.of_outputs.clear()  # the heads hold this same dict
        self.encoders = {name: each for name, each in self.encoders.items() if name[0] not in parts}
        for name, saved in state["encoders"].items():
            if name[0] in parts:
                self.encoders[name] = encoder = saved and _KINDS[saved["kind"]](**copy.deepcopy(saved["fields"]))
                self.of_outputs |= dict.fromkeys(saved["outputs"], encoder) if saved else {}

    def _inputs(self) -> list[str]:
        return [name for name in self.encoders if name[0] == "x"]

    def _is_open(self, name: str, raw: Any) -> bool:
        return not self.encoders.get(name) and (is_text(raw) or (self.is_on and name not in self.encoders))

    def _for_input(self, name: str, raw: Any, module: nn.Module, are_features: bool) -> Encoder | None:
        """Whole numbers may be ids or lengths, so they stay as they are unless they are known to be features."""
        if name in self._surveyed:
            return TableEncoder(self._surveyed[name], list(self._surveyed[name]))
        if name == "x['labels']" or not (_is_array(raw) or name == "x"):
            return None
        is_table = is_raw_table(raw)
        values = None if is_table else numbers_of(name, raw)
        if are_features:
            return TableEncoder(self.declared or {}) if values is None else Scaler(feature_axis(module, values.shape))
        if has_embedding(module) and (_are_integers(raw) if is_table else _is_whole(values)):
            return None
        if has_embedding(module) and name == "x" and (values is None or values.ndim < 3):
            raise ValueError(
                "The module has an embedding, whose ids preprocess would standardize with the rest of x. Pass them as "
                "an integer input of their own, as in ((ids, features), y)."
            )
        if values is None or (self.declared and values.ndim == 2 and name == "x" and not is_sparse(values)):
            return TableEncoder(self.declared or {})
        if name != "x" and not is_sparse(values) and (_is_whole(values) or _is_mask(values)):
            return None
        return Scaler(feature_axis(module, tuple(values.shape)))

    def _for_target(self, name: str, raw: Any, use: TargetUse) -> Encoder | None:
        if is_text(raw):
            return None if use.are_values else LabelEncoder()
        if not use.can_scale:
            return None
        shape = numbers_of(name, raw).shape
        return Scaler(-1 if len(shape) == 2 and shape[1] > 1 else None, True, use.ignore_index)

    def check_declared(self) -> None:
        columns = [key for each in self.encoders.values() if isinstance(each, TableEncoder) for key in each.columns]
        if unknown := [name for name in self.declared or () if name not in columns]:
            found = f"the columns are {abridged(columns)}" if columns else "x is not a table"
            raise ValueError(f"preprocess names the column {unknown[0]!r}, but {found}.")


def _is_array(raw: Any) -> bool:
    return isinstance(raw, Tensor | np.ndarray | list) or is_frame(raw) or is_sparse(raw)


def _may_be_features(name: str, raw: Any) -> bool:
    return name != "x['labels']" and _is_array(raw) and not _is_mask(numbers_of(name, raw))


def _are_integers(table: Any) -> bool:
    return is_frame(table) and wrapped(table).to_numpy().dtype.kind in "iu"


def _is_whole(values: Any) -> bool:
    """Whether the dtype is an integer or boolean one. Images of bytes do not count."""
    dtype = str(values.dtype).removeprefix("torch.")
    return dtype.startswith(("int", "uint", "bool")) and not (dtype == "uint8" and values.ndim > 2)


def _is_mask(values: Any) -> bool:
    marks = torch.tensor([0, 1, -torch.inf], dtype=torch.float64)
    return all(torch.isin(piece.cpu(), marks).all() for _, piece in column_of(values, torch.float64).scan())
