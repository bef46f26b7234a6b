"""What a function's bytecode loads and stores, line by line."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Literal, NamedTuple

from fitkit.accel.reasons import Place

Kind = Literal["global", "cell", "attribute", "store", "store on argument", "other", "edit", "catch"]
_LOADS: dict[str, Kind] = {"LOAD_GLOBAL": "global", "LOAD_NAME": "global", "LOAD_DEREF": "cell"}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL")
_UNREAD = {"LOAD_BUILD_CLASS": "defines a class", "MATCH_CLASS": "matches a class"}
_CALLS = ("PRECALL", "CALL", "CALL_FUNCTION")
_SIMPLE = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST")
_EDITS = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "INPLACE_")


class Use(NamedTuple):
    """One load or store. `path` holds the attributes that follow a name at once, as in `np.random.rand`.

    A "store on argument" sets an attribute of the first argument. An "edit" is `a[i] = b` or `a += b`.
    The name of an "other" says what it does. For `getattr` and `hasattr`, `path` holds the name if that is spelled out.
    """

    kind: Kind
    name: str
    place: Place
    path: tuple[str, ...] = ()


@lru_cache(maxsize=1024)
def _cached_uses(code: CodeType, identity: int) -> tuple[Use, ...]:
    return tuple(_uses(code, frozenset(code.co_freevars)))


def uses_of(code: CodeType) -> tuple[Use, ...]:
    """The loads and stores of this code, and of the functions and comprehensions that it defines."""
    return _cached_uses(code, id(code))  # code from two files can be equal


def _uses(code: CodeType, outer_cells: frozenset[str]) -> Iterator[Use]:
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    first_argument = code.co_varnames[0] if code.co_argcount else None
    is_rebound = any("STORE_FAST" in step.opname and first_argument in _names(step) for step in steps)
    followed = 0
    for number, step in enumerate(steps):
        place, name = Place(code, lines.get(step.offset) or 0), step.argval
        if step.opname in _LOADS and (step.opname != "LOAD_DEREF" or name in outer_cells):
            path = tuple(_following_attributes(steps, number + 1))
            followed = number + len(path)
            spelled = _spelled_name(steps[number + 1 :]) if name in ("getattr", "hasattr") and not path else ()
            yield Use(_LOADS[step.opname], name, place, path or spelled)
        elif step.opname == "IMPORT_NAME" or step.opname in _UNREAD:
            yield Use("other", _UNREAD.get(step.opname, f"imports {name}"), place)
        elif step.opname in ("PUSH_EXC_INFO", "SETUP_FINALLY") and steps[number + 1].opname != "WITH_EXCEPT_START":
            yield Use("catch", "", place)
        elif step.opname in _ATTRIBUTES and number > followed:
            yield Use("attribute", name, place)
        elif step.opname in _STORES or (step.opname in ("STORE_DEREF", "DELETE_DEREF") and name in outer_cells):
            before = _owner(steps[:number], name)
            is_on_first = "LOAD_FAST" in before.opname and _names(before)[-1] == first_argument and not is_rebound
            yield Use("store on argument" if step.opname == "STORE_ATTR" and is_on_first else "store", str(name), place)
        elif step.opname.startswith(_EDITS) or (step.opname == "BINARY_OP" and step.argrepr.endswith("=")):
            yield Use("edit", "", place)
        elif step.opname == "LOAD_CONST" and isinstance(name, CodeType):
            for use in _uses(name, outer_cells & frozenset(name.co_freevars)):
                yield use._replace(kind="store") if use.kind == "store on argument" else use


def _following_attributes(steps: list[dis.Instruction], first: int) -> Iterator[str]:
    for step in steps[first:]:
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD") or step.is_jump_target:  # as after `(a if b else c).d`
            return
        yield step.argval


def _owner(steps: list[dis.Instruction], attribute: str) -> dis.Instruction:
    """The step that gave the object whose attribute is stored next. In `a.b += c`, it comes before the load of `b`."""
    if steps[-1].opname in ("SWAP", "ROT_TWO"):
        for place in range(len(steps) - 1, 1, -1):
            if steps[place].argval == attribute and steps[place - 1].opname in ("COPY", "DUP_TOP"):
                return steps[place - 2]
    return steps[-1]


def _spelled_name(steps: list[dis.Instruction]) -> tuple[str, ...]:
    """The text in `getattr(a.b, "text")` or `getattr(a.b, "text", c)`, given the steps that follow `getattr`."""
    steps = [step for step in steps[:12] if step.opname not in ("PUSH_NULL", "LOAD_ATTR")]
    for count in (2, 3):
        arguments, call = steps[:count], steps[count : count + 1]
        is_simple = all(step.opname in _SIMPLE and not step.is_jump_target for step in arguments)
        if (
            is_simple
            and call
            and call[0].opname in _CALLS
            and call[0].arg == count
            and arguments[1].opname == "LOAD_CONST"
        ):
            return (str(arguments[1].argval),)
    return ()


def _names(step: dis.Instruction) -> tuple[object, ...]:
    """Newer Pythons load two variables in one instruction."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def strings_in(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from strings_in(constant)
        else:
            items = constant if isinstance(constant, tuple | frozenset) else [constant]
            yield from (item for item in items if isinstance(item, str))
