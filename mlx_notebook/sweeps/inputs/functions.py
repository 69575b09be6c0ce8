"""Keeping what a check's names mean as it is now, since the check runs while later cells do."""

import dis
from types import CodeType, FunctionType
from typing import Any

from mlx_notebook.chat.values.user_code import globals_read, is_library


class _Names(dict[str, Any]):
    """A name that is not among these is looked up in the module itself."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__({name: module[name] for name in ("__builtins__", "__name__") if name in module})
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]


def with_globals_snapshot(function: Any) -> Any:
    """A copy of the user's function, and of its helpers, for which binding a global name again changes nothing.

    If any of them sets a global, or reaches one by its name as text, the function is left as it is.
    """
    if type(function) is not FunctionType or is_library(function.__globals__.get("__name__", "")):
        return function
    module = function.__globals__
    names, waiting = _Names(module), [function]
    while waiting:
        if _sets_a_global(code := waiting.pop().__code__) or globals_read(code) & {"eval", "exec", "globals"}:
            return function
        for name in (globals_read(code) & module.keys()) - names.keys():
            is_helper = type(value := module[name]) is FunctionType and value.__globals__ is module
            names[name] = _copied(value, names) if is_helper else value
            waiting += [value] * is_helper
    return _copied(function, names)


def _copied(function: FunctionType, names: _Names) -> Any:
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
    return copy


def _sets_a_global(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return any(each.opname == "STORE_GLOBAL" for each in dis.get_instructions(code)) or any(map(_sets_a_global, inner))
