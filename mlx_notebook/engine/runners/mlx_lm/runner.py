"""A loaded model, and what its cache allows."""

import functools
import time
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache, make_prompt_cache

from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.loading.model_files import Source
from mlx_notebook.engine.runners.mlx_lm import layer_caches as layers
from mlx_notebook.engine.runners.mlx_lm.layer_caches import Cache
from mlx_notebook.engine.runners.mlx_lm.weights import load_weights, precision, weight_bytes
from mlx_notebook.protocol.backend import ModelStatus

MIN_CHUNK, MAX_CHUNK = 64, 2048


class Model:
    """Lives on the engine's thread."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.network, self.notice = load_weights(source)
        self._prefill_rate = 0.0
        # MLX is lazy, so these passes show shapes and raise errors without computing anything.
        cache = self.new_cache()
        self.vocabulary_size = self.network(mx.array([[0, 0]]), cache=cache).shape[-1]
        self._layer_sizes = [self._layer_size(index, layer) for index, layer in enumerate(layers.layers(cache))]
        self.trims = all(type(layer) is KVCache for layer in layers.layers(cache))
        self.batches = self._can_batch(cache)
        self.is_plain = self.batches and all(type(layer) is KVCache and not layer.empty() for layer in cache)
        source.needs_checkpoints = not self.trims
        reuse = "trimming" if self.trims else "checkpoints"
        if not self.trims and layers.all_sliceable(cache, 2):
            reuse = "trimming, then checkpoints past the window"
        weights = weight_bytes(self.network)
        self.status = ModelStatus(source.spec.name, weights, precision(self.network), self.batches, reuse)

    def new_cache(self) -> Cache:
        return list(make_prompt_cache(self.network))

    def forward(self, tokens: mx.array, cache: Cache) -> mx.array:
        with device().fast_operations():
            return self.network(tokens, cache=cache)

    def prefill(self, tokens: list[int], cache: Cache) -> None:
        """Add tokens to a cache. Their logits are never evaluated, so they cost nothing."""
        began = time.perf_counter()
        self.forward(mx.array([tokens]), cache)
        layers.evaluate(cache)
        if len(tokens) >= MIN_CHUNK:
            self._prefill_rate = len(tokens) / (time.perf_counter() - began)

    def chunk_size(self, seconds: float) -> int:
        """About as many prompt tokens as take this long. Powers of two keep shapes repeatable."""
        size = MIN_CHUNK
        while size < MAX_CHUNK and 2 * size <= self._prefill_rate * seconds:
            size *= 2
        return size

    def cache_bytes(self, tokens: int) -> int:
        """The most that one row's cache holds at this length, spare room included."""
        tokens += layers.GROWTH
        return sum(fixed + each * min(tokens, most or tokens) for fixed, each, most in self._layer_sizes)

    def _can_batch(self, cache: Cache) -> bool:
        try:
            # Two sizes, as a mask of the wrong shape still broadcasts where rows and heads are as many.
            for rows in (2, 3):
                merged = [layer.merge([layer] * rows) for layer in cache]
                self.network(mx.array([[0]] * rows), cache=merged)
                for layer in merged:
                    layer.extract(1)
        except Exception:
            return False  # a cache with no merge, or a rope that takes one offset
        return True

    def _layer_size(self, index: int, layer: Any) -> tuple[int, int, int | None]:
        """Fixed bytes, bytes a token, and the most tokens that the layer keeps."""
        if isinstance(layer, ArraysCache):
            return layer.nbytes, 0, None
        keys = getattr(layer, "keys", None)
        if keys is None:
            shorter, longer = (sizes[index] for sizes in self._probed_bytes)
            return shorter, max(longer - shorter, 0) // layers.GROWTH, None
        slots = (keys if isinstance(keys, mx.array) else keys[0]).shape[2]
        most = layer.max_size + MAX_CHUNK if isinstance(layer, RotatingKVCache) else None
        return 0, layers.byte_count([keys, layer.values]) // slots, most

    @functools.cached_property
    def _probed_bytes(self) -> list[list[int]]:
        """Each layer's bytes at two lengths, for a model with a kind of cache of its own."""
        cache, sizes = self.new_cache(), []
        for _ in range(2):
            self.network(mx.array([[0] * layers.GROWTH]), cache=cache)
            sizes.append([layer.nbytes for layer in layers.layers(cache)])
        return sizes
