"""Other libraries' values as Python's own, for prompts, sweeps and comparisons with a reply."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time
from enum import Enum
from types import SimpleNamespace
from typing import Any

from mlx_notebook.chat.values.third_party_types import is_from

_SCALARS = (str, int, float, bool, type(None))


def as_python(value: Any) -> Any:
    """The value with NumPy's scalars as Python's, and arrays and polars' Series as lists, at any depth.

    A `datetime64` stays as it is, because no Python type has its units or prints as it does.
    """
    if type(value) in _SCALARS:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(as_python, value))
    if type(value) is dict:
        return {key: as_python(item) for key, item in value.items()}
    if is_from(value, "polars", "Series"):
        return value.to_list()
    if not is_from(value, "numpy", "generic", "ndarray"):
        return value
    if value.dtype.kind == "M":
        return list(map(as_python, value)) if value.ndim else value[()]
    if value.dtype.kind == "m":
        value = value.astype("m8[us]")  # Nanoseconds would come out as bare integers.
    return as_python(value.tolist()) if value.dtype.kind == "O" else value.tolist()


def fields_of(value: Any, hidden: bool = True) -> dict[str, Any] | None:
    """The fields of a pydantic, dataclass, attrs or SimpleNamespace instance, or None for any other value.

    `hidden` includes those that the class leaves out of its `repr`, or that pydantic excludes.
    """
    if is_from(value, "pydantic", "BaseModel"):
        excluded = {name for name, field in type(value).model_fields.items() if field.exclude}
        return dict(value) if hidden else {name: item for name, item in value.__repr_args__() if name not in excluded}
    kind: Any = type(value)
    declared = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else getattr(kind, "__attrs_attrs__", None)
    if declared is not None:
        return {field.name: getattr(value, field.name) for field in declared if hidden or field.repr}
    return dict(vars(value)) if isinstance(value, SimpleNamespace) else None


def is_same_data(parsed: Any, expected: Any) -> bool:
    """Whether a parsed reply holds what was expected, given that JSON has no tuples, dates, enums or classes."""
    parsed, expected = _unwrapped(parsed), _unwrapped(expected)
    if isinstance(parsed, Mapping) or isinstance(expected, Mapping):
        ours, theirs = (side if isinstance(side, Mapping) else fields_of(side) for side in (parsed, expected))
        if ours is None or theirs is None or ours.keys() != theirs.keys():
            return False
        return all(is_same_data(item, theirs[key]) for key, item in ours.items())
    if isinstance(parsed, list | tuple) and isinstance(expected, list | tuple):
        return len(parsed) == len(expected) and all(map(is_same_data, parsed, expected))
    if isinstance(parsed, str) and isinstance(expected, date | time):
        with suppress(ValueError):
            parsed = type(expected).fromisoformat(parsed)
    return bool(parsed == expected)


def _unwrapped(value: Any) -> Any:
    value = value.root if is_from(value, "pydantic", "RootModel") else value
    return as_python(value.value if isinstance(value, Enum) else value)
