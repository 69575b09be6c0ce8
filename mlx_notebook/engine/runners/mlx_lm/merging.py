"""Merging several rows' caches into one padded cache, which holds a prefix that they share only once."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import BatchKVCache, KVCache

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.prefixes import common_prefix
from mlx_notebook.engine.runners.mlx_lm.layer_caches import (
    MIN_SHARED_PREFIX,
    PLAIN,
    SPARE,
    LayerCaches,
    SplitCache,
    byte_count,
    parts_of,
    view,
)
from mlx_notebook.engine.runners.mlx_lm.prefix_attention import KeysAndValues, after_prefix, join
from mlx_notebook.engine.runners.mlx_lm.row_cache import cache_of

# Each pass joins a prefix's parts, a layer at a time. If they are more than this, the batch keeps a joined copy.
MAX_PARTS = 8


class SharedPrefixCache(BatchKVCache):
    """One layer of a batch. The inherited keys and values hold only the tokens after the prefix."""

    # It grows by this many tokens. mlx-lm's 256, for every row, would outweigh the prefix.
    step = 16

    def __init__(self, left_padding: list[int], prefix: list[KeysAndValues]) -> None:
        super().__init__(left_padding)
        self.prefix = prefix if len(prefix) <= MAX_PARTS else [join(prefix)]
        self._shared = sum(keys.shape[2] for keys, _ in prefix)

    def keys_and_values(self) -> KeysAndValues:
        return after_prefix(self.prefix, super().keys_and_values())

    def make_mask(self, *args: Any, **kwargs: Any) -> mx.array:
        own = super().make_mask(*args, **kwargs)
        return mx.concatenate([mx.ones((*own.shape[:-1], self._shared), mx.bool_), own], axis=-1)

    def extract(self, index: int) -> KVCache:
        return SplitCache(self.prefix, [super().extract(index).keys_and_values()])

    @property
    def nbytes(self) -> int:
        return super().nbytes + byte_count(self.prefix)


def shared_length(rows: list[Row]) -> int:
    """How many leading tokens a merged cache of these rows would hold once, given plain attention in every layer."""
    if len(rows) < 2:
        return 0
    length = min(min(common_prefix(rows[0].key_sequence, row.key_sequence), row.fed) for row in rows)
    return length if length >= MIN_SHARED_PREFIX else 0


def merge(rows: list[Row], shared: int) -> LayerCaches:
    """A copy of the rows' own caches, padded on the left, with the first `shared` tokens held once."""
    return [_merge_layer(layer, shared) for layer in zip(*(cache_of(row).layers for row in rows), strict=True)]


def extract(merged: LayerCaches, index: int) -> LayerCaches:
    """One row of a merged cache, as a cache of its own."""
    return [layer.extract(index) for layer in merged]


def _merge_layer(rows: Sequence[Any], shared: int) -> Any:
    first = rows[0]
    if type(first) not in PLAIN or any(row.empty() for row in rows):
        return first.merge(list(rows))
    # mlx-lm's own merge leaves no spare room, so the first decode step after it would copy the whole batch again.
    longest = max(row.offset for row in rows)
    padding, width = [longest - row.offset for row in rows], longest - shared
    merged = SharedPrefixCache(padding, parts_of(first, 0, shared)) if shared else BatchKVCache(padding)
    spare = min(SPARE, merged.step)
    ends = {at: view(row, shared, row.offset) for at, row in enumerate(rows) if row.offset > shared}
    for index, (side, sample) in enumerate(zip(("keys", "values"), view(first, 0, 1), strict=True)):
        _, heads, _, features = sample.shape
        whole = mx.zeros((len(rows), heads, width + spare, features), sample.dtype)
        for at, end in ends.items():
            whole[at : at + 1, :, padding[at] : width] = end[index]
        setattr(merged, side, whole)
    merged.offset, merged._idx = merged.offset + longest, width
    return merged
