"""The rows of a sweep: every combination of its axes."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mlx_notebook.chat.options.resolution import checked_value
from mlx_notebook.chat.third_party_types import is_from
from mlx_notebook.protocol.errors import ChatError

MAX_ROWS = 20_000
RESULT_COLUMNS = ("reply", "value", "passed", "error", "seed", "finish_reason")
Cells = dict[Any, Any]


@dataclass(frozen=True, eq=False)
class Axis:
    name: str | None  # None for a table, whose columns are the variables
    values: list[Cells]
    labels: list[Cells]  # what the results show for each value


@dataclass(frozen=True)
class Combination:
    row: Cells
    labels: Cells
    variant: Cells  # the labels by which pass rates are compared
    variant_key: tuple[int, ...]  # their places in their axes


class Grid:
    def __init__(self, axes: list[Axis], samples: Any) -> None:
        self.samples: int = checked_value("samples", samples)
        self._axes = axes
        self.columns = [column for axis in axes for column in axis.labels[0]]
        for column in self.columns:
            if column in RESULT_COLUMNS:
                raise ChatError(f"The input {column!r} has the name of a result column. Rename it.")
            if self.columns.count(column) > 1:
                raise ChatError(f"Two inputs are named {column!r}. Rename one.")
        if (rows := math.prod(len(axis.values) for axis in axes) * self.samples) > MAX_ROWS:
            raise ChatError(f"The sweep has {rows:,} rows, and the limit is {MAX_ROWS:,}. Split it.")
        # Tables are the data and named axes the variants. With no table, the longest axis is the data.
        named = [axis for axis in axes if axis.name]
        if named and len(named) == len(axes) and self.samples == 1:
            named.remove(max(named, key=lambda axis: len(axis.values)))
        self._variant_columns = [axis.name for axis in named]

    def variables(self, row: Cells) -> dict[str, Any]:
        """`row` is the whole row, even beside a column of that name, unless --each gave it a meaning."""
        columns = {key: value for key, value in row.items() if isinstance(key, str)}
        return columns if any(axis.name == "row" for axis in self._axes) else columns | {"row": row}

    def __iter__(self) -> Iterator[Combination]:
        for places in itertools.product(*(range(len(axis.values)) for axis in self._axes)):
            picks = list(zip(self._axes, places, strict=True))
            row = {key: value for axis, at in picks for key, value in axis.values[at].items()}
            labels = {key: label for axis, at in picks for key, label in axis.labels[at].items()}
            variant = {column: labels[column] for column in self._variant_columns}
            yield Combination(row, labels, variant, tuple(at for axis, at in picks if axis.name in variant))


def axes_from(each: Any) -> list[Axis]:
    if each is None:
        return []
    if isinstance(each, Mapping):
        return [named_axis(name, values) for name, values in each.items()]
    return [table_axis(each)]


def named_axis(name: str, values: Any) -> Axis:
    if not (isinstance(name, str) and name.isidentifier()):
        raise ChatError(f"{name!r} cannot name a variable. Use letters, digits and underscores.")
    items = _listed(values.values() if isinstance(values, Mapping) else values, name)
    labels = list(values) if isinstance(values, Mapping) else items
    return Axis(name, [{name: item} for item in items], [{name: label} for label in labels])


def table_axis(table: Any) -> Axis:
    records = [] if isinstance(table, Mapping) else _listed(table, "The table")
    if not records or not all(isinstance(record, Mapping) for record in records):
        raise ChatError("--each with no name takes a DataFrame or a list of dicts. For other values, write NAME=...")
    columns = dict.fromkeys(column for record in records for column in record)
    rows = [{column: _plain(record.get(column)) for column in columns} for record in records]
    return Axis(None, rows, rows)


def _listed(values: Any, what: str) -> list[Any]:
    if is_from(values, "pandas", "DataFrame"):
        if not values.columns.is_unique:
            raise ChatError(f"{what} has two columns of one name. Rename one.")
        values = values.head(MAX_ROWS + 1).to_dict("records")
    elif is_from(values, "polars", "DataFrame"):
        values = values.iter_rows(named=True)
    elif isinstance(values, set | frozenset):
        values = sorted(values, key=repr)  # its own order changes from run to run
    elif isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise ChatError(f"{what} must be a list, a dict or a DataFrame, not {type(values).__name__}. Put it in [ ].")
    items = [_plain(item) for item in itertools.islice(values, MAX_ROWS + 1)]
    if not items:
        raise ChatError(f"{what} is empty, so there is nothing to sweep. Give it at least one value.")
    if len(items) > MAX_ROWS:
        raise ChatError(f"{what} has more than {MAX_ROWS:,} values, the limit for a sweep. Split it.")
    return items


def _plain(value: Any) -> Any:
    """Python's own types, with None for every kind of missing value."""
    if is_from(value, "numpy", "number", "bool", "str_"):
        value = value.item()
    is_missing = is_from(value, "pandas", "NAType", "NaTType") or (isinstance(value, float) and math.isnan(value))
    return None if is_missing else value
