"""Caches that last for one pass, in which several branches continue one row and leave its own cache as it was."""

import copy
from typing import Any

from mlx_lm.models.cache import CacheList

from mlx_notebook.engine.runners.mlx_lm.layer_caches import PLAIN, LayerCaches, SplitCache


def fork(layers: LayerCaches, count: int, batches: bool) -> LayerCaches:
    """A cache of `count` rows that each hold what `layers` do. A model that cannot batch gets a plain copy."""
    # Copying an MLX array makes a new Python object for the same data, so nothing is moved until a layer writes.
    return [_fork_layer(layer, count) for layer in layers] if batches else copy.deepcopy(layers)


def _fork_layer(layer: Any, count: int) -> Any:
    if isinstance(layer, CacheList):
        return CacheList(*(_fork_layer(inner, count) for inner in layer.caches))
    if type(layer) in PLAIN and not layer.empty():
        return SplitCache.for_branches(layer)
    return layer.merge([layer] * count)
