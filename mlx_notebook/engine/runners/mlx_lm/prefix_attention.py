"""Attention over a prefix that several rows share, in MLX's own operations, so that every device runs the same code.

All the rows' queries read the one copy of the prefix together. That result and the one over each row's own tokens are
then mixed by their shares of the softmax. The method is from Juravsky et al., "Hydragen", arXiv:2402.05099.

A network gets its keys from the cache and hands them to MLX's attention, with no place between for other code. So the
cache gives it a lazy copy of the prefix for every row, and a stand-in for that attention keeps the copy from ever being
computed. If a network changes its keys on the way, the copy is computed after all, for one layer at a time.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx

KeysAndValues = tuple[mx.array, mx.array]  # each shaped (row, head, position, feature)

# The prefix is read by at most about this many queries for each KV head at a time, which bounds the scores' memory.
QUERIES_AT_ONCE = 256


class _Joined(NamedTuple):
    whole: KeysAndValues
    prefix: KeysAndValues
    own: KeysAndValues


class _Latest(threading.local):
    joined: _Joined | None = None  # what this thread's network was last given


_latest, _patching = _Latest(), threading.Lock()


def join(parts: list[KeysAndValues]) -> KeysAndValues:
    """Consecutive runs of tokens as one, lazily. A part with one row stands for every row."""
    if len(parts) == 1:
        return parts[0]
    rows = max(len(keys) for keys, _ in parts)
    keys, values = (
        mx.concatenate([mx.broadcast_to(part, (rows, *part.shape[1:])) for part in side], axis=2)
        for side in zip(*parts, strict=True)
    )
    return keys, values


def after_prefix(prefix: list[KeysAndValues], own: KeysAndValues) -> KeysAndValues:
    """What a cache gives a network, whose attention can then read the prefix apart from the rest."""
    if not prefix or len(own[0]) == 1:
        return join([*prefix, own])
    shared = join(prefix)
    _latest.joined = _Joined(join([shared, own]), shared, own)
    return _latest.joined.whole


@contextmanager
def prefixes_read_once() -> Iterator[None]:
    """Call a network within it. Any other use of MLX's attention, on any thread, is passed on as it is."""
    with _patching:
        usual = mx.fast.scaled_dot_product_attention
        mx.fast.scaled_dot_product_attention = functools.partial(_stand_in, usual)
        try:
            yield
        finally:
            mx.fast.scaled_dot_product_attention, _latest.joined = usual, None


def _stand_in(usual: Callable[..., mx.array], q: Any, k: Any, v: Any, *, scale: float, **more: Any) -> mx.array:
    joined, mask = _latest.joined, more.get("mask")
    is_ours = joined and joined.whole[0] is k and joined.whole[1] is v
    is_plain = isinstance(mask, mx.array) and mask.dtype == mx.bool_ and mask.shape[-3:-2] in ((), (1,))
    if joined and is_ours and is_plain and more.get("sinks") is None:
        return attend_after_prefix(q, joined.prefix, joined.own, scale, mask)
    return usual(q, k, v, scale=scale, **more)


def attend_after_prefix(
    queries: mx.array, prefix: KeysAndValues, own: KeysAndValues, scale: float, mask: mx.array
) -> mx.array:
    """`mask` says which tokens of the prefix and of a row's own each query sees. It is the same for every head."""
    rows, heads, length, _ = queries.shape
    _, kv_heads, shared, _ = prefix[0].shape
    # From here on the KV head comes first, so that all the queries which read one head are one matrix.
    scaled = mx.unflatten(queries.astype(mx.float32) * scale, 1, (kv_heads, -1)).swapaxes(0, 1)
    mask = mx.broadcast_to(mask, (rows, 1, length, mask.shape[-1]))
    near, near_total = _attend(scaled, own[0].swapaxes(0, 1), own[1].swapaxes(0, 1), mask[..., shared:])
    keys, values = prefix[0][0, :, None].astype(mx.float32), prefix[1][0, :, None]
    step = max(QUERIES_AT_ONCE * kv_heads // (heads * length), 1)
    results: list[list[mx.array]] = []
    for first in range(0, rows, step):
        # Left to itself, MLX would compute the scores of many steps before it frees those of any.
        some = mx.depends(scaled[:, first : first + step], results[-1]) if results else scaled[:, :step]
        results.append(list(_attend(some, keys, values, mask[first : first + step, ..., :shared])))
    far, far_total = (mx.concatenate(each, axis=1) for each in map(list, zip(*results, strict=True)))
    mixed = near + (far - near) * mx.sigmoid(far_total - near_total)
    return mixed.swapaxes(0, 1).flatten(1, 2).astype(queries.dtype)


def _attend(queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array) -> tuple[mx.array, mx.array]:
    """The float32 result, and the log-sum-exp of the scores.

    The queries are shaped (KV head, row, head of the group, position, feature). The keys and values are shaped
    (KV head, row, position, feature), and have a row for each of the queries' or one for all.
    """
    *outer, size = queries.shape
    scores = (queries.reshape(*keys.shape[:2], -1, size) @ keys.swapaxes(-1, -2)).reshape(*outer, -1)
    scores = mx.where(mask, scores, mx.finfo(mx.float32).min)
    weights = mx.softmax(scores, axis=-1).astype(values.dtype).reshape(*values.shape[:2], -1, values.shape[2])
    return (weights @ values).reshape(*outer, -1).astype(mx.float32), mx.logsumexp(scores, axis=-1, keepdims=True)
