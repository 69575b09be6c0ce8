"""mlx-lm's per-layer caches as the `RowCache` that the store and the scheduler use."""

from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.row_cache import Arrays, Block, Snapshot
from mlx_notebook.engine.runners.mlx_lm import layer_caches, numpy_trees
from mlx_notebook.engine.runners.mlx_lm.layer_caches import (
    MIN_SHARED_PREFIX,
    SPARE,
    LayerCaches,
    SplitCache,
    copied,
    flatten,
    parts_of,
    view,
)
from mlx_notebook.engine.runners.mlx_lm.prefix_attention import KeysAndValues

# A block that is cut from another stays a view of it, unless it would keep more than this share too much alive.
MAX_WASTE = 1 / 8
LARGE_BYTES, PARTS_OF_A_LARGE_COPY = 2**24, 8


@dataclass(eq=False)
class LayerCopies:
    """Copies from some of a cache's layers, by the layer's index: keys and values, or else states."""

    by_layer: dict[int, Any]

    @property
    def nbytes(self) -> int:
        return layer_caches.byte_count(self.by_layer)

    def evaluate(self) -> None:
        # MLX would make all the copies before it frees any original, so a large one is made a few layers at a time.
        layers, parts = list(self.by_layer.values()), PARTS_OF_A_LARGE_COPY if self.nbytes >= LARGE_BYTES else 1
        for part in range(parts):
            mx.eval(layers[part::parts])

    def to_arrays(self) -> Arrays:
        return numpy_trees.to_arrays(self.by_layer)


@dataclass(eq=False)
class LayerBlock(LayerCopies):
    unused_bytes: int = 0  # of the arrays that it is a view of

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.unused_bytes

    def cut(self, start: int, end: int) -> "LayerBlock":
        views = {index: self.view(index, start, end) for index in self.by_layer}
        used = layer_caches.byte_count(views)
        # Rows may still be reading this block, and then a copy of nearly all of it would double their prefix.
        if self.nbytes - used <= used * MAX_WASTE:
            return LayerBlock(views, self.nbytes - used)
        return LayerBlock({index: copied(pair) for index, pair in views.items()})

    def view(self, index: int, start: int, end: int) -> KeysAndValues:
        keys, values = self.by_layer[index]
        return keys[:, :, start:end], values[:, :, start:end]


class MlxLmCache:
    """With plain attention in every layer, it reads stored blocks where they lie, until `join` is called."""

    def __init__(self, layers: LayerCaches, is_plain: bool = False) -> None:
        self.length = 0
        self.borrowed: dict[Block, int] = {}  # the blocks that it reads in place, and how many tokens of each
        self._is_plain = is_plain
        # While the row shares a batch, this is the batch's merged cache, which is the same list for all its rows.
        self.layers = layers

    @property
    def is_sliceable(self) -> bool:
        return all(layer_caches.is_sliceable(layer, self.length) for layer in flatten(self.layers))

    def copy_block(self, start: int, end: int) -> LayerBlock:
        """It may go on to read those tokens from the copy, so that they are held once."""
        block = LayerBlock({index: copied(view(layer, start, end)) for index, layer in self._select(sliceable=True)})
        if self._is_plain and end == self.length and end - start >= MIN_SHARED_PREFIX:
            self._read_from(block, start)
        return block

    def _read_from(self, block: LayerBlock, start: int) -> None:
        """Read its last tokens from this copy of them. Each original is then freed as soon as it has been copied."""
        first = self.layers[0]
        borrowed = len(first.prefix) if isinstance(first, SplitCache) else 0
        earlier = [parts_of(layer, 0, start) for layer in self.layers]
        if sum(keys.shape[2] for keys, _ in earlier[0][borrowed:]) < MIN_SHARED_PREFIX:
            # A view of its own earlier tokens would keep the original alive.
            mx.eval(own := [list(map(copied, parts[borrowed:])) for parts in earlier])
            self.layers = [SplitCache([*earlier[at][:borrowed], *own[at], pair]) for at, pair in block.by_layer.items()]
            self.borrowed[block] = self.length - start

    def copy_state(self) -> LayerCopies | None:
        states = {index: layer_caches.copy_state(layer) for index, layer in self._select(sliceable=False)}
        return LayerCopies(states) if states else None

    def fill(self, blocks: list[tuple[Block, int]], state: Snapshot | None, upcoming: int) -> None:
        # The store's key names the runner, so these can only be copies that this class made.
        states = cast(LayerCopies, state).by_layer if state else {}
        self.length = sum(count for _, count in blocks)
        for index, layer in enumerate(list(flatten(self.layers))):
            if index in states:
                layer_caches.set_state(layer, states[index])
                continue
            parts = [cast(LayerBlock, block).view(index, 0, count) for block, count in blocks]
            if self._is_plain and self.length >= MIN_SHARED_PREFIX:
                self.layers[index], self.borrowed = SplitCache(parts), dict(blocks)
            else:
                layer_caches.set_tokens(layer, parts, upcoming + SPARE)

    def join(self) -> None:
        """Take a copy of its own of any prefix. A row that decodes alone is faster with all its tokens in one array."""
        self.borrowed = {}
        for index, layer in enumerate(self.layers):
            if isinstance(layer, SplitCache):
                self.layers[index] = KVCache()
                layer_caches.set_tokens(self.layers[index], layer.parts, SPARE)

    def trim(self, count: int) -> None:
        for layer in self.layers:
            layer.trim(count)
        self.length -= count

    def _select(self, sliceable: bool) -> list[tuple[int, Any]]:
        numbered = enumerate(flatten(self.layers))
        return [(i, layer) for i, layer in numbered if layer_caches.is_sliceable(layer, self.length) == sliceable]


def cache_of(row: Row) -> MlxLmCache:
    """The cache of a row that has started on this runner."""
    return cast(MlxLmCache, row.cache)
