"""Choosing a token: argmax(logits + temp * noise), among the tokens that pass the filters.

No state is shared between draws, so a request's reply does not depend on its neighbours, and a
recorded or drafted token can be checked at any position.
"""

import math
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_notebook.engine.decoding.log_probabilities import check_finite
from mlx_notebook.engine.decoding.logits import Logits, library_of, log_sum_exp
from mlx_notebook.engine.decoding.noise import Noise, gumbel
from mlx_notebook.protocol.request import Options

PENALTY_WINDOW = 20  # the number of last tokens that the repetition penalty covers, as in mlx-lm
# One token in 256 has bits this high. The noise of the others lies between -2.82 and 5.55, which is its spread.
LUCKY_BITS, ORDINARY_SPREAD = 0xFF000000, 8.4


def cutoff(logits: Logits, options: Options) -> Any:
    """The lowest logit that passes top-k, top-p and min-p."""
    xp = library_of(logits)
    lowest = logits.max() + math.log(options.min_p) if options.min_p else -math.inf
    if 0 < options.top_k < logits.size:
        lowest = xp.maximum(lowest, xp.partition(logits, logits.size - options.top_k)[-options.top_k])
    if options.top_p < 1:
        lowest = xp.maximum(lowest, _top_p_cutoff(logits, options.top_p))
    return lowest


def _top_p_cutoff(logits: Logits, top_p: float) -> Any:
    xp = library_of(logits)
    total: Any
    if isinstance(logits, np.ndarray):
        # All the tokens below this floor have less than 1 - top_p between them, so only the rest need sorting.
        total = log_sum_exp(logits)
        floor = min(total + math.log((1 - top_p) / logits.size), logits.max())
        ranked: Any = np.sort(logits[logits >= floor]).astype(np.float64)[::-1]
    else:
        total, ranked = mx.logsumexp(logits), mx.sort(logits)[::-1]
    needed = (xp.cumsum(xp.exp(ranked - total)) < top_p).sum()
    return ranked[xp.minimum(needed, ranked.size - 1)]


class Sampler:
    def __init__(self, options: Options, turn: int) -> None:
        self.options = options
        self._noise = Noise(options.seed, turn)
        self.filters = options.temp > 0 and (options.top_k > 0 or options.top_p < 1 or options.min_p > 0)

    def restrict(self, logits: Logits, tokens: list[int], allowed: np.ndarray | None) -> Logits:
        """The logits after the repetition penalty and the constraint. The argument is left as it was."""
        xp = library_of(logits)
        if (penalty := self.options.repetition_penalty) != 1:
            recent, logits = xp.array(tokens[-PENALTY_WINDOW:]), xp.array(logits)
            seen = logits[recent]
            logits[recent] = xp.where(seen < 0, seen * penalty, seen / penalty)
        return logits if allowed is None else xp.where(xp.asarray(allowed), logits, -math.inf)

    def noise(self, position: int, size: int) -> np.ndarray:
        """What is added to each logit at this position."""
        return self.options.temp * gumbel(self._noise.bits(position, size))

    def choose(self, logits: Logits, position: int) -> Any:
        """A token's id, as a scalar of the logits' own library. On the device it is lazy."""
        if self.options.temp == 0:
            return logits.argmax()
        if isinstance(logits, np.ndarray):
            ids, bits = self._contenders(logits, position)
            # The last bits of a float32 logarithm depend on the processor. In float64 they are too small to decide.
            return ids[(logits[ids] + self.options.temp * gumbel(bits, "float64")).argmax()]
        if self.filters:
            logits = mx.where(logits >= cutoff(logits, self.options), logits, -math.inf)
        return (logits + self.options.temp * gumbel(mx.array(self._noise.bits(position, logits.size)))).argmax()

    def _contenders(self, logits: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the tokens that might be drawn, which are usually few, and the bits of their noise."""
        check_finite(top := float(logits.max()))
        if self.filters:
            ids = np.flatnonzero(logits >= np.float32(cutoff(logits, self.options)))
            return ids, self._noise.bits_of(ids, position, logits.size)
        # A token with ordinary noise can beat the likeliest only if its logit is near enough.
        bits = self._noise.bits(position, logits.size)
        ids = np.flatnonzero((bits >= LUCKY_BITS) | (logits >= top - self.options.temp * ORDINARY_SPREAD))
        return ids, bits[ids]
