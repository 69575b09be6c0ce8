"""Taking a table apart, so that each column gets a digest of its own."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from mlx_notebook.chat.values.third_party_types import is_from
from mlx_notebook.chat.values.user_code import is_library

Split = tuple[Any, Iterable[tuple[str, Any]]]
MAX_COLUMNS = 200  # A list of dicts with more keys than this is not taken for a table.


def shape_of(value: Any, max_rows: int) -> tuple[int, int] | None:
    """The rows and columns of a DataFrame, a Series or a list of dicts. None for anything else."""
    if type(value) is list:
        if not (0 < len(value) <= max_rows and set(map(type, value)) == {dict}):
            return None
        keys = _keys(value)
        return (len(value), len(keys)) if len(keys) <= MAX_COLUMNS and set(map(type, keys)) == {str} else None
    is_table = is_from(value, "pandas", "DataFrame", "Series") or is_from(value, "polars", "DataFrame", "Series")
    return (len(value), math.prod(value.shape[1:])) if is_table and is_library(type(value).__module__) else None


def split(table: Any) -> Split:
    """What is not in any column, and each column's name and cells."""
    if type(table) is list:
        return len(table), ((key, [row.get(key, ...) for row in table]) for key in _keys(table))
    if is_from(table, "polars", "Series"):
        return [table.name, _polars_cells(table)], ()
    if is_from(table, "polars", "DataFrame"):
        return len(table), ((column.name, _polars_cells(column)) for column in table)
    index = [list(table.index.names), _pandas_cells(table.index)]
    if table.ndim == 1:
        return [index, table.name, _pandas_cells(table)], ()
    if not table.columns.is_unique:
        return [index, [(str(name), _pandas_cells(column)) for name, column in table.items()]], ()
    return index, ((str(name), _pandas_cells(column)) for name, column in table.items())


def _keys(rows: list[dict[Any, Any]]) -> list[Any]:
    return list(dict.fromkeys(itertools.chain.from_iterable(rows)))


def _pandas_cells(column: Any) -> Any:
    if is_from(column.dtype, "numpy", "dtype") and column.dtype.kind != "O":
        return column.to_numpy()
    if is_from(column, "pandas", "MultiIndex"):
        return column.tolist()
    if hasattr(column.array, "asi8"):  # Times and periods would otherwise become an object each.
        return [str(column.dtype), column.array.asi8]
    return column.to_numpy(dtype=object, na_value=None).tolist()


def _polars_cells(column: Any) -> Any:
    return [str(column.dtype), column.to_physical().to_list()] if column.dtype.is_temporal() else column.to_list()
