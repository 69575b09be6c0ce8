"""Caches that last for one pass, in which several branches continue one row and leave its own cache as it was."""

import copy
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import CacheList, KVCache

from mlx_notebook.engine.runners.cpu.operations import after_prefix
from mlx_notebook.engine.runners.cpu.tuning import tuning
from mlx_notebook.engine.runners.mlx_lm.layer_caches import PLAIN, KeysAndValues, LayerCaches, view


class ForkedCache(KVCache):
    """One layer of plain attention, in which every branch reads the row's own keys and values."""

    def __init__(self, layer: KVCache) -> None:
        super().__init__()
        self.offset = layer.offset
        self._prefix = view(layer, 0, layer.offset)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> KeysAndValues:
        join = operations.after_prefix if (operations := tuning().operations) else after_prefix
        self.keys, self.values = join(self._prefix, (keys, values))
        self.offset += keys.shape[2]
        return self.keys, self.values

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        # The tuned attention reads the prefix once for all branches only if the mask is an array.
        return create_causal_mask(length, self.offset, window_size)


def fork(layers: LayerCaches, count: int, batches: bool) -> LayerCaches:
    """A cache of `count` rows that each hold what `layers` do. A model that cannot batch gets a plain copy."""
    # Copying an MLX array makes a new Python object for the same data, so nothing is moved until a layer writes.
    return [_fork_layer(layer, count) for layer in layers] if batches else copy.deepcopy(layers)


def _fork_layer(layer: Any, count: int) -> Any:
    if isinstance(layer, CacheList):
        return CacheList(*(_fork_layer(inner, count) for inner in layer.caches))
    if type(layer) in PLAIN and not layer.empty():
        return ForkedCache(layer)
    return layer.merge([layer] * count)
