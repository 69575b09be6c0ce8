"""Choosing a token: argmax(logits + temp * noise), with noise keyed by seed, turn and position.

No state is shared between draws, so a request's reply does not depend on its neighbours, and a
recorded or drafted token can be checked at any position. Recordings depend on the exact noise.
"""

import math
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_notebook.engine.loading.device import device
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.request import Options

PENALTY_WINDOW = 20  # the number of last tokens that the repetition penalty covers, as in mlx-lm
ALTERNATIVES = 5
# Further decimals of a log probability would differ from run to run, and would only lengthen recordings.
DECIMALS = 5
INVALID_NUMBERS = "The model produced invalid numbers (NaN or infinity). Check its weights."


def gumbel_noise(seed: int, turn: int, position: int, size: int) -> np.ndarray:
    """Gumbel noise made from Philox's raw bits, which are the same on every machine and in every NumPy release."""
    generator = np.random.Philox(key=seed, counter=np.array([0, 0, position, turn], np.uint64))
    bits = generator.random_raw((size + 1) // 2).view(np.uint32)[:size]
    uniform = ((bits >> 9).astype(np.float32) + 0.5) * np.float32(2.0**-23)
    return -np.log(-np.log(uniform))


def cutoff(xp: Any, logits: Any, options: Options) -> Any:
    """The lowest logit that passes top-k, top-p and min-p. `xp` is numpy or mlx.core."""
    top = logits.max()
    lowest = top + (math.log(options.min_p) if options.min_p else -math.inf)
    if 0 < options.top_k < logits.size:
        lowest = xp.maximum(lowest, xp.partition(logits, logits.size - options.top_k)[-options.top_k])
    if options.top_p < 1:
        ranked = xp.sort(logits)[::-1]
        weights = xp.exp(ranked - top)
        needed = (xp.cumsum(weights) < options.top_p * weights.sum()).sum()
        lowest = xp.maximum(lowest, ranked[xp.minimum(needed, logits.size - 1)])
    return lowest


class Sampler:
    def __init__(self, options: Options, turn: int) -> None:
        self.options = options
        self._turn = turn
        self.filters = options.temp > 0 and (options.top_k > 0 or options.top_p < 1 or options.min_p > 0)

    def restrict(self, logits: mx.array, tokens: list[int], allowed: np.ndarray | None) -> mx.array:
        """Apply the repetition penalty and the constraint."""
        if (penalty := self.options.repetition_penalty) != 1:
            recent = mx.array(tokens[-PENALTY_WINDOW:])
            seen = logits[recent]
            logits = mx.put_along_axis(logits, recent, mx.where(seen < 0, seen * penalty, seen / penalty), 0)
        return logits if allowed is None else mx.where(mx.array(allowed), logits, -mx.inf)

    def noise(self, position: int, size: int) -> np.ndarray:
        return self.options.temp * gumbel_noise(self.options.seed, self._turn, position, size)

    def choose(self, logits: mx.array, position: int) -> mx.array:
        """Choose a token. The result is lazy, so that the next pass can be queued before this one ends."""
        if self.options.temp == 0:
            return mx.argmax(logits)
        noise = mx.array(self.noise(position, logits.size))
        if self.filters:
            # On a CPU, NumPy sorts far faster than MLX. A GPU sorts fast itself, and copying would mean waiting for it.
            on_host = device().is_cpu
            lowest = float(cutoff(np, to_numpy(logits), self.options)) if on_host else cutoff(mx, logits, self.options)
            logits = mx.where(logits >= lowest, logits, -mx.inf)
        return mx.argmax(logits + noise)


def to_numpy(array: mx.array) -> np.ndarray:
    # The conversion would evaluate the array too, but would hold the GIL while it waited.
    mx.eval(array)
    return np.asarray(array)


def log_probabilities(logits: np.ndarray, id: int) -> tuple[float, list[tuple[int, float]]]:
    """The log probability of the token `id`, and the likeliest few tokens with theirs, likeliest first."""
    top = float(logits.max())
    if not math.isfinite(top):
        raise ChatError(INVALID_NUMBERS)
    total = top + math.log(np.exp(logits - top).sum())
    # Cut the logits into as many parts as there are alternatives. Every part has a logit at or above the lowest of
    # the parts' maxima, so the likeliest tokens are all at or above it too, and only those few need ranking.
    floor = logits[: logits.size // ALTERNATIVES * ALTERNATIVES].reshape(ALTERNATIVES, -1).max(axis=1).min()
    near = np.flatnonzero(logits >= floor)
    if near.size > ALTERNATIVES:
        near = near[np.argpartition(logits[near], -ALTERNATIVES)[-ALTERNATIVES:]]
    best = [(int(i), round(float(logits[i]) - total, DECIMALS)) for i in near]
    return round(float(logits[id]) - total, DECIMALS), sorted(best, key=lambda pair: (-pair[1], pair[0]))
