"""What a Python value means in a prompt or a flag: its data, whole, and never a summary of the object."""

import inspect
import itertools
import math
import numbers
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, MappingView, Sequence, Set
from decimal import Decimal
from enum import Enum
from typing import Any

import jinja2

from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.templating.length import check_length
from mlx_notebook.chat.templating.pictured import Pictured, placeholder
from mlx_notebook.chat.values.pictures import holds_picture
from mlx_notebook.chat.values.plain_data import as_python, fields_of
from mlx_notebook.chat.values.third_party_types import is_from
from mlx_notebook.protocol.messages import MAX_PROMPT_CHARACTERS

_PLAIN = {type(None), str, int, float, bool}
_PRINT_WHOLE = (list, tuple, dict, deque, Counter, OrderedDict, defaultdict, ChainMap)
SAMPLE_ROWS = 1_000


class NotData(Exception):
    """A value that has no text to give a model. The message completes a sentence about it."""

    def __init__(self, value: Any, problem: str) -> None:
        super().__init__(problem)
        self.value = value


def as_data(value: Any) -> Any:
    """The value in a form whose `str` is all of its data. Raises NotData unless it is of a kind known to have one."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, jinja2.Undefined):
        return str(value)  # This raises, and names what is undefined.
    if isinstance(value, Reply):
        return value.text
    if holds_picture(value) or isinstance(value, Pictured):
        return _image_placeholder(value)
    if isinstance(value, bytes | bytearray | memoryview):
        raise NotData(value, "is bytes that are not an image. If they are text, call their decode()")
    if is_table(value):
        return _as_csv(value)
    if is_from(value, "numpy", "floating"):
        return float(str(value))  # Its own text is the short one: 0.1 in float32, and not 0.10000000149.
    if is_from(value, "numpy", "datetime64", "timedelta64"):
        return str(value)
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        raise NotData(value, _why_code_is_not_data(value))
    if (listed := as_list(value)) is not value:
        return as_data(listed)
    if isinstance(value, str | numbers.Number | Enum) or _has_own_text(value):
        return value
    if (fields := value if isinstance(value, Mapping) else fields_of(value, hidden=False)) is not None:
        return _whole_fields(value, fields)
    if isinstance(value, Sequence | Set | MappingView):
        return _whole_items(value)
    if isinstance(value, Iterator):
        raise NotData(value, "is an iterator, which can be read only once. Make it a list")
    raise NotData(value, "prints as a description of itself, not as its data. Convert it to text or a list")


def as_output(value: Any) -> str:
    """The text of a `{{ value }}`. Raises ChatError if there is too much of it for a prompt."""
    if type(value) is not str:
        if type(value) not in (int, float):
            _check_first_rows(value)
        pictures = _only_pictures(value)
        value = "".join(map(_image_placeholder, pictures)) if pictures else str(as_data(value))
    elif holds_picture(value):
        value = _image_placeholder(value)
    return value


def _image_placeholder(value: Any) -> str:
    if (text := placeholder(value)) is None:
        raise NotData(value, "is an image, which can go only in a user's message. Move it there")
    return text


def _only_pictures(value: Any) -> list[Any]:
    """The items of a list, an array or a column that has nothing but pictures. Axes of one figure count once."""
    if (isinstance(value, Sequence) and not isinstance(value, str)) or _is_column(value):
        items = value
    elif is_from(value, "numpy", "ndarray") and value.dtype == object:
        items = value.ravel()
    else:
        return []
    if not all(map(holds_picture, items)):
        return []
    items = list(items)
    figures = {id(getattr(item, "figure", item)): item for item in items}
    return list(figures.values() if all(hasattr(item, "figure") for item in items) else items)


def _is_column(value: Any) -> bool:
    return is_from(value, "pandas", "Series") or is_from(value, "polars", "Series")


def is_table(value: Any) -> bool:
    return _is_column(value) or is_from(value, "pandas", "DataFrame") or is_from(value, "polars", "DataFrame")


def _as_csv(table: Any) -> str:
    def whole(cell: Any) -> Any:
        if holds_picture(cell):
            raise NotData(
                table, "has images among its cells, and is sent as text. Choose one column, or sweep its rows"
            )
        return None if is_missing(cell) else cell if type(cell) in _PLAIN else str(as_data(cell))

    frame = table.to_frame() if _is_column(table) else table
    if is_from(table, "polars", "DataFrame", "Series"):
        # polars writes only plain cells.
        others = [each for each in frame if each.dtype.is_nested() or str(each.dtype) in ("Object", "Binary")]
        texts = [type(each)(each.name, list(map(whole, each.to_list())), dtype=str) for each in others]
        return str(frame.with_columns(texts).write_csv()).removesuffix("\n")
    frame = frame.copy(deep=False)
    for place, dtype in enumerate(frame.dtypes):
        if str(dtype) == "object" or "binary" in str(dtype):
            frame.isetitem(place, type(frame.iloc[:, place])(map(whole, frame.iloc[:, place]), dtype=object).array)
    is_plain_index = table.index.name is None and list(table.index) == list(range(len(table)))
    has_header = table.ndim == 2 or table.name is not None
    return str(frame.to_csv(index=not is_plain_index, header=has_header, lineterminator="\n")).removesuffix("\n")


def _check_first_rows(value: Any) -> None:
    """Refuse a table or an array whose first rows already fill a prompt, without writing out the rest."""
    if not (is_table(value) or (is_from(value, "numpy", "ndarray") and value.ndim)):
        return
    # Each cell takes at least one character.
    check_length(math.prod(value.shape))
    if len(value) > 10 * SAMPLE_ROWS:

        def length(rows: int) -> int:
            return len(str(as_data(value.head(rows) if is_table(value) else value[:rows])))

        rows_that_overflow = int(1.1 * MAX_PROMPT_CHARACTERS / length(SAMPLE_ROWS) * SAMPLE_ROWS)
        if rows_that_overflow < len(value):
            check_length(length(rows_that_overflow))


def as_items(value: Any) -> list[Any]:
    """The values that this gives a repeatable flag: a collection's items, or else the value alone."""
    if is_from(value, "pandas", "DataFrame") or is_from(value, "polars", "DataFrame"):
        raise NotData(value, "is a whole table. Choose a column")
    value_given, value = value, as_list(value)
    if isinstance(value, Set):
        value = sorted(value, key=repr)
    is_many = isinstance(value, Collection | Iterator) and not isinstance(value, str | bytes)
    items = list(itertools.islice(value, MAX_PROMPT_CHARACTERS + 1)) if is_many else [value]
    check_length(len(items))
    if any(map(is_missing, items)):
        raise NotData(value_given, "has a missing value among its items. Drop that first")
    if any(isinstance(item, list) for item in items):
        raise NotData(value_given, "has lists for items. Choose one column of it")
    return items


