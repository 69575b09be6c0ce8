"""Keeping values as they are now, for the rows of a sweep that are made after its cell has ended."""

import copy
import functools
import itertools
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import date, time, timedelta
from enum import Enum
from pathlib import PurePath
from types import NoneType
from typing import Any
from uuid import UUID

import numpy as np

from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.values.third_party_types import is_from
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.images import Image
from mlx_notebook.sweeps.inputs.values import as_cell

MAX_ROWS = 5_000_000
ROWS_READ_TOGETHER = 256
_CONTAINERS = (list, tuple, set, frozenset, dict)
_CONSTANT = (str, bytes, numbers.Number, NoneType, date, time, timedelta, UUID, PurePath, Enum, range, Reply, Image)
_MISSING_OR_SCALAR = {"NAType", "Period", "Interval", "bool", "datetime64"}  # pandas' and NumPy's


class NotPlain(Exception):
    """The value is code or an object, whose later state no copy can be trusted to hold."""


def frozen(value: Any) -> Any:
    """A copy that no later cell can change. Raises NotPlain."""
    if (kind := type(value)) in _CONTAINERS:
        items = value.values() if kind is dict else value
        if all(map(_is_constant, set(map(type, items)))):
            return copy.copy(value)
        return dict(zip(value, map(frozen, items), strict=True)) if kind is dict else kind(map(frozen, items))
    if _is_constant(kind) or is_from(value, "datasets", "Dataset", "Column"):
        return value
    if is_from(value, "numpy", "ndarray"):
        return np.frompyfunc(frozen, 1, 1)(value) if value.dtype == object else value.copy()
    if is_from(value, "pandas", "DataFrame", "Series"):
        return _frozen_pandas(value)
    if is_from(value, "polars", "DataFrame", "Series"):
        return value.clone()
    raise NotPlain


@dataclass(frozen=True)
class Items:
    """The values of a list or the rows of a table, as they were when the sweep began."""

    size: int
    at: Callable[[int], Any]
    columns: list[Any] | None = None  # None unless its items are rows
    not_plain: frozenset[Any] = frozenset()  # the columns that hold code or objects; None stands for a list's values


def values_of(values: Any, what: str) -> Items:
    """The items of anything that can be swept. Raises ChatError for anything else."""
    if table := _library_table(values, what):
        return table
    if is_from(values, "pandas", "Series") or is_from(values, "polars", "Series"):
        values = values.to_list()
    if type(values) is range or is_from(values, "datasets", "Column") or _is_numeric_array(values):
        kept = values[: MAX_ROWS + 1] if type(values) is range else frozen(values)  # `len` overflows on a long range.
        return Items(_checked(len(kept), what), lambda at: as_cell(kept[at]))
    cells, is_plain = _column(_listed(values, what))
    return Items(len(cells), lambda at: as_cell(cells[at]), not_plain=frozenset([] if is_plain else [None]))


def rows_of(table: Any, what: str) -> Items | None:
    """The rows of a table or of a list of dicts. None if its items are not rows."""
    if rows := _library_table(table, what):
        return rows
    records = [] if isinstance(table, Mapping) else _listed(table, what)
    if not records or not all(issubclass(kind, Mapping) for kind in set(map(type, records))):
        return None
    # A list for each column takes far less room than a copy of each dict.
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    columns = {name: _column([record.get(name) for record in records]) for name in names}
    not_plain = frozenset(name for name, (_, is_plain) in columns.items() if not is_plain)
    return Items(
        len(records), lambda at: {name: as_cell(cells[at]) for name, (cells, _) in columns.items()}, [*names], not_plain
    )


