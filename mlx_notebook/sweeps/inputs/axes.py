"""Reading what users sweep over: lists, tables and wordings."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from mlx_notebook.chat.values.third_party_types import is_from
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.grid import MAX_ROWS, PROMPT, Axis, Combination, IndexLevel
from mlx_notebook.sweeps.inputs.values import Cells, as_cell, content_key


def named_axis(name: str, values: Any) -> Axis:
    """One variable's values. A dict gives its values, and its keys label them."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise ChatError(f"{name!r} cannot name a variable. Use letters, digits and underscores.")
    items, labels = _labelled(values, name)
    return _axis("list", [{name: item} for item in items], [{name: label} for label in labels], values)


def table_axis(table: Any) -> Axis:
    """The rows of a DataFrame or of a list of dicts. A Series with a name is a table of one column."""
    records = [] if isinstance(table, Mapping) else _listed(table, "The table")
    if not records or not all(isinstance(record, Mapping) for record in records):
        if not (_is_series(table) and table.name not in (None, "")):
            raise ChatError(
                "--each with no name takes a DataFrame or a list of dicts. For other values, write NAME=..."
            )
        records = [{table.name: value} for value in records]
    columns = dict.fromkeys(column for record in records for column in record)
    rows = [{column: as_cell(record.get(column)) for column in columns} for record in records]
    return _axis("table", rows, rows, table)


def prompts_axis(prompts: Any) -> Axis:
    """Wordings to compare. Each is labelled by its key in a dict, or else by its own text."""
    templates, labels = _labelled(prompts, "prompts")
    for template in templates:
        if not isinstance(template, str):
            raise ChatError(f"prompts must be templates, which are text, not {template!r:.60}. Write each as a string.")
    points = [
        Combination({}, {PROMPT: label}, {PROMPT: label}, (place,), template=template)
        for place, (template, label) in enumerate(zip(templates, labels, strict=True))
    ]
    return Axis("prompts", points)


def _axis(kind: Literal["list", "table"], rows: list[Cells], labels: list[Cells], source: Any) -> Axis:
    """An axis whose points have their keys, and their labels in `source`'s index if it has one."""
    levels: tuple[IndexLevel, ...] = ()
    index: list[tuple[Any, ...]] = [()] * len(rows)
    if is_from(source, "pandas", "DataFrame", "Series"):
        # The names are taken off first, since pandas would mistake a level that is named 0 for the first.
        names = source.index.names
        columns = list(map(source.index.set_names([None] * len(names)).get_level_values, range(len(names))))
        levels = tuple(IndexLevel(name, column.dtype) for name, column in zip(names, columns, strict=True))
        index = list(zip(*(column.tolist() for column in columns), strict=True))
    is_default_index = [level.name for level in levels] == [None] and all(
        type(label) is int and label == place for place, (label,) in enumerate(index)
    )
    seen: Counter[str] = Counter()
    points = []
    for row, shown, place in zip(rows, labels, index, strict=True):
        seen[key := content_key(row)] += 1
        own = () if is_default_index else place
        points.append(Combination(row, shown, index=own, input_key=(f"{key}.{seen[key]}",), frame_index=place))
    return Axis(kind, points, levels)


def _labelled(values: Any, what: str) -> tuple[list[Any], list[Any]]:
    if isinstance(values, Mapping):
        return _listed(values.values(), what), list(values)
    items = _listed(values, what)
    return items, items


def _is_series(value: Any) -> bool:
    return is_from(value, "pandas", "Series") or is_from(value, "polars", "Series")


def _listed(values: Any, what: str) -> list[Any]:
    if is_from(values, "pandas", "DataFrame"):
        if not values.columns.is_unique:
            raise ChatError(f"{what} has two columns of one name. Rename one.")
        values = values.head(MAX_ROWS + 1).to_dict("records")
    elif is_from(values, "polars", "DataFrame"):
        values = values.iter_rows(named=True)
    elif is_from(values, "polars", "LazyFrame"):
        raise ChatError(f"{what} is a LazyFrame, which has no rows yet. Call its collect().")
    elif isinstance(values, set | frozenset):
        values = sorted(values, key=repr)  # A set's own order changes from one process to the next.
    elif isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise ChatError(f"{what} must be a list, a dict or a DataFrame, not {type(values).__name__}. Put it in [ ].")
    items = [as_cell(item) for item in itertools.islice(values, MAX_ROWS + 1)]
    if not items:
        raise ChatError(f"{what} is empty, so there is nothing to sweep. Give it at least one value.")
    if len(items) > MAX_ROWS:
        raise ChatError(f"{what} has more than {MAX_ROWS:,} values, the limit for a sweep. Split it.")
    return items
