"""Choosing a token: argmax(logits + temp * noise), among the tokens that pass the filters.

No state is shared between draws, so a request's reply does not depend on its neighbours, and a
recorded or drafted token can be checked at any position.
"""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_notebook.engine.decoding.log_probabilities import check_finite
from mlx_notebook.engine.decoding.logits import Logits, library_of, log_sum_exp
from mlx_notebook.engine.decoding.noise import LEAST_NOISE, MOST_NOISE, MOST_ORDINARY, Contenders, Noise, gumbel
from mlx_notebook.protocol.request import Options

PENALTY_WINDOW = 20  # the number of last tokens that the repetition penalty covers, as in mlx-lm


def cutoff(logits: np.ndarray, options: Options) -> float:
    """The lowest logit that passes top-k, top-p and min-p."""
    lowest = logits.max() + math.log(options.min_p) if options.min_p else -math.inf
    if 0 < options.top_k < logits.size:
        lowest = max(lowest, np.partition(logits, logits.size - options.top_k)[-options.top_k])
    if options.top_p < 1:
        # All the tokens below this floor have less than 1 - top_p between them, so only the rest need sorting.
        total = log_sum_exp(logits)
        floor = min(total + math.log((1 - options.top_p) / logits.size), logits.max())
        ranked = np.sort(logits[logits >= floor]).astype(np.float64)[::-1]
        needed = (np.cumsum(np.exp(ranked - total)) < options.top_p).sum()
        lowest = max(lowest, ranked[min(needed, ranked.size - 1)])
    return lowest


def cutoffs_on_device(logits: mx.array, options: Sequence[Options]) -> mx.array:
    """The `cutoff` of each row of logits, as a column. One sort serves all the rows."""
    size = logits.shape[1]
    lowest = logits.max(axis=1, keepdims=True) + mx.log(_column([each.min_p for each in options]))
    if not any(each.top_k or each.top_p < 1 for each in options):
        return lowest
    ranked = mx.sort(logits, axis=1)[:, ::-1]
    # With no top-p, rounding must not be what ends the sum.
    top_p = _column([each.top_p if each.top_p < 1 else math.inf for each in options])
    needed = (mx.cumsum(mx.softmax(ranked, axis=1), axis=1) < top_p).sum(axis=1, keepdims=True)
    last = mx.minimum(needed, _column([min(each.top_k or size, size) - 1 for each in options]))
    return mx.maximum(lowest, mx.take_along_axis(ranked, last, axis=1))


def choose_on_device(samplers: Sequence["Sampler"], logits: mx.array, positions: Sequence[int]) -> mx.array:
    """A token's id for each row of logits, lazily. The number of MLX's operations does not depend on the rows'."""
    options = [sampler.options for sampler in samplers]
    if not any(each.temp for each in options):
        return logits.argmax(axis=1)
    if any(sampler.filters for sampler in samplers):
        logits = mx.where(logits >= cutoffs_on_device(logits, options), logits, -math.inf)
    noises = [(sampler.noise_source, position) for sampler, position in zip(samplers, positions, strict=True)]
    # A greedy row may take any noise, since its temperature is 0. A sweep's rows often have the same.
    different = list(dict.fromkeys(noise for noise, each in zip(noises, options, strict=True) if each.temp))
    bits = np.stack([source.bits_and_prepare_next(position, logits.shape[1]) for source, position in different])
    rows = mx.array([different.index(noise) if noise in different else 0 for noise in noises])
    return (logits + _column([each.temp for each in options]) * gumbel(mx.array(bits))[rows]).argmax(axis=1)


def _column(values: list[float] | list[int]) -> mx.array:
    return mx.array(values)[:, None]


class Sampler:
    def __init__(self, options: Options, turn: int) -> None:
        self.options = options
        self.noise_source = Noise(options.seed, turn)
        self.filters = options.temp > 0 and (options.top_k > 0 or options.top_p < 1 or options.min_p > 0)

    def restrict(self, logits: Logits, tokens: list[int], allowed: np.ndarray | None, generated: int = 0) -> Logits:
        """The logits after the penalties and the constraint. The last `generated` tokens are the reply's."""
        xp = library_of(logits)
        if (penalty := self.options.repetition_penalty) != 1:
            recent, logits = xp.array(tokens[-PENALTY_WINDOW:]), xp.array(logits)
            seen = logits[recent]
            logits[recent] = xp.where(seen < 0, seen * penalty, seen / penalty)
        presence, frequency = self.options.presence_penalty, self.options.frequency_penalty
        if generated and (presence or frequency):
            counts = np.bincount(tokens[-generated:], minlength=logits.size)
            logits = logits - xp.array((presence * (counts > 0) + frequency * counts).astype(np.float32))
        return logits if allowed is None else xp.where(xp.asarray(allowed), logits, -math.inf)

    def noise(self, position: int, size: int) -> np.ndarray:
        """What is added to each logit at this position."""
        return self.options.temp * gumbel(self.noise_source.bits(position, size))

    def choose(self, logits: np.ndarray, position: int) -> int:
        if self.options.temp == 0:
            return int(logits.argmax())
        ids, bits = self._contenders(logits, position)
        # The last bits of a float32 logarithm depend on the processor. In float64 they are too small to decide.
        return int(ids[(logits[ids] + self.options.temp * gumbel(bits, "float64")).argmax()])

    def _contenders(self, logits: np.ndarray, position: int) -> Contenders:
        """The ids of the tokens that might be drawn, which are usually few, and the bits of their noise."""
        check_finite(top := float(logits.max()))
        temp, lowest = self.options.temp, cutoff(logits, self.options) if self.filters else -math.inf
        # A token can beat the likeliest only if its logit is near enough, and nearer still unless it is lucky.
        far, near = (top - temp * (most - LEAST_NOISE) for most in (MOST_NOISE, MOST_ORDINARY))
        return self.noise_source.contenders(position, logits, max(lowest, far), near)