def _library_table(table: Any, what: str) -> Items | None:
    if is_from(table, "pandas", "DataFrame"):
        return _pandas_rows(table, what)
    if is_from(table, "polars", "DataFrame"):
        frame = table.clone()
        objects = frozenset(name for name, dtype in frame.schema.items() if str(dtype) == "Object")
        return Items(_checked(len(frame), what), lambda at: _cells(frame.row(at, named=True)), frame.columns, objects)
    if is_from(table, "datasets", "Dataset"):
        dataset = copy.copy(table)  # Its data never changes, but `set_format` would change how it is read.
        size = _checked(len(dataset), what)
        return Items(size, functools.partial(_dataset_row, dataset), list(_dataset_row(dataset, 0)))
    if is_from(table, "polars", "LazyFrame"):
        raise ChatError(f"{what} is a LazyFrame, which has no rows yet. Call its collect().")
    if is_from(table, "datasets", "DatasetDict"):
        raise ChatError(f"{what} has the splits {', '.join(table)}. Choose one, as in dataset[{next(iter(table))!r}].")
    return None


def _dataset_row(dataset: Any, at: int) -> dict[Any, Any]:
    try:
        return _cells(dataset[at])
    except OSError:  # It has an image that cannot be decoded. Left as bytes, that fails only the rows that send it.
        return _cells(dataset.with_format("arrow")[at].to_pylist()[0])


def _pandas_rows(table: Any, what: str) -> Items:
    if not table.columns.is_unique:
        raise ChatError(f"{what} has two columns of one name. Rename one.")
    size, frame = _checked(len(table) if table.shape[1] else 0, what), _pandas_copy(table)
    objects = {name: _column(column.tolist()) for name, column in frame.items() if column.dtype == object}

    @functools.lru_cache(maxsize=4)
    def records(start: int) -> list[dict[Any, Any]]:
        return list(frame.iloc[start : start + ROWS_READ_TOGETHER].to_dict("records"))

    def row(at: int) -> dict[Any, Any]:
        record = records(at - at % ROWS_READ_TOGETHER)[at % ROWS_READ_TOGETHER]
        return _cells(record | {name: cells[at] for name, (cells, _) in objects.items()})

    not_plain = frozenset(name for name, (_, is_plain) in objects.items() if not is_plain)
    return Items(size, row, frame.columns.tolist(), not_plain)


def _frozen_pandas(table: Any) -> Any:
    """A copy of a table shares the lists and dicts in its cells, so those are copied too."""
    table = _pandas_copy(table)
    if table.ndim == 1:
        return (
            type(table)(frozen(table.to_numpy()), table.index, object, table.name) if table.dtype == object else table
        )
    for at in np.flatnonzero(table.dtypes == "object"):
        table.isetitem(at, _frozen_pandas(table.iloc[:, at]))
    return table


def _pandas_copy(table: Any) -> Any:
    # From version 3, pandas copies a column only when one side changes it.
    return table.copy(deep=sys.modules["pandas"].__version__.startswith("2."))


def _cells(record: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: as_cell(value) for name, value in record.items()}


def _column(cells: list[Any]) -> tuple[list[Any], bool]:
    """The cells as they are now, and whether they are plain data."""
    try:
        return frozen(cells), True
    except (NotPlain, RecursionError):
        return cells, False


def _listed(values: Any, what: str) -> list[Any]:
    if isinstance(values, set | frozenset):
        values = sorted(values, key=repr)  # A set's own order changes from one process to the next.
    elif isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise ChatError(f"{what} must be a list, a dict or a DataFrame, not {type(values).__name__}. Put it in [ ].")
    items = list(itertools.islice(values, MAX_ROWS + 1))
    _checked(len(items), what)
    return items


def _checked(size: int, what: str) -> int:
    if not size:
        raise ChatError(f"{what} is empty, so there is nothing to sweep. Give it at least one value.")
    if size > MAX_ROWS:
        raise ChatError(f"{what} has more than {MAX_ROWS:,} values, the limit for a sweep. Split it.")
    return size


def _is_numeric_array(value: Any) -> bool:
    return bool(is_from(value, "numpy", "ndarray") and value.ndim and not value.dtype.hasobject)


def _is_constant(kind: type) -> bool:
    """A picture counts too. Copying it would decode it, which must wait until its row is sent."""
    return issubclass(kind, _CONSTANT) or kind.__module__.startswith("PIL.") or kind.__name__ in _MISSING_OR_SCALAR
