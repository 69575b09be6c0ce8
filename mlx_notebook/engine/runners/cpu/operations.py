"""Native stand-ins for attention and the sigmoid, which after matrix products take most of a CPU pass.

Models look both up on the mlx module at each call, so we replace them there. The stand-ins act only inside
`active()`, on the thread that entered it, and pass everything else to MLX.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_notebook.engine.runners.cpu import attention

# A stand-in has to wait for its inputs to be evaluated. For less work than this, that costs more than it saves.
MIN_SCORES = 2048
MIN_SIGMOIDS = 4096


class _ThreadState(threading.local):
    active = False


def _evaluated(*arrays: Any) -> bool:
    """Evaluate the arrays if MLX allows it, which it does not while it traces a function for mx.compile."""
    try:
        mx.eval(*arrays)
    except ValueError:
        # MLX has refused the graph without computing it. The caller falls back on MLX's own operation, so a graph
        # that is really invalid is refused again when the pass is evaluated.
        return False
    return True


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
            self._local.active = False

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
            and _evaluated(q, k, v, mask)
        ):
            past, visible = (np.asarray(k), np.asarray(v)), np.asarray(mask) if has_mask else mask
            return mx.array(attention.attend(self._kernels, np.asarray(q), past, scale, visible)).swapaxes(1, 2)
        return self._mlx_attention(q, k, v, scale=scale, mask=mask, **more)

    def _sigmoid(self, x: Any, /, **more: Any) -> Any:
        active = self._local.active and isinstance(x, mx.array)
        if not active or more or x.dtype != mx.float32 or x.size < MIN_SIGMOIDS or not _evaluated(x):
            return self._mlx_sigmoid(x, **more)
        values = np.ascontiguousarray(np.asarray(x))
        out = np.empty_like(values)
        self._kernels.sigmoid(values.ctypes, out.ctypes, ctypes.c_size_t(values.size))
        return mx.array(out)
