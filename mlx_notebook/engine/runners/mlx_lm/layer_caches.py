"""Taking mlx-lm's per-layer caches apart, and putting them back together.

Keys and values are shaped (row, head, position, feature). `kv/row_cache.py` says what "sliceable" and "state" mean.
"""

import copy
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import CacheList, KVCache, RotatingKVCache

LayerCaches = list[Any]  # what mlx-lm's networks take as `cache`
KeysAndValues = tuple[mx.array, mx.array]

GROWTH = KVCache.step  # the tokens of room that a cache adds when it is full
SPARE = GROWTH // 4  # the tokens of room that we leave in a cache that we build, so that decoding need not copy it


class SplitCache(KVCache):
    """One layer of a row that has left a batch with a shared prefix.

    Joining the prefix to the row's own tokens is lazy, and is computed only if the row goes on to run alone.
    """

    def __init__(self, prefix: KeysAndValues, own: KeysAndValues) -> None:
        self.keys, self.values = (mx.concatenate(side, axis=2) for side in zip(prefix, own, strict=True))
        self.offset = self.keys.shape[2]
        self.parts = {0: prefix, prefix[0].shape[2]: own}  # by their first position

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> KeysAndValues:
        self.parts = {}
        return super().update_and_fetch(keys, values)


PLAIN = (KVCache, SplitCache)


def view(layer: Any, start: int, end: int) -> KeysAndValues:
    """Some tokens of a sliceable layer. A split cache's parts are joined only if the range crosses them."""
    parts = layer.parts if isinstance(layer, SplitCache) else {}
    for first, (keys, values) in parts.items():
        if first <= start and end <= first + keys.shape[2]:
            return keys[:, :, start - first : end - first], values[:, :, start - first : end - first]
    return layer.keys[:, :, start:end], layer.values[:, :, start:end]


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
    mx.eval([layer.state for layer in flatten(layers)])
