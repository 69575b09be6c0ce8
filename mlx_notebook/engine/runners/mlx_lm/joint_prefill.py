"""Finishing several prompts in one pass, which reads the weights once for them all.

Each prompt's remaining tokens are padded on the right, where causal attention hides the padding from them. The padding
is then trimmed away, so this works only with plain attention.
"""

from collections.abc import Callable

import mlx.core as mx

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.runners.mlx_lm import merging
from mlx_notebook.engine.runners.mlx_lm.layer_caches import LayerCaches, evaluate
from mlx_notebook.engine.runners.mlx_lm.row_cache import cache_of
from mlx_notebook.engine.runners.protocol import MAX_GROUPED_TOKENS, Span

# The tokens that a row does not share are copied into the pass and out again, so they must be few.
MAX_COPIED = 256
MAX_PADDING = 8


def choose_group(first: Row, others: list[Row], room: int) -> list[Row]:
    """`first` and the rows that have about as many tokens left, or nothing if there are none."""
    if not _is_nearly_read(first):
        return []
    shortest, chosen = _width(first), [first]
    for row in sorted(filter(_is_nearly_read, others), key=_width):
        width = _width(row)
        if shortest <= width <= shortest + MAX_PADDING and width * (len(chosen) + 1) <= room:
            shared = merging.shared_length([first, row])
            if max(other.fed for other in (*chosen, row)) - shared <= MAX_COPIED:
                chosen.append(row)
    return chosen if len(chosen) > 1 else []


def run_group(spans: list[Span], run_network: Callable[[mx.array, LayerCaches], mx.array]) -> None:
    """Add each span's tokens to its row's cache, in one pass."""
    rows, width = [span.row for span in spans], max(span.length for span in spans)
    merged = merging.merge(rows, shared := merging.shared_length(rows))
    run_network(mx.array([span.tokens + [0] * (width - span.length) for span in spans]), merged)
    evaluate(merged)
    for index, span in enumerate(spans):
        cache = cache_of(span.row)
        cache.layers = merging.extract(merged, index)
        cache.borrowed = cache.borrowed if shared else {}
        cache.length += width
        cache.trim(width - span.length)


def _is_nearly_read(row: Row) -> bool:
    return row.unfed <= MAX_GROUPED_TOKENS


def _width(row: Row) -> int:
    """The length of the row's span, which leaves the prompt's last token to the first decode pass."""
    return row.unfed - 1
