"""How often each value of an input met each reply."""

from collections import Counter
from typing import Any

from mlx_notebook.chat.values.third_party_types import import_pandas
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.values import as_text
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows

MISSING, ERROR, STOPPED, NOT_RUN = "(missing)", "(error)", "(stopped)", "(not run)"
MAX_CELLS = 10_000_000


def confusion_frame(run: SweepRows, column: Any) -> Any:
    """The frame that `Sweep.confusion` describes. It waits."""
    pandas = import_pandas("confusion")
    if column not in run.columns:
        raise ChatError(f"The sweep has no input {column!r}. Its inputs are {', '.join(map(repr, run.columns))}.")
    run.wait()
    variants = Variants(run.outline.variants)
    outer = [name for name in variants.columns if name != column] if len(variants.values) > 1 else []
    entries = {key: variants.index_entry(key) for key in variants.values}
    counts: Counter[tuple[tuple[Any, ...], Any, str]] = Counter()
    for row in run.rows:
        entry = entries[row.inputs.variant_key]
        value = entry[column] if column in entry else _as_class(row.inputs.labels[column])
        counts[tuple(entry[name] for name in outer), value, _reply_of(row)] += 1
    blocks = list(dict.fromkeys(block for block, _, _ in counts))
    classes = sorted({value for _, value, _ in counts}, key=lambda value: (value == MISSING, type(value) is str, value))
    replies = _reply_order(classes, {reply for _, _, reply in counts})
    if len(blocks) * len(classes) * len(replies) > MAX_CELLS:
        raise ChatError(
            f"{column!r} has {len(classes):,} different values and there are {len(replies):,} different replies, "
            "which is too many to count against each other. Name a column of labels."
        )
    lines = [(block, value) for block in blocks for value in classes]
    if outer:
        index = pandas.MultiIndex.from_tuples([(*block, value) for block, value in lines], names=[*outer, column])
    else:
        index = pandas.Index(classes, name=column)
    cells = [[counts[block, value, reply] for reply in replies] for block, value in lines]
    return pandas.DataFrame(cells, index=index, columns=pandas.Index(replies, name="reply"))


def _as_class(value: Any) -> int | float | str:
    if value is None:
        return MISSING
    return value if isinstance(value, int | float) else as_text(value)


def _reply_of(row: SweepRow) -> str:
    if row.met_fault:
        return NOT_RUN
    return ERROR if row.feed.error or row.rejected else STOPPED if row.stopped else row.reply.partial_text


def _reply_order(classes: list[Any], replies: set[str]) -> list[str]:
    """Where replies name the classes, every class comes first, so that the right answers lie on the diagonal."""
    named = [str(value) for value in classes if value != MISSING]
    diagonal = named if replies.intersection(named) else []
    others = sorted(replies, key=lambda reply: (reply in (ERROR, STOPPED, NOT_RUN), reply))
    return list(dict.fromkeys([*diagonal, *others]))
