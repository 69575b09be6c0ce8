"""Choosing a token: argmax(logits + temp * noise), with noise keyed by seed, turn and position.

No state is shared between draws, so a request's reply does not depend on its neighbours, and a
recorded or drafted token can be checked at any position. Recordings depend on the exact noise.
"""

import math
from typing import Any

import numpy as np

from mlx_notebook.engine.decoding.logits import Logits, library_of
from mlx_notebook.protocol.request import Options

PENALTY_WINDOW = 20  # the number of last tokens that the repetition penalty covers, as in mlx-lm


def gumbel_noise(seed: int, turn: int, position: int, size: int) -> np.ndarray:
    """Gumbel noise made from Philox's raw bits, which are the same on every machine and in every NumPy release."""
    generator = np.random.Philox(key=seed, counter=np.array([0, 0, position, turn], np.uint64))
    bits = generator.random_raw((size + 1) // 2).view(np.uint32)[:size]
    uniform = ((bits >> 9).astype(np.float32) + 0.5) * np.float32(2.0**-23)
    return -np.log(-np.log(uniform))


def cutoff(logits: Logits, options: Options) -> Any:
    """The lowest logit that passes top-k, top-p and min-p."""
    xp = library_of(logits)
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

    def restrict(self, logits: Logits, tokens: list[int], allowed: np.ndarray | None) -> Logits:
        """The logits after the repetition penalty and the constraint. The argument is left as it was."""
        xp = library_of(logits)
        if (penalty := self.options.repetition_penalty) != 1:
            recent, logits = xp.array(tokens[-PENALTY_WINDOW:]), xp.array(logits)
            seen = logits[recent]
            logits[recent] = xp.where(seen < 0, seen * penalty, seen / penalty)
        return logits if allowed is None else xp.where(xp.array(allowed), logits, -math.inf)

    def noise(self, position: int, size: int) -> np.ndarray:
        return self.options.temp * gumbel_noise(self.options.seed, self._turn, position, size)

    def choose(self, logits: Logits, position: int) -> Any:
        """A token's id, as a scalar of the logits' own library. On the device it is lazy."""
        if self.options.temp == 0:
            return logits.argmax()
        xp = library_of(logits)
        if self.filters:
            logits = xp.where(logits >= cutoff(logits, self.options), logits, -math.inf)
        return (logits + xp.array(self.noise(position, logits.size))).argmax()
