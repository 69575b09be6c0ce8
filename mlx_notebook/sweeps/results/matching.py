"""Finding, for each row of a sweep, the row of an earlier sweep that had the same input."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from mlx_notebook.formatting import clip, plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.grid import PREVIOUS
from mlx_notebook.sweeps.inputs.values import content_key
from mlx_notebook.sweeps.results.labels import as_text
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows
from mlx_notebook.sweeps.running.grading import RESULT_COLUMNS

RowKey = Callable[[SweepRow], Hashable]


@dataclass(frozen=True)
class MatchedRows:
    rows: list[tuple[SweepRow, SweepRow]]  # the earlier row and the later one, in the later sweep's order
    ignored_columns: list[str]  # the inputs that had no part in the matching


def match_rows(before: SweepRows, after: SweepRows, by_variant: bool) -> MatchedRows:
    """Match every row of both sweeps, in any order, on the inputs that both have. It raises rather than guess."""
    runs = before, after
    variant: RowKey = _variant_of if by_variant else lambda row: ()
    if set(map(variant, before.rows)) != set(map(variant, after.rows)):
        raise ChatError(
            "The two sweeps have different variants, so their rows do not pair up. "
            "Give each a single variant, or both the same ones."
        )
    if rows := _matched(before, after, lambda row: (row.inputs.input_key, variant(row))):
        return MatchedRows(rows, [])

    shared = _shared_columns(before, after)
    ignored = list(dict.fromkeys(str(name) for run in runs for name in _input_columns(run) if name not in shared))
    keys: dict[SweepRow, Hashable] = {row: (_content(row, shared), variant(row)) for run in runs for row in run.rows}
    if not (rows := _matched(before, after, keys.__getitem__)):
        raise ChatError(_different_inputs(before, after, keys.__getitem__, shared))

    # An index that only counts rows on both sides says nothing of which row is which, as a table may be shuffled.
    if before.index_names or after.index_names:
        indexed: dict[SweepRow, Hashable] = {
            row: (key, content_key({"index": row.inputs.frame_index})) for row, key in keys.items()
        }
        if by_index := _matched(before, after, indexed.__getitem__):
            rows, keys = by_index, indexed
    # Where the rows under one key are all alike on one side, it does not matter which of them is taken.
    if _mixed_keys(before, keys.__getitem__) & _mixed_keys(after, keys.__getitem__):
        raise ChatError(
            f"Some rows cannot be told apart by the columns that both sweeps have: {_listed(shared)}. "
            "Give both tables a column or an index that identifies each row."
        )
    return MatchedRows(rows, ignored)


def _variant_of(row: SweepRow) -> Hashable:
    return frozenset((column, as_text(value)) for column, value in row.inputs.variant.items())


def _input_columns(run: SweepRows) -> list[Any]:
    """The columns of the data, which leaves out the variants and an earlier sweep's replies."""
    others = [*run.rows[0].inputs.variant, *[PREVIOUS] * run.has_previous]
    return [column for column in run.columns if column not in others]


def _shared_columns(before: SweepRows, after: SweepRows) -> list[Any]:
    """The columns to match on. It raises if they cannot show that the two sweeps had the same inputs."""
    old, new = _input_columns(before), _input_columns(after)
    both = [column for column in new if column in old]
    if not both:
        raise ChatError("The two sweeps have no input column in common. Run both on the same table.")
    only_old = [column for column in old if column not in both and column in before.used_columns]
    only_new = [column for column in new if column not in both and column in after.used_columns]
    if only_old and only_new:
        raise ChatError(
            f"The two sweeps use different inputs: only the earlier one has {_listed(only_old)}, and only this one "
            f"has {_listed(only_new)}. Run both on a table that has all of those."
        )
    # People copy results into their table after each sweep, so such a column changes while the inputs do not.
    used = before.used_columns | after.used_columns
    return [column for column in both if column in used or column not in RESULT_COLUMNS] or both


def _content(row: SweepRow, columns: list[Any]) -> str:
    return content_key({column: row.inputs.row[column] for column in columns})


def _numbered(run: SweepRows, key: RowKey) -> dict[Hashable, SweepRow]:
    """Each row under its key and the number of earlier rows with that key, which tells samples and repeats apart."""
    seen: Counter[Hashable] = Counter()
    numbered: dict[Hashable, SweepRow] = {}
    for row in run.rows:
        identity = key(row)
        numbered[identity, seen[identity]] = row
        seen[identity] += 1
    return numbered


def _matched(before: SweepRows, after: SweepRows, key: RowKey) -> list[tuple[SweepRow, SweepRow]]:
    """The rows with equal keys, side by side. It is empty unless every row has a partner."""
    old, new = _numbered(before, key), _numbered(after, key)
    return [(old[identity], row) for identity, row in new.items()] if old.keys() == new.keys() else []


def _mixed_keys(run: SweepRows, key: RowKey) -> set[Hashable]:
    """The keys that rows with different inputs have in common."""
    columns = _input_columns(run)
    inputs: dict[Hashable, set[str]] = defaultdict(set)
    for row in run.rows:
        inputs[key(row)].add(_content(row, columns))
    return {identity for identity, found in inputs.items() if len(found) > 1}


def _different_inputs(before: SweepRows, after: SweepRows, key: RowKey, columns: list[Any]) -> str:
    old, new = _numbered(before, key), _numbered(after, key)
    only_old = [row for identity, row in old.items() if identity not in new]
    only_new = [row for identity, row in new.items() if identity not in old]
    labels = (only_new or only_old)[0].inputs.labels
    cells = [f"{column}={as_text(labels[column])!r}" for column in columns]
    return (
        f"The two sweeps have different inputs: {plural(len(only_old), 'row')} only in the earlier one and "
        f"{len(only_new):,} only in this one, such as {clip(', '.join(cells), 200)}. Run both on the same rows."
    )


def _listed(columns: list[Any]) -> str:
    return clip(", ".join(map(str, columns)), 200)
