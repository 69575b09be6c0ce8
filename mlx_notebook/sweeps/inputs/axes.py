"""Reading what users sweep over: lists, tables and wordings."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mlx_notebook.chat.values.third_party_types import is_from
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.sweeps.inputs.grid import PROMPT, Axis, Combination, Content, IndexLevel, variant_axis
from mlx_notebook.sweeps.inputs.snapshots import Items, rows_of, values_of
from mlx_notebook.sweeps.inputs.values import Cells


def named_axis(name: str, values: Any) -> Axis:
    """One variable's values. A dict gives its values, and its keys label them."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise ChatError(f"{name!r} cannot name a variable. Use letters, digits and underscores.")
    items, keys = _labelled(values, name)

    def cells(at: int) -> tuple[Cells, Cells]:
        row = {name: items.at(at)}
        return row, {name: keys[at]} if keys else row

    return _axis("list", items.size, [name], cells, values, frozenset([name] if items.not_plain else []))


def table_axis(table: Any) -> Axis:
    """The rows of a DataFrame, a dataset or a list of dicts. A Series with a name is a table of one column."""
    if (rows := rows_of(table, "The table")) is None:
        is_series = is_from(table, "pandas", "Series") or is_from(table, "polars", "Series")
        if not (is_series and table.name not in (None, "")):
            advice = "For a dict of columns, give pandas.DataFrame(...)." * isinstance(table, Mapping)
            raise ChatError(
                "--each with no name takes a DataFrame or a list of dicts. "
                f"{advice or 'For other values, write NAME=...'}"
            )
        name, values = table.name, values_of(table, "The table")
        rows = Items(
            values.size, lambda at: {name: values.at(at)}, [name], frozenset([name] if values.not_plain else [])
        )
    row_at = rows.at
    return _axis("table", rows.size, rows.columns or [], lambda at: (row := row_at(at), row), table, rows.not_plain)


def prompts_axis(prompts: Any) -> Axis:
    """Wordings to compare. Each is labelled by its key in a dict, or else by its own text."""
    items, keys = _labelled(prompts, "prompts")

    def point(at: int) -> Combination:
        if not isinstance(template := items.at(at), str):
            raise ChatError(f"prompts must be templates, which are text, not {template!r:.60}. Write each as a string.")
        return Combination({}, {PROMPT: keys[at] if keys else template}, template=template)

    return variant_axis(Axis("prompts", items.size, [PROMPT], point), keep_index=False)


def _axis(
    kind: Any,
    size: int,
    columns: list[Any],
    cells: Callable[[int], tuple[Cells, Cells]],
    source: Any,
    not_plain: frozenset[Any],
) -> Axis:
    """An axis whose points have their labels in `source`'s index, if it has one."""
    levels: list[Any] = []
    if is_from(source, "pandas", "DataFrame", "Series"):
        # The names are taken off first, since pandas would mistake a level that is named 0 for the first.
        names = source.index.names
        levels = list(map(source.index.set_names([None] * len(names)).get_level_values, range(len(names))))
    described = (
        tuple(IndexLevel(name, level.dtype) for name, level in zip(names, levels, strict=True)) if levels else ()
    )
    only_counts = [level.name for level in described] == [None] and _counts_from_zero(levels[0])

    def point(at: int) -> Combination:
        try:
            (row, labels), problem = cells(at), ""
        except Exception as error:  # A dataset's transform is the user's code, and may raise for any row.
            row = labels = dict.fromkeys(columns)
            problem = f"This row of the table cannot be read ({type(error).__name__}: {one_line(error)}). Mend it."
        index = (at,) if only_counts else tuple(level[at : at + 1].tolist()[0] for level in levels)
        return Combination(row, labels, contents=(Content(row),), frame_index=index, slot=at, unreadable=problem)

    return Axis(kind, size, columns, point, described, bool(levels) and not only_counts, not_plain)


def _counts_from_zero(index: Any) -> bool:
    return bool(index.dtype.kind in "iu" and not index.hasnans and (index == np.arange(len(index))).all())


def _labelled(values: Any, what: str) -> tuple[Items, list[Any]]:
    """The items, and their labels if those are not the items themselves."""
    if isinstance(values, Mapping):
        return values_of(values.values(), what), list(values)
    return values_of(values, what), []
