"""A finished sweep as a pandas DataFrame."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlx_notebook.chat.replies.reply import options_of
from mlx_notebook.chat.values.plain_data import fields_of
from mlx_notebook.chat.values.third_party_types import import_pandas
from mlx_notebook.sweeps.inputs.grid import input_name
from mlx_notebook.sweeps.inputs.values import Cells
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows
from mlx_notebook.sweeps.running.grading import RESULT_COLUMNS


def to_frame(run: SweepRows, details: bool = False, expand: bool = False) -> Any:
    """Inputs, then results, scores, fields and details. An input gives way to any of those that has its name."""
    pandas = import_pandas("to_pandas")
    groups = [[_results(row) for row in run.rows], [row.scores for row in run.rows]]
    more = [[_details(row) for row in run.rows]] if details else []
    if any(row.reply.dropped_messages for row in run.rows):
        more.append([{"dropped_messages": row.reply.dropped_messages} for row in run.rows])
    if any(row.other_model for row in run.rows):
        more.append([{"answered_by": row.other_model or row.reply.model} for row in run.rows])
    if any(row.conversation.tool_names for row in run.rows):
        more.append([{"tool_calls": [use for _, use in row.feed.tool_uses]} for row in run.rows])
    results = [*RESULT_COLUMNS, *run.score_names]
    detail_names = [f"{name}_detail" if name in results else name for group in more for name in group[0]]
    if expand:
        fields = _expanded(run.rows)
        results += [f"{name}_field" if name in results + detail_names else name for name in fields[0]]
        groups.append(fields)
    results += detail_names
    taken = [*results, *run.columns]
    inputs = [input_name(column, taken) if column in results else column for column in run.columns]
    parts = zip([row.inputs.labels for row in run.rows], *groups, *more, strict=True)
    records = [[value for cells in part for value in cells.values()] for part in parts]
    frame = pandas.DataFrame(records, columns=[*inputs, *results], index=index_of(run, run.rows))
    for at, cells in enumerate(zip(*records, strict=True)):
        # Beside a missing value pandas makes whole numbers floats, which would change the last digits of a long id.
        if frame.dtypes.iloc[at].kind == "f" and any(type(cell) is int and abs(cell) > 2**53 for cell in cells):
            frame.isetitem(at, pandas.array(cells, dtype=object))
    return frame


def index_of(run: SweepRows, rows: Sequence[SweepRow]) -> Any:
    """The input table's index for these rows, or None if the inputs did not come from pandas."""
    pandas = import_pandas("to_pandas")
    levels = [
        pandas.Index(
            [row.inputs.frame_index[at] for row in rows], dtype=level.dtype, name=level.name, tupleize_cols=False
        )
        for at, level in enumerate(run.levels)
    ]
    return pandas.MultiIndex.from_arrays(levels) if len(levels) > 1 else next(iter(levels), None)


def _results(row: SweepRow) -> Cells:
    reply, error = row.reply, str(row.error) if row.error else None
    values = (reply.partial_text, row.value, row.passed, error, reply.seed, reply.finish_reason)
    return dict(zip(RESULT_COLUMNS, values, strict=True))


def _details(row: SweepRow) -> Cells:
    reply = row.reply
    timing = vars(reply.timing)
    return {"reason": row.reason, "prompt": row.prompt, "model": reply.model or None, **vars(reply.usage), **timing}


def _expanded(rows: list[SweepRow]) -> list[Cells]:
    """Each row's fields, with None for those that only other rows have."""
    found = [_fields(row) for row in rows]
    names = dict.fromkeys(name for fields in found for name in fields)
    return [{name: fields.get(name) for name in names} for fields in found]


def _fields(row: SweepRow) -> Mapping[Any, Any]:
    if row.feed.finished and options_of(row.reply).among:
        return row.reply.probs
    return row.value if isinstance(row.value, Mapping) else fields_of(row.value) or {}
