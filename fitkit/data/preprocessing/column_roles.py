"""Whether a column that was not declared holds numbers or categories, or is one that a network cannot use."""

import re
from typing import Literal, TypeAlias

import numpy as np

from fitkit.data.preprocessing.fields import Field

Role: TypeAlias = Literal["number", "category", "drop"]
ROLES = ("number", "category", "drop")
FEW_VALUES = 20
FEWEST_ROWS_OF_IDS = 30  # in fewer, ages or prices may all differ by chance
_ID_NAME = re.compile(r"(?i:(^|[\W_])(p?id|uuid|index|rownames)$|^id[\W_]|^unnamed: \d+$)|[a-z]I[dD]$")
_AMOUNT = re.compile(r"\s*[-+]?[$€£¥]? ?\d[\d,. ]*[%$€£¥]?\s*")


def role_of(name: str, field: Field) -> Role:
    if field.kind == "date":
        first = "" if _can_be_numbers(field) else ", once you have parsed it, as pandas.to_datetime does"
        _refuse(name, field, "holds dates or times", "number", f"take it as a point in time{first}")
    if field.kind == "number":
        if _are_ids(name, field):
            _refuse(name, field, "looks like an id, since each row has its own whole number", "number", "keep it")
        return "number"
    if field.kind == "text" and (distinct := len(field.categories()[1])) > FEW_VALUES:
        if _can_be_numbers(field):
            _refuse(name, field, "holds numbers as text", "number", "read them as amounts (or 'category' for codes)")
        if 2 * sum(bool(key and _AMOUNT.fullmatch(key)) for key in field.categories()[1]) > distinct:
            effect = "read them as codes. If they are amounts, convert them to numbers first"
            _refuse(name, field, "holds numbers as text, some with signs or words", "category", effect)
        if distinct > len(field) / 2:
            found = f"looks like free text or an id, with {distinct:,} different values in {len(field):,} rows"
            _refuse(name, field, found, "category", "keep its commonest values")
    return "category"


def _are_ids(name: str, field: Field) -> bool:
    if len(field) < FEWEST_ROWS_OF_IDS:
        return False
    values = field.numbers()
    is_suspect = _ID_NAME.search(name) or np.ptp(values) < 2 * len(values)
    first = values[:1000]  # nearly every column shows a repeat or a fraction early
    return bool(is_suspect) and all((part == part.round()).all() and _all_differ(part) for part in (first, values))


def _all_differ(values: np.ndarray[tuple[int, ...], np.dtype[np.float64]]) -> bool:
    return len(np.unique(values)) == len(values)


def _can_be_numbers(field: Field) -> bool:
    try:
        field.numbers()
    except ValueError:
        return False
    return True


def _refuse(name: str, field: Field, finding: str, role: Role, effect: str) -> None:
    raise ValueError(
        f"{field.title} {finding}. Use Model(net, preprocess={{{name!r}: 'drop'}}) to leave it out, "
        f"or {role!r} in place of 'drop' to {effect}."
    )
