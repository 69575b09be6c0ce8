"""Which names a template, an expression or a function uses, read from its source and without running it."""

import dis
import functools
import inspect
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

from mlx_notebook.chat.templating.render import SINGLE_BRACES, names_in

_ROW_CELL = re.compile(r"""\brow\s*(?:(?:\[|\.get\()\s*(?:(["'])(?P<quoted>.*?)\1|(?P<number>\d+))|\.(?P<name>\w+))""")
_WHOLE_ROW = re.compile(r"\brow\b(?!\s*[\[.])|\brow\.(items|values)\b")
_BRACED = re.compile(r"\{\{(.*?)\}\}|\{%(.*?)%\}|" + SINGLE_BRACES.pattern)


def in_template(source: str, columns: list[Any]) -> set[Any]:
    """Its variables, and the columns that it reaches through `row`."""
    names: set[Any] = names_in(source)
    if "row" in names:
        names |= {
            int(cell["number"]) if cell["number"] else cell[cell.lastgroup or 0] for cell in _ROW_CELL.finditer(source)
        }
        if any(_WHOLE_ROW.search(tag[1] or tag[2] or "") for tag in _BRACED.finditer(source)):
            names.update(columns)
    return names


def in_code(code: CodeType, variables: Mapping[str, Any]) -> set[Any]:
    """The names and texts in compiled code, and in the functions among `variables` that it names."""
    names = _in_code_alone(code)
    return names.union(*(in_function(variables[name]) for name in names if name in variables))


def in_function(function: Any) -> set[Any]:
    """The names and texts in a function and in its helpers at any depth, and the texts that a `partial` binds.

    A helper is a function that it closes over, or one of its own module that it names. Libraries are not read,
    since their code mentions nearly every name that matters.
    """
    names: set[Any] = set()
    unread, seen = [function], set()
    while unread:
        function = unread.pop()
        if isinstance(function, functools.partial):
            names |= {value for value in (*function.args, *function.keywords.values()) if isinstance(value, str)}
            unread.append(function.func)
        elif callable(function):
            function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
            if (code := getattr(function, "__code__", None)) and function not in seen:
                seen.add(function)
                own = _in_code_alone(code)
                names |= own
                unread += _helpers(function, own)
    return names


def _helpers(function: Any, names: Iterable[str]) -> list[Any]:
    named = (function.__globals__.get(name) for name in names)
    found = [each for each in named if inspect.isfunction(each) and each.__module__ == function.__module__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has not been assigned yet.
            found += filter(inspect.isfunction, [cell.cell_contents])
    return found


def left_in_braces(text: str, names: Mapping[str, Any]) -> set[str]:
    """Those of `names` that rendered text still holds as `{{ name }}` or `{name}`."""
    words = (word for tag in _BRACED.finditer(text) for word in re.findall(r"(?<![\w.])\w+", tag[tag.lastindex or 0]))
    found = {word for word in words if word in names}
    return found - {"row"} or found  # In row["text"], it is the column that is worth naming.


def _in_code_alone(code: CodeType) -> set[Any]:
    """An `assert` counts as a mention of AssertionError."""
    inner = [_in_code_alone(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    # Python 3.14 loads that class as a constant, and earlier versions have an instruction for it.
    if any(op.opname == "LOAD_ASSERTION_ERROR" or op.argrepr == "AssertionError" for op in dis.get_instructions(code)):
        inner.append({"AssertionError"})
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}.union(*inner)
