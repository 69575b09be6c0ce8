"""The short ends of several prompts in one pass, which reads the weights once for them all.

Only for plain attention. Each end is padded on its right, where no real token can see it.
"""

import mlx.core as mx

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.runners.mlx_lm import batch_cache as merging
from mlx_notebook.engine.runners.mlx_lm import layer_caches as layers
from mlx_notebook.engine.runners.mlx_lm.runner import Model

# A longer end makes good use of a pass of its own.
MAX_END = 64
# Each row's unshared cache is copied into the pass, and out again.
MAX_COPIED = 256
MAX_PADDING = 8


def _end(row: Row) -> list[int]:
    """Without the last token, which the row's first decode step runs."""
    return row.tokens[row.fed : -1]


def group(first: Row, rows: list[Row], model: Model, room: int) -> list[Row]:
    """The rows that can finish their prompts with `first`, in `room` tokens. Empty if none can."""
    if not (model.is_plain and _is_nearly_read(first)):
        return []
    shortest = len(_end(first))
    alike = [row for row in rows if row is not first and row.job.source is model.source and _is_nearly_read(row)]
    chosen = [first]
    for row in sorted(alike, key=lambda row: len(_end(row))):
        width = len(_end(row))
        if shortest <= width <= shortest + MAX_PADDING and width * (len(chosen) + 1) <= room:
            shared = merging.shared_length(model, [first, row])
            if max(other.fed for other in (*chosen, row)) - shared <= MAX_COPIED:
                chosen.append(row)
    return chosen if len(chosen) > 1 else []


def _is_nearly_read(row: Row) -> bool:
    is_awaited = any(mark > row.fed for mark in row.marks)
    return len(row.tokens) - row.fed <= MAX_END and not is_awaited and not row.job.request.expected


def advance(rows: list[Row], model: Model) -> int:
    """Run the pass, and return its size."""
    ends = [_end(row) for row in rows]
    if not (width := max(map(len, ends))):
        return 0
    cache = merging.merge([row.cache or [] for row in rows], merging.shared_length(model, rows))
    model.forward(mx.array([end + [0] * (width - len(end)) for end in ends]), cache)
    layers.evaluate(cache)
    for index, (row, end) in enumerate(zip(rows, ends, strict=True)):
        row.cache = [layer.extract(index) for layer in cache]
        for layer in row.cache:
            layer.trim(width - len(end))
        row.fed += len(end)
    return width * len(rows)
