"""Which names a template, an expression or a function uses, read from its source and without running it."""

import functools
import inspect
import re
from collections.abc import Mapping
from types import CodeType
from typing import Any

from mlx_notebook.chat.templating.render import names_in

_ROW_CELL = re.compile(r"""\brow\s*(?:(?:\[|\.get\()\s*(?:(["'])(?P<quoted>.*?)\1|(?P<number>\d+))|\.(?P<name>\w+))""")
_WHOLE_ROW = re.compile(r"\brow\b(?!\s*[\[.])|\brow\.(items|values)\b")
_BRACED = re.compile(r"\{\{(.*?)\}\}|\{%(.*?)%\}|(?<![\w{}$^\\])\{([^\W\d]\w*)\}(?!\})")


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
    """The names and texts in a function's own code, or in the arguments that a `partial` binds."""
    if isinstance(function, functools.partial):
        bound = (*function.args, *function.keywords.values())
        return in_function(function.func) | {value for value in bound if isinstance(value, str)}
    if callable(function) and not inspect.isroutine(function):
        function = type(function).__call__
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isroutine(function) else None
    return _in_code_alone(code) if code else set()


def left_in_braces(text: str, names: Mapping[str, Any]) -> set[str]:
    """Those of `names` that rendered text still holds as `{{ name }}` or `{name}`."""
    words = (word for tag in _BRACED.finditer(text) for word in re.findall(r"(?<![\w.])\w+", tag[tag.lastindex or 0]))
    found = {word for word in words if word in names}
    return found - {"row"} or found  # In row["text"], it is the column that is worth naming.


def _in_code_alone(code: CodeType) -> set[Any]:
    inner = (_in_code_alone(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}.union(*inner)
