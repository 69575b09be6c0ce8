"""Taking mlx-lm's per-layer caches apart, and putting them back together.

A layer is *sliceable* while it holds one key and value for each token so far: always for plain
attention, and below the window for sliding attention. Any other layer has only a state, valid at
exactly the position where it was copied.
"""

import copy
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import CacheList, KVCache, RotatingKVCache

Cache = list[Any]
KeysAndValues = tuple[mx.array, mx.array]
Slices = dict[int, KeysAndValues]  # by layer
States = dict[int, Any]

GROWTH = KVCache.step  # tokens of room that a cache adds when it is full


class SplitCache(KVCache):
    """A row that has left a batch with a shared prefix. Its parts are joined, lazily, only if it runs alone."""

    def __init__(self, prefix: KeysAndValues, own: KeysAndValues) -> None:
        self.keys, self.values = (mx.concatenate(side, axis=2) for side in zip(prefix, own, strict=True))
        self.offset = self.keys.shape[2]
        self.parts = {0: prefix, prefix[0].shape[2]: own}  # by their first position

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> KeysAndValues:
        self.parts = {}
        return super().update_and_fetch(keys, values)


PLAIN = (KVCache, SplitCache)


def span(layer: Any, start: int, end: int) -> KeysAndValues:
    """A view of a sliceable layer, which joins no parts unless it crosses them."""
    parts = layer.parts if isinstance(layer, SplitCache) else {}
    for first, (keys, values) in parts.items():
        if first <= start and end <= first + keys.shape[2]:
            return keys[:, :, start - first : end - first], values[:, :, start - first : end - first]
    return layer.keys[:, :, start:end], layer.values[:, :, start:end]


def layers(cache: Cache) -> Iterator[Any]:
    for layer in cache:
        if isinstance(layer, CacheList):
            yield from layers(list(layer.caches))
        else:
            yield layer


def is_sliceable(layer: Any, length: int) -> bool:
    return type(layer) in (*PLAIN, RotatingKVCache) and layer.offset == length and layer.is_trimmable()


def all_sliceable(cache: Cache, length: int) -> bool:
    return all(is_sliceable(layer, length) for layer in layers(cache))


def copied(view: KeysAndValues) -> KeysAndValues:
    """A view would keep its whole source alive."""
    return mx.contiguous(view[0]), mx.contiguous(view[1])


def copy_slices(cache: Cache, length: int, start: int, end: int) -> Slices:
    return {i: copied(span(layer, start, end)) for i, layer in enumerate(layers(cache)) if is_sliceable(layer, length)}


def cut(slices: Slices, start: int, end: int) -> Slices:
    return {i: copied((keys[:, :, start:end], values[:, :, start:end])) for i, (keys, values) in slices.items()}


def copy_states(cache: Cache, length: int) -> States:
    def own(value: Any) -> Any:
        return mx.contiguous(value) if isinstance(value, mx.array) else value

    return {i: tree_map(own, _state(layer)) for i, layer in enumerate(layers(cache)) if not is_sliceable(layer, length)}


def _state(layer: Any) -> Any:
    if type(layer) is RotatingKVCache and (excess := layer.keys.shape[2] - layer.max_size) > 0:
        # After a prompt's chunk it holds that whole chunk, of which only the window matters.
        layer = copy.copy(layer)
        layer.keys, layer.values = (layer._trim(excess, side) for side in (layer.keys, layer.values))
        layer._idx = layer.max_size
    return layer.state if _state_can_be_set(layer) else copy.deepcopy(vars(layer))


def _set_state(layer: Any, state: Any) -> None:
    state = copy.deepcopy(state)  # MLX assigns in place to the Python object. No data is copied.
    if _state_can_be_set(layer):
        layer.state = state
    else:
        vars(layer).update(state)


def _state_can_be_set(layer: Any) -> bool:
    return type(layer).state.fset is not None


def fill(cache: Cache, pieces: list[tuple[Slices, int]], states: States, room: int) -> None:
    """Set an empty cache from stored pieces, each with the number of its tokens to use.

    Plain layers get `room` spare tokens, so that what is computed next needs no second copy.
    """
    length = sum(count for _, count in pieces)
    for i, layer in enumerate(layers(cache)):
        if i in states:
            _set_state(layer, states[i])
            continue
        spare = room if type(layer) is KVCache else 0
        layer.keys, layer.values = (
            _join([slices[i][side][:, :, :count] for slices, count in pieces], spare) for side in (0, 1)
        )
        layer.offset = length
        if type(layer) is RotatingKVCache:
            layer._idx = length


def _join(parts: list[mx.array], spare: int) -> mx.array:
    batch, heads, _, width = parts[0].shape
    return mx.concatenate([*parts, mx.zeros((batch, heads, spare, width), parts[0].dtype)], axis=2)


def byte_count(tree: Any) -> int:
    return sum(value.nbytes for _, value in tree_flatten(tree) if isinstance(value, mx.array))


def evaluate(cache: Cache) -> None:
    mx.eval([layer.state for layer in layers(cache)])
