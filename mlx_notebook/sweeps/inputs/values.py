"""The values in a sweep's inputs: made plain, and compared by content."""

import hashlib
import numbers
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any

from mlx_notebook.chat.replies.reply import Reply, feed_of
from mlx_notebook.chat.templating.values import is_missing
from mlx_notebook.chat.values.pictures import holds_picture, is_picture, read_picture
from mlx_notebook.chat.values.plain_data import as_python, fields_of
from mlx_notebook.chat.values.third_party_types import is_from
from mlx_notebook.protocol.errors import ChatError

Cells = dict[Any, Any]  # by column


class WatchedCells(dict[Any, Any]):
    """A row as a check is given it. It notes the columns that are read by name."""

    def __init__(self, cells: Cells) -> None:
        super().__init__(cells)
        self.read: set[Any] = set()

    def __getitem__(self, column: Any) -> Any:
        self.read.add(column)
        return super().__getitem__(column)

    def get(self, column: Any, default: Any = None) -> Any:
        self.read.add(column)
        return super().get(column, default)


def as_cell(value: Any) -> Any:
    """The value in Python's own types, or None for every kind of missing value."""
    if type(value) in (str, int):
        return value
    value = as_python(value)
    return None if is_missing(value) else value


def as_text(value: Any) -> str:
    """A value as a cell shows it. It never holds an object's address, which would differ on the next run."""
    if value is None:
        return ""
    if is_from(value, "PIL", "Image"):
        return f"[image, {value.width} × {value.height}]"
    if holds_picture(value) and not is_picture(value):
        return "[image]"
    if isinstance(value, list | tuple) and any(callable(item) or holds_picture(item) for item in value):
        return f"[{', '.join(map(as_text, value))}]"
    text = value.__name__ if hasattr(value, "__qualname__") else str(value)
    return f"<{type(value).__name__}>" if " at 0x" in text and not isinstance(value, str) else text


def content_key(cells: Cells) -> str:
    """A digest that is the same for equal cells, in any order of columns and in any process."""
    return hashlib.sha256(_spelled(cells).encode(errors="backslashreplace")).hexdigest()[:16]


def _spelled(value: Any) -> str:
    if type(value) in (str, int):
        return repr(value)
    if type(value) is dict:
        return f"{{{','.join(sorted(repr(f'{key}:{_spelled(item)}') for key, item in value.items()))}}}"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # One missing value makes pandas hold a column of integers as floats.
    if isinstance(value, numbers.Number | str | None):
        return repr(value)
    if isinstance(value, Reply):
        feed_of(value).wait()
        return repr(value.partial_text)  # Unlike `text`, this does not raise for a reply that failed.
    if is_picture(value):
        with suppress(ChatError):  # The row that sends it will fail, and say why.
            return read_picture(value).digest
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, Set):
        return f"{{{','.join(sorted(map(_spelled, value)))}}}"
    if isinstance(value, Mapping):
        return _spelled(dict(value))
    if is_from(value, "pandas", "DataFrame", "Series"):
        return str(value.to_csv())
    if is_from(value, "polars", "DataFrame"):
        return _spelled(value.to_dicts())
    fields = fields_of(value)
    return str(value) if fields is None else _spelled(fields)
