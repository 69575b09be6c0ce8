"""The Python expressions that some flags take."""

import functools
import re
from collections import ChainMap
from collections.abc import Mapping
from types import CodeType
from typing import Any

from mlx_notebook.chat.templating.render import unknown_name
from mlx_notebook.chat.values.lookups import note_names
from mlx_notebook.chat.values.user_code import globals_read
from mlx_notebook.protocol.errors import ChatError, one_line

Variables = Mapping[str, Any]


@functools.lru_cache(maxsize=64)
def compile_expression(source: str, flag: str, compiler_flags: int = 0) -> CodeType:
    try:
        code: CodeType = compile(source.strip(), flag, "eval", compiler_flags)
        return code
    except (SyntaxError, ValueError) as error:
        problem = error.msg if isinstance(error, SyntaxError) else error
        raise ChatError(f"{flag} takes a Python expression, and {source!r} is not one ({problem}).") from None


def evaluate(source: str, variables: Variables, flag: str) -> Any:
    code = compile_expression(source, flag)
    # pandas' `query` reads a variable that its text names after an @.
    note_names(source, globals_read(code).union(re.findall(r"@(\w+)", source)), flag)
    return evaluate_code(code, variables, flag)


def _flattened(variables: Variables) -> dict[str, Any]:
    """A sweep does this for every row, and `dict` would look up each of a ChainMap's names in Python."""
    flat: dict[str, Any] = {}
    for layer in reversed(variables.maps) if isinstance(variables, ChainMap) else [variables]:
        flat.update(layer)
    return flat


def evaluate_code(code: CodeType, variables: Variables, flag: str) -> Any:
    try:
        return eval(code, _flattened(variables))
    except ChatError:
        raise
    except Exception as error:
        if isinstance(error, NameError) and error.name:
            raise unknown_name(error.name, variables) from None
        raise ChatError(f"{flag} raised {type(error).__name__}: {one_line(error)}. Fix the expression.") from None
