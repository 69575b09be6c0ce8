"""Native stand-ins for attention and the sigmoid, which after matrix products take most of a CPU pass.

Models look both up on the mlx module at each call, so we replace them there. The stand-ins act only inside
`active()`, on the thread that entered it, and pass everything else to MLX.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_notebook.engine.runners.cpu import attention

KeysAndValues = tuple[mx.array, mx.array]

# A stand-in has to wait for its inputs to be evaluated. For less work than this, that costs more than it saves.
MIN_SCORES = 2048
MIN_SIGMOIDS = 4096


class _Joined(NamedTuple):
    """The lazy keys and values that a model was last given, and the two parts that they would be joined from."""

    whole: KeysAndValues
    prefix: KeysAndValues
    own: KeysAndValues


class _ThreadState(threading.local):
    active = False
    joined: _Joined | None = None


def _evaluated(*arrays: Any) -> bool:
    """Evaluate the arrays if MLX allows it, which it does not while it traces a function for mx.compile."""
    try:
        mx.eval(*arrays)
    except ValueError:
        # MLX has refused the graph without computing it. The caller falls back on MLX's own operation, so a graph
        # that is really invalid is refused again when the pass is evaluated.
        return False
    return True


def _to_numpy(pair: KeysAndValues) -> attention.Pair:
    return np.asarray(pair[0]), np.asarray(pair[1])


def after_prefix(prefix: KeysAndValues, own: KeysAndValues) -> KeysAndValues:
    """A prefix that all rows share, followed by each row's own keys and values. The result is lazy."""
    keys, values = (
        mx.concatenate([mx.broadcast_to(first, (len(rest), *first.shape[1:])), rest], axis=2)
        for first, rest in zip(prefix, own, strict=True)
    )
    return keys, values


class Operations:
    def __init__(self, kernels: ctypes.CDLL) -> None:
        self._kernels = kernels
        self._local = _ThreadState()
        self._mlx_attention = mx.fast.scaled_dot_product_attention
        self._mlx_sigmoid = mx.sigmoid

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Within it, the mlx module holds the stand-ins."""
        mx.fast.scaled_dot_product_attention, mx.sigmoid = self._attention, self._sigmoid
        try:
            yield
        finally:
            mx.fast.scaled_dot_product_attention, mx.sigmoid = self._mlx_attention, self._mlx_sigmoid

    @contextmanager
    def active(self) -> Iterator[None]:
        self._local.active = True
        try:
            yield
        finally:
            self._local.active, self._local.joined = False, None

    def after_prefix(self, prefix: KeysAndValues, own: KeysAndValues) -> KeysAndValues:
        """As the function. If the model passes the result straight to attention, that reads the parts uncopied."""
        keys, values = after_prefix(prefix, own)
        self._local.joined = _Joined((keys, values), prefix, own)
        return keys, values

    def _attention(self, q: Any, k: Any, v: Any, *, scale: float, mask: Any = None, **more: Any) -> Any:
        has_mask = isinstance(mask, mx.array)
        if (
            self._local.active
            and all(value is None for value in more.values())
            and all(array.ndim == 4 and array.dtype == mx.float32 for array in (q, k, v))
            and q.shape[0] == k.shape[0]
            and q.shape[2] <= k.shape[2]
            and (not has_mask or mask.dtype == mx.bool_)
            and q.size // q.shape[3] * k.shape[2] >= MIN_SCORES
        ):
            out = self._attend_in_parts(q, k, v, scale, mask) if has_mask else None
            if out is None and _evaluated(q, k, v, mask):
                visible = np.asarray(mask) if has_mask else mask
                out, _ = attention.attend(self._kernels, np.asarray(q), _to_numpy((k, v)), scale, visible)
            if out is not None:
                return mx.array(out).swapaxes(1, 2)
        return self._mlx_attention(q, k, v, scale=scale, mask=mask, **more)

    def _attend_in_parts(self, q: mx.array, k: mx.array, v: mx.array, scale: float, mask: mx.array) -> Any:
        """The attention's output if `k` and `v` came unchanged from `after_prefix`, and otherwise None."""
        joined = self._local.joined
        if not (joined and joined.whole[0] is k and joined.whole[1] is v and _evaluated(q, joined[1:], mask)):
            return None
        visible, length = np.asarray(mask), joined.prefix[0].shape[2]
        if not visible[..., :length].all():
            return None
        prefix, own = _to_numpy(joined.prefix), _to_numpy(joined.own)
        return attention.attend_after_prefix(self._kernels, np.asarray(q), prefix, own, scale, visible[..., length:])

    def _sigmoid(self, x: Any, /, **more: Any) -> Any:
        active = self._local.active and isinstance(x, mx.array)
        if not active or more or x.dtype != mx.float32 or x.size < MIN_SIGMOIDS or not _evaluated(x):
            return self._mlx_sigmoid(x, **more)
        values = np.ascontiguousarray(np.asarray(x))
        out = np.empty_like(values)
        self._kernels.sigmoid(values.ctypes, out.ctypes, ctypes.c_size_t(values.size))
        return mx.array(out)
