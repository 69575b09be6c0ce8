"""A finished sweep as a pandas DataFrame."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlx_notebook.chat.replies.reply import options_of
from mlx_notebook.chat.values.plain_data import fields_of
from mlx_notebook.chat.values.third_party_types import import_pandas
from mlx_notebook.sweeps.inputs.grid import input_name
from mlx_notebook.sweeps.inputs.values import Cells
from mlx_notebook.sweeps.rows.row import RESULT_COLUMNS, SweepRow
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows


def to_frame(run: SweepRows, details: bool = False, expand: bool = False) -> Any:
    """Inputs, then results, scores, fields and details. An input gives way to any of those that has its name."""
    pandas = import_pandas("to_pandas")
    # Each row is read once and let go, since only its cells are needed.
    parts: dict[str, list[Mapping[Any, Any]]] = {
        name: [] for name in ("inputs", "results", "scores", "fields", "details", "rare")
    }
    index, rare_columns = [], set[str]()
    for row in run.rows:
        rare, applies = _rare(row)
        rare_columns |= applies
        more = _fields(row) if expand else {}, _details(row) if details else {}
        for part, cells in zip(
            parts.values(), (row.inputs.labels, _results(row), row.scores, *more, rare), strict=True
        ):
            part.append(cells)
        index.append(row.inputs.frame_index)
    keys = {name: list(dict.fromkeys(key for cells in part for key in cells)) for name, part in parts.items()}
    keys["rare"] = [name for name in keys["rare"] if name in rare_columns]
    results = [*RESULT_COLUMNS, *run.score_names]
    detail_names = [f"{name}_detail" if name in results else name for name in keys["details"] + keys["rare"]]
    results += [f"{name}_field" if name in results + detail_names else name for name in keys["fields"]]
    results += detail_names
    taken = [*results, *run.columns]
    inputs = [input_name(column, taken) if column in results else column for column in run.columns]
    records = [
        [cells.get(key) for cells, names in zip(row, keys.values(), strict=True) for key in names]
        for row in zip(*parts.values(), strict=True)
    ]
    del parts
    frame = pandas.DataFrame(records, columns=[*inputs, *results], index=index_of(run, index))
    for at, column in enumerate(zip(*records, strict=True)):
        # Beside a missing value pandas makes whole numbers floats, which would change the last digits of a long id.
        if frame.dtypes.iloc[at].kind == "f" and any(type(cell) is int and abs(cell) > 2**53 for cell in column):
            frame.isetitem(at, pandas.array(column, dtype=object))
    return frame


def index_of(run: SweepRows, labels: Sequence[tuple[Any, ...]]) -> Any:
    """The input table's index with these labels, or None if the inputs did not come from pandas."""
    pandas = import_pandas("to_pandas")
    levels = [
        pandas.Index([each[at] for each in labels], dtype=level.dtype, name=level.name, tupleize_cols=False)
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
    asked = {"prompt": row.prompt, **({"examples": row.example_pairs} if row.examples else {})}
    return {"reason": row.reason, **asked, "model": reply.model or None, **vars(reply.usage), **timing}


def _rare(row: SweepRow) -> tuple[Cells, set[str]]:
    """The cells of the columns that a frame has only if some row needs them, and those that this row needs."""
    dropped, uses = row.reply.dropped_messages, [use for _, use in row.feed.tool_uses]
    cells = {"dropped_messages": dropped, "answered_by": row.other_model or row.reply.model, "tool_calls": uses}
    needs = dropped, row.other_model, row.conversation.tool_names
    return cells, {name for name, is_needed in zip(cells, needs, strict=True) if is_needed}


def _fields(row: SweepRow) -> Mapping[Any, Any]:
    if row.feed.finished and options_of(row.reply).among:
        return row.reply.probs
    return row.value if isinstance(row.value, Mapping) else fields_of(row.value) or {}
