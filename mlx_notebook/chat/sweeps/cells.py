"""The values in a sweep's inputs: made plain, and compared by content."""

import dataclasses
import hashlib
import numbers
from collections.abc import Mapping, Set
from typing import Any

from mlx_notebook.chat.reply import Reply, feed_of
from mlx_notebook.chat.templating.values import is_missing
from mlx_notebook.chat.third_party_types import is_from

Cells = dict[Any, Any]  # by column
_SCALARS = (str, int, float, bool, type(None))


def as_cell(value: Any) -> Any:
    """The value in Python's own types, or None for every kind of missing value."""
    value = as_python(value)
    return None if is_missing(value) else value


def as_python(value: Any) -> Any:
    """The value with NumPy's scalars as Python's, and arrays and polars' Series as lists, at any depth."""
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
    if value.dtype.kind in "mM":
        value = value.astype(f"{value.dtype.kind}8[us]")  # Nanoseconds would come out as bare integers.
    return as_python(value.tolist()) if value.dtype.kind == "O" else value.tolist()


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a pydantic or dataclass instance, or None for any other value."""
    if is_from(value, "pydantic", "BaseModel"):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def content_key(cells: Cells) -> str:
    """A digest that is the same for equal cells, in any order of columns and in any process."""
    return hashlib.sha256(_spelled(cells).encode(errors="backslashreplace")).hexdigest()[:16]


def _spelled(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # One missing value makes pandas hold a column of integers as floats.
    if isinstance(value, numbers.Number | str | None):
        return repr(value)
    if isinstance(value, Reply):
        feed_of(value).wait()
        return repr(value.partial_text)  # Unlike `text`, this does not raise for a reply that failed.
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, Set):
        return f"{{{','.join(sorted(map(_spelled, value)))}}}"
    if isinstance(value, Mapping):
        return _spelled({f"{key}:{_spelled(item)}" for key, item in value.items()})
    if is_from(value, "pandas", "DataFrame", "Series"):
        return str(value.to_csv())
    if is_from(value, "polars", "DataFrame"):
        return _spelled(value.to_dicts())
    fields = fields_of(value)
    return str(value) if fields is None else _spelled(fields)
