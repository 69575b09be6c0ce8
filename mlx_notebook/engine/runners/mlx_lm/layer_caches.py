"""Taking mlx-lm's per-layer caches apart, and putting them back together.

Keys and values are shaped (row, head, position, feature). `kv/row_cache.py` says what "sliceable" and "state" mean.
"""

import copy
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import CacheList, KVCache, RotatingKVCache

from mlx_notebook.engine.runners.mlx_lm.prefix_attention import KeysAndValues, after_prefix, join

LayerCaches = list[Any]  # what mlx-lm's networks take as `cache`

GROWTH = KVCache.step  # the tokens of room that a cache adds when it is full
SPARE = GROWTH // 4  # the tokens of room that we leave in a cache that we build, so that decoding need not copy it
# Holding a shorter prefix once saves less than attending to it separately costs.
MIN_SHARED_PREFIX = 128


class SplitCache(KVCache):
    """One layer of plain attention, which reads its first tokens where they lie, in the store or in another row.

    Several rows that have equally many tokens of their own can use one together.
    """

    def __init__(self, prefix: list[KeysAndValues], own: list[KeysAndValues] | None = None) -> None:
        self.prefix, self.own = prefix, own or []
        self.offset = sum(keys.shape[2] for keys, _ in self.parts)
        self._is_for_many = False

    @classmethod
    def for_branches(cls, layer: KVCache) -> "SplitCache":
        cache = cls(parts_of(layer, 0, layer.offset))
        cache._is_for_many = True
        return cache

    @property
    def parts(self) -> list[KeysAndValues]:
        return self.prefix + self.own

    # These two are lazy, and are computed only for a network that looks into its cache.
    keys = property(lambda self: join(self.parts)[0])
    values = property(lambda self: join(self.parts)[1])

    @property
    def nbytes(self) -> int:
        return byte_count(self.parts)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> KeysAndValues:
        self.own = [join([*self.own, (keys, values)])]
        self.offset += keys.shape[2]
        return after_prefix(self.prefix, self.own[0])

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> Any:
        if self._is_for_many:  # A prefix is read apart only under a mask that is an array.
            return create_causal_mask(length, self.offset, window_size)
        return super().make_mask(length, return_array=return_array, window_size=window_size)

    def trim(self, count: int) -> int:
        self.offset -= count
        kept = parts_of(self, 0, self.offset)
        self.prefix, self.own = kept[: len(self.prefix)], kept[len(self.prefix) :]
        return count


PLAIN = (KVCache, SplitCache)


def parts_of(layer: Any, start: int, end: int) -> list[KeysAndValues]:
    """Views of some tokens of a sliceable layer, in as many parts as they lie in."""
    found, first = [], 0
    for keys, values in layer.parts if isinstance(layer, SplitCache) else [(layer.keys, layer.values)]:
        low, high = max(start - first, 0), min(end - first, size := keys.shape[2])
        if low < high:
            found.append((keys, values) if high - low == size else (keys[:, :, low:high], values[:, :, low:high]))
        first += size
    return found


def view(layer: Any, start: int, end: int) -> KeysAndValues:
    """The same as one part, which is a lazy copy if they lie in several."""
    return join(parts_of(layer, start, end) or [(layer.keys[:, :, :0], layer.values[:, :, :0])])


def copied(pair: KeysAndValues) -> KeysAndValues:
    """A copy of a view, since the view would keep the whole array that it was cut from alive."""
    return mx.contiguous(pair[0]), mx.contiguous(pair[1])


def flatten(layers: LayerCaches) -> Iterator[Any]:
    """Every cache in turn, including those that a hybrid layer keeps in a list of its own."""
    for layer in layers:
        if isinstance(layer, CacheList):
            yield from flatten(list(layer.caches))
        else:
            yield layer


def is_sliceable(layer: Any, length: int) -> bool:
    return type(layer) in (*PLAIN, RotatingKVCache) and layer.offset == length and layer.is_trimmable()


def copy_state(layer: Any) -> Any:
    """A copy of everything that a layer holds, for `set_state`."""
    if type(layer) is RotatingKVCache and (excess := layer.keys.shape[2] - layer.max_size) > 0:
        # After a prefill pass a sliding layer holds the whole chunk, but only the window will be read again.
        layer = copy.copy(layer)
        layer.keys, layer.values = (layer._trim(excess, side) for side in (layer.keys, layer.values))
        layer._idx = layer.max_size
    state = layer.state if _state_can_be_set(layer) else copy.deepcopy(vars(layer))
    return tree_map(lambda value: mx.contiguous(value) if isinstance(value, mx.array) else value, state)


def set_state(layer: Any, state: Any) -> None:
    # Assigning into an MLX array changes its Python object, so the layer needs objects of its own. No data is copied.
    state = copy.deepcopy(state)
    if _state_can_be_set(layer):
        layer.state = state
    else:
        vars(layer).update(state)


def _state_can_be_set(layer: Any) -> bool:
    return type(layer).state.fset is not None


def set_tokens(layer: Any, parts: list[KeysAndValues], room: int) -> None:
    """Fill an empty sliceable layer from consecutive parts. A plain layer also gets `room` spare positions."""
    spare = room if type(layer) is KVCache else 0
    layer.keys, layer.values = (_join(list(side), spare) for side in zip(*parts, strict=True))
    layer.offset = layer.keys.shape[2] - spare
    if type(layer) is RotatingKVCache:
        layer._idx = layer.offset


def _join(parts: list[mx.array], spare: int) -> mx.array:
    rows, heads, _, features = parts[0].shape
    return mx.concatenate([*parts, mx.zeros((rows, heads, spare, features), parts[0].dtype)], axis=2)


def byte_count(tree: Any) -> int:
    return sum(value.nbytes for _, value in tree_flatten(tree) if isinstance(value, mx.array))


def evaluate(layers: LayerCaches) -> None:
    mx.eval([layer.parts if isinstance(layer, SplitCache) else layer.state for layer in flatten(layers)])
