"""The Gumbel noise of sampling, keyed by seed, turn and position. Its values are part of the recording format.

Each token has 32 of Philox's raw bits, which are the same on every machine and in every NumPy release.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_notebook.engine.decoding.logits import Logits, library_of
from mlx_notebook.worker import Worker

LEAST_NOISE, MOST_NOISE = -2.82, 16.64  # No token's noise is outside these.
# One token in 256 has bits this high, and is called lucky. No other has more noise than the second of these.
LUCKY_BITS, MOST_ORDINARY = 0xFF000000, 5.55
Contenders = tuple[np.ndarray, np.ndarray]  # tokens' ids, and their bits
_ahead = Worker("noise", idle_seconds=1)


@dataclass(frozen=True)
class Noise:
    """One request's noise."""

    seed: int
    turn: int

    def bits(self, position: int, size: int) -> np.ndarray:
        """The bits of every token in a vocabulary of this size. The array is shared, and read-only."""
        return _all_bits(self.seed, self.turn, position, size)

    def bits_and_prepare_next(self, position: int, size: int) -> np.ndarray:
        """As `bits`. Another thread then makes the next position's, so that a GPU need not wait for them."""
        _ahead.post(self.bits, position + 1, size)
        return self.bits(position, size)

    def contenders(self, position: int, logits: np.ndarray, lowest: float, near: float) -> Contenders:
        """The tokens whose logit is at least `lowest`, and is at least `near` too unless they are lucky."""
        return _find_contenders(self, position, logits, lowest, near)


def use_contenders(function: Callable[[Noise, int, np.ndarray, float, float], Contenders]) -> None:
    """Find contenders with this function from now on, which need not make the other tokens' bits."""
    global _find_contenders
    _find_contenders = function


def _numpy_contenders(noise: Noise, position: int, logits: np.ndarray, lowest: float, near: float) -> Contenders:
    bits = noise.bits(position, logits.size)
    ids = np.flatnonzero(((bits >= LUCKY_BITS) | (logits >= np.float32(near))) & (logits >= np.float32(lowest)))
    return ids, bits[ids]


_find_contenders: Callable[[Noise, int, np.ndarray, float, float], Contenders] = _numpy_contenders


def gumbel(bits: Logits, precision: str = "float32") -> Any:
    """The noise that these bits stand for, computed where the bits are. It rises with them."""
    xp = library_of(bits)
    uniform = ((bits >> 9).astype(getattr(xp, precision)) + 0.5) * 2.0**-23
    return -xp.log(-xp.log(uniform))


# A sweep's rows often have the same seed and turn, and then reach each position in the same pass. If they do
# not, this holds two positions for each row of a usual batch.
@functools.lru_cache(maxsize=64)
def _all_bits(seed: int, turn: int, position: int, size: int) -> np.ndarray:
    generator = np.random.Philox(key=seed, counter=np.array([0, 0, position, turn], np.uint64))
    bits = generator.random_raw((size + 1) // 2).view(np.uint32)[:size]
    bits.flags.writeable = False
    return bits
