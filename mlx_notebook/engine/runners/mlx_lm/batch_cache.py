"""Several rows' caches as one batch, which holds a prefix that they share only once."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import BatchKVCache, KVCache

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.prefixes import common_prefix
from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.runners.cpu.operations import Operations
from mlx_notebook.engine.runners.mlx_lm.layer_caches import (
    GROWTH,
    PLAIN,
    Cache,
    KeysAndValues,
    SplitCache,
    copied,
    span,
)
from mlx_notebook.engine.runners.mlx_lm.runner import Model

# Reading a prefix apart needs the tuned CPU path's attention, and below this length it gains nothing.
MIN_SHARED_PREFIX = 128


class SharedPrefixCache(BatchKVCache):
    """One layer of a batch. What it inherits holds only the tokens after the prefix."""

    def __init__(self, left_padding: list[int], prefix: KeysAndValues, operations: Operations) -> None:
        super().__init__(left_padding)
        self.prefix = prefix
        self._operations = operations

    def keys_and_values(self) -> KeysAndValues:
        return self._operations.after_prefix(self.prefix, super().keys_and_values())

    def make_mask(self, *args: Any, **kwargs: Any) -> mx.array:
        own = super().make_mask(*args, **kwargs)
        return mx.concatenate([mx.ones((*own.shape[:-1], self.prefix[0].shape[2]), mx.bool_), own], axis=-1)

    def extract(self, index: int) -> KVCache:
        return SplitCache(self.prefix, super().extract(index).keys_and_values())

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(side.nbytes for side in self.prefix)


def shared_length(model: Model, rows: list[Row]) -> int:
    """How many first tokens a batch of these rows would hold once."""
    if not (model.is_plain and device().tuned and len(rows) > 1):
        return 0
    length = min(min(common_prefix(rows[0].tokens, row.tokens), row.fed) for row in rows)
    return length if length >= MIN_SHARED_PREFIX else 0


def merge(caches: list[Cache], shared: int) -> Cache:
    return [_merge_layer(same_layer, shared) for same_layer in zip(*caches, strict=True)]


def _merge_layer(rows: Sequence[Any], shared: int) -> Any:
    first = rows[0]
    if type(first) not in PLAIN or any(row.empty() for row in rows):
        return first.merge(list(rows))
    # mlx-lm's own merge leaves no room, so that the first step would copy the whole batch again.
    longest = max(row.offset for row in rows)
    padding, width = [longest - row.offset for row in rows], longest - shared
    merged = BatchKVCache(padding)
    if shared and (operations := device().operations):
        merged = SharedPrefixCache(padding, copied(span(first, 0, shared)), operations)
    ends = {at: span(row, shared, row.offset) for at, row in enumerate(rows) if row.offset > shared}
    for index, side in enumerate(("keys", "values")):
        _, heads, _, features = (sample := getattr(first, side)).shape
        whole = mx.zeros((len(rows), heads, width + GROWTH // 4, features), sample.dtype)
        for at, end in ends.items():
            whole[at : at + 1, :, padding[at] : width] = end[index]
        setattr(merged, side, whole)
    merged.offset, merged._idx = merged.offset + longest, width
    return merged
