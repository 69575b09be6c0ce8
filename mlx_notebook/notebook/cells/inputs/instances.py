"""Reading the state of an instance of the user's class, without going through any of that class's methods."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

_BUILTIN_CONTENT: Mapping[type, Callable[[Any], Any]] = {
    dict: lambda value: list(dict.items(value)),
    list: list.copy,
    tuple: lambda value: list(tuple.__iter__(value)),
    set: set.copy,
    str: str.__repr__,
    int: int.__repr__,
    float: float.__repr__,
}


def state_reader(kind: type) -> Callable[[Any], list[Any]]:
    """A function that gives an instance's attributes, and what it holds as a dict, a list or a text."""
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    # These appear only once they are read, which is no change.
    cached = {name for name, member in members.items() if type(member) is functools.cached_property}
    readers = [content for base, content in _BUILTIN_CONTENT.items() if issubclass(kind, base)]
    readers += [functools.partial(_slot, each) for each in members.values() if type(each) is types.MemberDescriptorType]

    def read(value: Any) -> list[Any]:
        attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
        if cached:
            attributes = {name: each for name, each in attributes.items() if name not in cached}
        return [attributes, *(reader(value) for reader in readers)] if readers else [attributes]

    return read


def has_hidden_state(kind: type) -> bool:
    """Whether it derives from a type that is written in C, such as a deque, whose content is not read."""
    bases = (base for base in kind.__mro__[:-1] if base not in _BUILTIN_CONTENT)
    return any(type(vars(base).get("__new__")) is types.BuiltinFunctionType for base in bases)


def _slot(slot: Any, value: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:
        return ...
