"""Native stand-ins for the two MLX operations that dominate a CPU pass, after matrix products.

Models look both up on the mlx module at each call. The stand-ins act only inside `active()`, on the
thread that entered it, and pass everything else to MLX.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

# A stand-in must wait for its inputs, which for less work than this costs more than it saves.
MIN_SCORES = 2048
MIN_SIGMOIDS = 4096


class _View(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), *((n, ctypes.c_ssize_t) for n in ("batch", "head", "position"))]


class _Attention(ctypes.Structure):
    _fields_ = [
        *((name, _View) for name in ("queries", "keys", "values", "mask", "out")),
        *((name, ctypes.c_int) for name in ("batch", "heads", "kv_heads", "length", "context")),
        *((name, ctypes.c_int) for name in ("key_size", "value_size", "causal")),
        ("scale", ctypes.c_float),
        ("out_of_memory", ctypes.c_int),
    ]


def _view(array: np.ndarray) -> _View:
    return _View(array.ctypes.data, *(stride // array.itemsize for stride in array.strides[:3]))


def _in_rows(array: mx.array) -> np.ndarray:
    """The array's own memory, where each position's features form a row that BLAS can read."""
    view = np.asarray(array)
    readable = view.strides[3] == view.itemsize and view.strides[2] >= view.shape[3] * view.itemsize
    return view if readable else view.copy()


def _evaluated(*arrays: Any) -> bool:
    try:
        mx.eval(*arrays)
    except ValueError as error:
        if "function transformations" in str(error):  # a user has turned mx.compile on again
            return False
        raise
    return True


class Operations:
    def __init__(self, kernels: ctypes.CDLL) -> None:
        self._kernels = kernels
        self._local = threading.local()
        self._mlx_attention = mx.fast.scaled_dot_product_attention
        self._mlx_sigmoid = mx.sigmoid
        mx.fast.scaled_dot_product_attention = self._attention
        mx.sigmoid = self._sigmoid

    @contextmanager
    def active(self) -> Iterator[None]:
        self._local.active = True
        try:
            yield
        finally:
            self._local.active = False

    def _attention(self, q: Any, k: Any, v: Any, *, scale: float, mask: Any = None, **more: Any) -> Any:
        if not (
            getattr(self._local, "active", False)
            and all(value is None for value in more.values())
            and all(array.ndim == 4 and array.dtype == mx.float32 for array in (q, k, v))
            and q.shape[0] == k.shape[0]
            and q.shape[2] <= k.shape[2]
            and (not isinstance(mask, mx.array) or mask.dtype == mx.bool_)
            and q.size // q.shape[3] * k.shape[2] >= MIN_SCORES
            and _evaluated(q, k, v, mask)
        ):
            return self._mlx_attention(q, k, v, scale=scale, mask=mask, **more)
        queries, keys, values = map(_in_rows, (q, k, v))
        batch, heads, length, key_size = queries.shape
        _, kv_heads, context, value_size = values.shape
        mask_view = _View()
        if isinstance(mask, mx.array):
            visible = np.ascontiguousarray(np.broadcast_to(np.asarray(mask), (*mask.shape[:-1], context)))
            mask_view = _view(np.broadcast_to(visible, (batch, heads, length, context)))
        # Laid out as models want it next, which makes their transpose and reshape free.
        out = np.empty((batch, length, heads, value_size), np.float32)
        job = _Attention(
            *map(_view, (queries, keys, values)), mask_view, _view(out.transpose(0, 2, 1, 3)),
            batch, heads, kv_heads, length, context, key_size, value_size, isinstance(mask, str), scale,
        )  # fmt: skip
        self._kernels.attend(ctypes.byref(job))
        if job.out_of_memory:
            raise MemoryError("no memory for attention scores")
        return mx.array(out).transpose(0, 2, 1, 3)

    def _sigmoid(self, x: Any, /, **more: Any) -> Any:
        active = getattr(self._local, "active", False) and isinstance(x, mx.array)
        if not active or more or x.dtype != mx.float32 or x.size < MIN_SIGMOIDS or not _evaluated(x):
            return self._mlx_sigmoid(x, **more)
        values = np.ascontiguousarray(np.asarray(x))
        out = np.empty_like(values)
        self._kernels.sigmoid(values.ctypes, out.ctypes, ctypes.c_size_t(values.size))
        return mx.array(out)