def is_missing(value: Any) -> bool:
    is_nan = (isinstance(value, float) or is_from(value, "numpy", "floating")) and math.isnan(value)
    is_nan = is_nan or (is_from(value, "numpy", "datetime64", "timedelta64") and value != value)
    is_nan = is_nan or (isinstance(value, Decimal) and value.is_nan())
    return value is None or is_nan or is_from(value, "pandas", "NAType", "NaTType")


def as_list(value: Any) -> Any:
    """Any library's array as Python's own lists, since arrays print with their middle left out."""
    if is_from(value, "numpy", "ndarray", "generic"):
        return as_python(value)
    for name in ("tolist", "to_list", "to_pylist"):
        if inspect.isroutine(getattr(type(value), name, None)):
            return getattr(value, name)()
    return value


def _has_own_text(value: Any) -> bool:
    """Whether its class has chosen how it reads, by a `__str__` that is more than a library's summary."""
    method = type(value).__str__
    if method is object.__str__ or (
        is_from(value, "pydantic", "BaseModel") and method.__module__.startswith("pydantic")
    ):
        return False
    # A collection that prints as ClassName(...) may well leave items out, as a Hugging Face column does.
    is_summary = isinstance(value, Collection) and str(value).startswith(f"{type(value).__name__}(")
    is_drawing_or_array = is_from(value, "matplotlib", "Artist") or hasattr(type(value), "nnz")
    return not (is_summary or is_drawing_or_array or is_from(value, "polars", "LazyFrame"))


def _whole_fields(value: Any, fields: Mapping[Any, Any]) -> Any:
    whole = dict(zip(fields, _contents(fields.values()), strict=True))
    is_unchanged = all(whole[key] is item for key, item in fields.items())
    if is_from(value, "pydantic", "BaseModel") and len(whole) < len(list(value.__repr_args__())):
        return whole  # Its own text would show the fields that it excludes.
    prints_whole = type(value) in _PRINT_WHOLE if isinstance(value, Mapping) else not _prints_an_address(value)
    return value if is_unchanged and prints_whole else whole


def _whole_items(value: Any) -> Any:
    if isinstance(value, range):
        check_length(len(value[: MAX_PROMPT_CHARACTERS + 1]))  # `len` overflows on a very long range.
        return list(value)
    items = _contents(value)
    if isinstance(value, Set) and not isinstance(value, MappingView):
        return _SortedSet(sorted(items, key=repr))
    prints_whole = type(value) in _PRINT_WHOLE or (isinstance(value, tuple) and hasattr(value, "_fields"))
    if prints_whole and all(a is b for a, b in zip(items, value, strict=True)):
        return value
    return tuple(items) if isinstance(value, tuple) else items


def _contents(items: Collection[Any]) -> list[Any]:
    # A container prints its items' `repr`, which a class that has only a `__str__` leaves as an address.
    return [str(data) if _prints_an_address(data) else data for data in map(as_data, items)]


def _prints_an_address(value: Any) -> bool:
    return type(value).__repr__ is object.__repr__


def _why_code_is_not_data(value: Any) -> str:
    if inspect.isroutine(value):
        name = value.__name__
        return f'is a function, not data. Call it, as {name}(), or for a column of that name write row["{name}"]'
    return "is code, not data. Use a value in its place"


class _SortedSet(list[Any]):
    """Prints as a set does, but in an order that is the same in every process."""

    def __repr__(self) -> str:
        return f"{{{super().__repr__()[1:-1]}}}" if self else "set()"
