"""Calling native/mlx/attention.c on NumPy arrays, each shaped (batch, head, position, feature)."""

import ctypes

import numpy as np

Pair = tuple[np.ndarray, np.ndarray]


class _View(ctypes.Structure):
    """It must match `View` in attention.c."""

    _fields_ = [("data", ctypes.c_void_p), *((n, ctypes.c_ssize_t) for n in ("batch", "head", "position"))]


class _Attention(ctypes.Structure):
    """It must match `Attention` in attention.c."""

    _fields_ = [
        *((name, _View) for name in ("queries", "keys", "values", "mask", "out")),
        *((name, ctypes.c_int) for name in ("batch", "heads", "kv_heads", "length", "context")),
        *((name, ctypes.c_int) for name in ("key_size", "value_size", "causal")),
        ("scale", ctypes.c_float),
        ("out_of_memory", ctypes.c_int),
    ]


def _view(array: np.ndarray) -> _View:
    return _View(array.ctypes.data, *(stride // array.itemsize for stride in array.strides[:3]))


def _in_rows(array: np.ndarray) -> np.ndarray:
    """The array itself if each position's features form a row that BLAS can read, and otherwise a copy."""
    readable = array.strides[3] == array.itemsize and array.strides[2] >= array.shape[3] * array.itemsize
    return array if readable else array.copy()


def attend(
    kernels: ctypes.CDLL, queries: np.ndarray, past: Pair, scale: float, mask: np.ndarray | str | None
) -> np.ndarray:
    """The output is shaped (batch, position, head, feature). Models transpose it so next, which is then free."""
    queries, keys, values = map(_in_rows, (queries, *past))
    batch, heads, length, key_size = queries.shape
    _, kv_heads, context, value_size = values.shape
    mask_view = _View()
    if isinstance(mask, np.ndarray):
        visible = np.ascontiguousarray(np.broadcast_to(mask, (*mask.shape[:-1], context)))
        mask_view = _view(np.broadcast_to(visible, (batch, heads, length, context)))
    out = np.empty((batch, length, heads, value_size), np.float32)
    job = _Attention(
        *map(_view, (queries, keys, values)), mask_view, _view(out.swapaxes(1, 2)),
        batch, heads, kv_heads, length, context, key_size, value_size, isinstance(mask, str), scale,
    )  # fmt: skip
    kernels.attend(ctypes.byref(job))
    if job.out_of_memory:
        raise MemoryError("no memory for attention scores")
    return out
