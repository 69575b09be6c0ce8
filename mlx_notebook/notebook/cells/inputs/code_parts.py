"""What a function, a class or a module consists of. Line numbers and comments are no part of it."""

import dataclasses
import dis
import functools
import types
from typing import Any

from mlx_notebook.chat.values.third_party_types import is_from
from mlx_notebook.chat.values.user_code import globals_read, is_library

_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.CodeType: ("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_argcount"),
    functools.partial: ("func", "args", "keywords", "__dict__"),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_CONSTANT = (types.FunctionType, type, str, bytes, int, float, tuple, frozenset)
# Python and libraries keep much under other names with underscores, such as caches and line numbers.
_SPECIAL_NAMES = {"__doc__", "__annotations__", "__dataclass_fields__", "__pydantic_fields__"}


def of(value: Any) -> list[Any] | None:
    """Its parts, or None if it is not code. A library's code counts only by its name."""
    kind = type(value)
    if kind in _WRAPPERS:
        return [getattr(value, name) for name in _WRAPPERS[kind]]
    if kind is types.FunctionType:
        described = [value.__name__, value.__doc__, value.__dict__.get("__wrapped__")]
        if is_library(value.__globals__.get("__name__")):
            return [*described, value.__module__]
        closure = [each.cell_contents for each in value.__closure__ or () if each != types.CellType()]
        signature = [value.__defaults__, value.__kwdefaults__, value.__annotations__]
        return [*described, *signature, value.__code__, closure, _of_its_module(value)]
    if kind is types.BuiltinFunctionType:
        return [value.__qualname__, value.__self__]
    if issubclass(kind, type):
        if is_library(value.__module__):
            return [value.__module__, value.__qualname__]
        return [value.__name__, value.__bases__, _members(value)]
    if kind is types.ModuleType:
        return [value.__name__, None if is_library(value.__name__) else _members(value)]
    return None


def _of_its_module(function: types.FunctionType) -> dict[str, Any]:
    """The helpers and constants that an imported function names. The notebook's own are inputs in their own right."""
    if (module := function.__globals__).get("__name__") == "__main__":
        return {}
    assigned = {each.argval for each in dis.get_instructions(function) if each.opname == "STORE_GLOBAL"}
    names = sorted((globals_read(function.__code__) & module.keys()) - assigned)
    return {name: module[name] for name in names if issubclass(type(module[name]), _CONSTANT)}


def describes_a_field(value: Any) -> bool:
    return type(value) is dataclasses.Field or is_from(value, "pydantic", "FieldInfo")


def _members(owner: Any) -> dict[str, Any]:
    return {
        name: member
        for name, member in vars(owner).items()
        if not name.startswith("__") or name in _SPECIAL_NAMES or type(member) is types.FunctionType
    }
