"""What a Python value means in a prompt or a flag: its data, whole, and never a summary of the object."""

import inspect
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from enum import Enum
from typing import Any

import jinja2

from mlx_notebook.chat.pictures import is_picture
from mlx_notebook.chat.plain_data import as_python, fields_of
from mlx_notebook.chat.reply import Reply
from mlx_notebook.chat.templating import budget
from mlx_notebook.chat.templating.pictured import Pictured, placeholder
from mlx_notebook.chat.third_party_types import is_from
from mlx_notebook.protocol.messages import MAX_PROMPT_CHARACTERS

_PLAIN = {type(None), str, int, float, bool, bytes}
SAMPLE_ROWS = 1_000
CONTAINER_STEPS = 10  # Reading a container takes about as long as reading this many plain items.


class NotData(Exception):
    """A value that has no text to give a model. The message completes a sentence about it."""

    def __init__(self, value: Any, problem: str) -> None:
        super().__init__(problem)
        self.value = value


def as_data(value: Any) -> Any:
    """The value in a form whose `str` is all of its data. Raises NotData if it has none."""
    if type(value) in _PLAIN:
        return value
    if type(value) in (list, tuple, dict):
        return _container(value)
    if isinstance(value, jinja2.Undefined):
        return str(value)  # This raises, and names what is undefined.
    if isinstance(value, Reply):
        return value.text
    if is_picture(value) or isinstance(value, Pictured):
        if (text := placeholder(value)) is None:
            raise NotData(value, "is an image, which can go only in a user's message. Move it there")
        return text
    if _is_table_with_pictures(value):
        raise NotData(value, "has images among its cells, and is sent as text. Choose one column, or sweep its rows")
    if is_from(value, "pandas", "DataFrame", "Series"):
        is_plain_index = value.index.name is None and list(value.index) == list(range(len(value)))
        has_header = value.ndim == 2 or value.name is not None
        return value.to_csv(index=not is_plain_index, header=has_header, lineterminator="\n").removesuffix("\n")
    if is_from(value, "polars", "DataFrame", "Series"):
        return (value.to_frame() if hasattr(value, "to_frame") else value).write_csv().removesuffix("\n")
    if is_from(value, "numpy", "floating"):
        return float(str(value))  # Its own text is the short one: 0.1 in float32, and not 0.10000000149.
    if is_from(value, "numpy", "datetime64", "timedelta64"):
        return str(value)
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        raise NotData(value, _why_code_is_not_data(value))
    if (listed := _as_list(value)) is not value:
        return as_data(listed)
    if isinstance(value, str | bytes | bytearray | Enum):
        return value
    return _container(value)


def as_output(value: Any) -> str:
    """The text of a `{{ value }}`. Raises ChatError if there is too much of it for a prompt."""
    if type(value) is not str:
        if type(value) not in (int, float):
            _check_first_rows(value)
        value = "".join(map(as_data, pictures)) if (pictures := _only_pictures(value)) else str(as_data(value))
    budget.write(len(value))
    return value


def _only_pictures(value: Any) -> list[Any]:
    """The items of a list, an array or a column that has nothing but pictures. Axes of one figure count once."""
    if type(value) in (list, tuple) or _is_column(value):
        items = value
    elif is_from(value, "numpy", "ndarray") and value.dtype == object:
        items = value.ravel()
    else:
        return []
    if not all(map(is_picture, items)):
        return []
    figures = {id(getattr(item, "figure", item)): item for item in items}
    return list(figures.values() if all(hasattr(item, "figure") for item in items) else items)


def _is_column(value: Any) -> bool:
    return is_from(value, "pandas", "Series") or is_from(value, "polars", "Series")


def _is_table_with_pictures(value: Any) -> bool:
    if is_from(value, "pandas", "DataFrame"):
        columns = [column for _, column in value.items()]
    else:
        columns = value.get_columns() if is_from(value, "polars", "DataFrame") else [value] * _is_column(value)
    one_of_each_type = {type(cell): cell for each in columns if str(each.dtype).lower() == "object" for cell in each}
    return any(map(is_picture, one_of_each_type.values()))


def _check_first_rows(value: Any) -> None:
    """Refuse a table or an array whose first rows already fill a prompt, without writing out the rest."""
    is_table = is_from(value, "pandas", "DataFrame", "Series") or is_from(value, "polars", "DataFrame", "Series")
    if not (is_table or (is_from(value, "numpy", "ndarray") and value.ndim)):
        return
    # Each cell takes at least one character.
    budget.check_length(math.prod(value.shape))
    if len(value) > 10 * SAMPLE_ROWS:

        def length(rows: int) -> int:
            return len(str(as_data(value.head(rows) if is_table else value[:rows])))

        rows_that_overflow = int(1.1 * MAX_PROMPT_CHARACTERS / length(SAMPLE_ROWS) * SAMPLE_ROWS)
        if rows_that_overflow < len(value):
            budget.check_length(length(rows_that_overflow))


