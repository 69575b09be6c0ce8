"""Finding out what a network's cache can do and how large it grows, by trying it.

MLX is lazy, so these trial passes give shapes and raise errors without computing anything.
"""

import functools
import logging
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache, make_prompt_cache

from mlx_notebook.engine.runners.mlx_lm.layer_caches import GROWTH, LayerCaches, byte_count, flatten, is_sliceable
from mlx_notebook.engine.runners.protocol import MAX_SPAN

logger = logging.getLogger(__name__)


class CacheTraits:
    def __init__(self, network: Any) -> None:
        self._network = network
        layers = make_prompt_cache(network)
        self.vocabulary_size: int = network(mx.array([[0, 0]]), cache=layers).shape[-1]
        self._layer_sizes = [self._layer_size(index, layer) for index, layer in enumerate(flatten(layers))]
        self.trims = all(type(layer) is KVCache for layer in flatten(layers))
        self.batches = self._can_batch(layers)
        # Prefixes can be shared, and prompts padded, only if every layer is plain attention with a cache of its own.
        self.is_plain = self.batches and all(type(layer) is KVCache and not layer.empty() for layer in layers)
        self.reuse = "trimming" if self.trims else "checkpoints"
        if not self.trims and all(is_sliceable(layer, 2) for layer in flatten(layers)):
            self.reuse = "trimming, then checkpoints past the window"

    def row_bytes(self, tokens: int) -> int:
        """The most that one row's cache holds at this length, spare room included."""
        tokens += GROWTH
        return sum(fixed + each * min(tokens, most or tokens) for fixed, each, most in self._layer_sizes)

    def token_bytes(self, tokens: int) -> int:
        return self.row_bytes(tokens) - self.row_bytes(0)

    def _can_batch(self, layers: LayerCaches) -> bool:
        try:
            # A mask of the wrong shape still broadcasts when there are as many rows as heads, so try two sizes.
            for rows in (2, 3):
                merged = [layer.merge([layer] * rows) for layer in layers]
                self._network(mx.array([[0]] * rows), cache=merged)
                for layer in merged:
                    layer.extract(1)
        except Exception as error:
            # Models fail here in many ways: a cache may have no `merge`, or a rope may take only one offset.
            logger.info("This model's requests will take turns, as a trial batch failed: %s", repr(error))
            return False
        return True

    def _layer_size(self, index: int, layer: Any) -> tuple[int, int, int | None]:
        """A layer's fixed bytes, its bytes for each token, and the most tokens that it keeps."""
        if isinstance(layer, ArraysCache):
            return layer.nbytes, 0, None
        keys = getattr(layer, "keys", None)
        if keys is None:
            shorter, longer = (sizes[index] for sizes in self._probed_bytes)
            return shorter, max(longer - shorter, 0) // GROWTH, None
        slots = (keys if isinstance(keys, mx.array) else keys[0]).shape[2]
        most = layer.max_size + MAX_SPAN if isinstance(layer, RotatingKVCache) else None
        return 0, byte_count([keys, layer.values]) // slots, most

    @functools.cached_property
    def _probed_bytes(self) -> list[list[int]]:
        """Each layer's bytes at two lengths, for a model that defines its own cache class."""
        layers, sizes = make_prompt_cache(self._network), []
        for _ in range(2):
            self._network(mx.array([[0] * GROWTH]), cache=layers)
            sizes.append([layer.nbytes for layer in flatten(layers)])
        return sizes
