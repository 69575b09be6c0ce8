"""mlx-lm's per-layer caches as the `RowCache` that the store and the scheduler use."""

from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.row_cache import Arrays, Block, Snapshot
from mlx_notebook.engine.runners.mlx_lm import layer_caches, numpy_trees
from mlx_notebook.engine.runners.mlx_lm.layer_caches import SPARE, KeysAndValues, LayerCaches, copied, flatten, view


@dataclass
class LayerCopies:
    """Copies from some of a cache's layers, by the layer's index: keys and values, or else states."""

    by_layer: dict[int, Any]

    @property
    def nbytes(self) -> int:
        return layer_caches.byte_count(self.by_layer)

    def evaluate(self) -> None:
        mx.eval(self.by_layer)

    def to_arrays(self) -> Arrays:
        self.evaluate()
        return numpy_trees.to_arrays(self.by_layer)


class LayerBlock(LayerCopies):
    def cut(self, start: int, end: int) -> "LayerBlock":
        return LayerBlock({index: copied(self.view(index, start, end)) for index in self.by_layer})

    def view(self, index: int, start: int, end: int) -> KeysAndValues:
        keys, values = self.by_layer[index]
        return keys[:, :, start:end], values[:, :, start:end]


class MlxLmCache:
    def __init__(self, layers: LayerCaches) -> None:
        self.length = 0
        # While the row shares a batch, this is the batch's merged cache, which is the same list for all its rows.
        self.layers = layers

    @property
    def is_sliceable(self) -> bool:
        return all(layer_caches.is_sliceable(layer, self.length) for layer in flatten(self.layers))

    def copy_block(self, start: int, end: int) -> LayerBlock:
        return LayerBlock({index: copied(view(layer, start, end)) for index, layer in self._select(sliceable=True)})

    def copy_state(self) -> LayerCopies | None:
        states = {index: layer_caches.copy_state(layer) for index, layer in self._select(sliceable=False)}
        return LayerCopies(states) if states else None

    def fill(self, blocks: list[tuple[Block, int]], state: Snapshot | None, upcoming: int) -> None:
        # The store's key names the runner, so these can only be copies that this class made.
        states = cast(LayerCopies, state).by_layer if state else {}
        for index, layer in enumerate(flatten(self.layers)):
            if index in states:
                layer_caches.set_state(layer, states[index])
            else:
                parts = [cast(LayerBlock, block).view(index, 0, count) for block, count in blocks]
                layer_caches.set_tokens(layer, parts, upcoming + SPARE)
        self.length = sum(count for _, count in blocks)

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