def as_items(value: Any) -> list[Any]:
    """The values that this gives a repeatable flag: a collection's items, or else the value alone."""
    if is_from(value, "pandas", "DataFrame") or is_from(value, "polars", "DataFrame"):
        raise NotData(value, "is a whole table. Choose a column")
    value_given, value = value, _as_list(value)
    if isinstance(value, Set):
        value = sorted(value, key=repr)
    is_many = isinstance(value, Collection | Iterator) and not isinstance(value, str | bytes)
    items = list(budget.counted(value)) if is_many else [value]
    if any(map(is_missing, items)):
        raise NotData(value_given, "has a missing value among its items. Drop that first")
    if any(isinstance(item, list) for item in items):
        raise NotData(value_given, "has lists for items. Choose one column of it")
    return items


def is_missing(value: Any) -> bool:
    is_nan = (isinstance(value, float) or is_from(value, "numpy", "floating")) and math.isnan(value)
    is_nan = is_nan or (is_from(value, "numpy", "datetime64") and value != value)
    return value is None or is_nan or is_from(value, "pandas", "NAType", "NaTType")


def _as_list(value: Any) -> Any:
    """Any library's array as Python's own lists, since arrays print with their middle left out."""
    if is_from(value, "numpy", "ndarray", "generic"):
        return as_python(value)
    for name in ("tolist", "to_list", "to_pylist"):
        if inspect.isroutine(getattr(type(value), name, None)):
            return getattr(value, name)()
    return value


def _container(value: Any) -> Any:
    """A container with its contents whole. It keeps its own look if none of them needed changing."""
    if isinstance(value, range):
        return list(budget.counted(value))
    if isinstance(value, set | frozenset):
        return _SortedSet(sorted(_contents(value), key=repr))
    fields = None if type(value) in (list, tuple) else _fields(value)
    if fields is not None:
        whole = dict(zip(fields, _contents(fields.values()), strict=True))
        is_unchanged = all(whole[key] is item for key, item in fields.items())
        return value if is_unchanged and not _is_summary(value) else whole
    if isinstance(value, Sequence) or type(value).__name__ in ("dict_keys", "dict_values", "dict_items"):
        items = _contents(value)
        is_unchanged = isinstance(value, Sequence) and all(a is b for a, b in zip(items, value, strict=True))
        if is_unchanged and not _is_summary(value):
            return value
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, Iterator):
        raise NotData(value, "is an iterator, which can be read only once. Make it a list")
    has_own_text = type(value).__str__ is not object.__str__
    is_picture_or_plan = is_from(value, "matplotlib", "Artist") or is_from(value, "polars", "LazyFrame")
    if is_picture_or_plan or _is_summary(value) or (hasattr(value, "__len__") and not has_own_text):
        raise NotData(value, "prints as a description of itself, not as its data. Convert it to text or a list")
    return value


def _contents(items: Collection[Any]) -> list[Any]:
    """Each item's data, paid for, since a small list can hold one long text or another list many times over."""
    budget.spend(CONTAINER_STEPS + len(items))
    contents = list(map(as_data, items))
    budget.write(sum([len(item) for item in contents if type(item) is str]))
    return contents


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    # A class that writes its own `__str__` has chosen how it reads in a prompt.
    method = type(value).__str__
    is_standard = method is object.__str__ or getattr(method, "__module__", "").startswith("pydantic")
    return fields_of(value, hidden=False) if is_standard else None


def _is_summary(value: Any) -> bool:
    """Whether it prints in Python's style for an object that cannot be shown, as in <Thing at 0x7f3a>."""
    if type(value) in (list, tuple, dict) or type(value).__str__ is not object.__str__:
        return False
    return re.fullmatch(r"<.*>", repr(value), re.DOTALL) is not None


def _why_code_is_not_data(value: Any) -> str:
    if inspect.isroutine(value):
        name = value.__name__
        return f'is a function, not data. Call it, as {name}(), or for a column of that name write row["{name}"]'
    return "is code, not data. Use a value in its place"


class _SortedSet(list[Any]):
    """Prints as a set does, but in an order that is the same in every process."""

    def __repr__(self) -> str:
        return f"{{{super().__repr__()[1:-1]}}}" if self else "set()"
