"""A model's scores for the next token, which are either on the host or on the device.

Host logits are finished float32 NumPy arrays, and decoding them makes no MLX call. Device logits are MLX arrays that
may still be being computed, so decoding queues its work behind them and reads back only a few numbers.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

Logits: TypeAlias = np.ndarray | mx.array  # The last axis is the vocabulary.


def library_of(logits: Logits) -> Any:
    """`numpy` or `mlx.core`. They are alike enough that each rule of decoding is written once for both."""
    return np if isinstance(logits, np.ndarray) else mx


def to_host(array: Logits) -> np.ndarray:
    """The array in NumPy, after waiting for the device if it is there. A pass that failed raises here."""
    if isinstance(array, np.ndarray):
        return array
    # The conversion would evaluate the array too, but would hold the GIL while it waited.
    mx.eval(array)
    return np.asarray(array)


def log_sum_exp(logits: np.ndarray) -> float:
    """What turns one vector of host logits into log probabilities. It is not finite if they hold NaN or infinity."""
    return _log_sum_exp(np.ascontiguousarray(logits, np.float32))


def use_log_sum_exp(function: Callable[[np.ndarray], float]) -> None:
    """Compute `log_sum_exp` with this function from now on. It is given contiguous float32 vectors.

    The last bits of NumPy's float32 `exp` depend on the processor. Decoding on the host uses it nowhere else, so with
    a function that is the same everywhere, tokens and log probabilities are too.
    """
    global _log_sum_exp
    _log_sum_exp = function


def _numpy_log_sum_exp(logits: np.ndarray) -> float:
    top = float(logits.max())
    return top + math.log(np.exp(logits - top).sum()) if math.isfinite(top) else top


_log_sum_exp: Callable[[np.ndarray], float] = _numpy_log_sum_exp
