"""The Gumbel noise of sampling, keyed by seed, turn and position. Its values are part of the recording format.

Each token has 32 of Philox's raw bits, which are the same on every machine and in every NumPy release.
"""

import functools
from typing import Any

import numpy as np

from mlx_notebook.engine.decoding.logits import Logits, library_of

BLOCK = 8  # the number of tokens whose bits come from one value of Philox's counter
# Jumping to one token's bits takes about as long as generating the bits of this many tokens.
JUMP_COST = 1500


class Noise:
    """One request's noise."""

    def __init__(self, seed: int, turn: int) -> None:
        self._seed, self._turn = seed, turn

    def bits(self, position: int, size: int) -> np.ndarray:
        """The bits of every token in a vocabulary of this size. The array is shared, and read-only."""
        return _all_bits(self._seed, self._turn, position, size)

    def bits_of(self, ids: np.ndarray, position: int, size: int) -> np.ndarray:
        """The same as `bits(position, size)[ids]`, and faster if the ids are few."""
        if ids.size * JUMP_COST > size:
            return self.bits(position, size)[ids]
        generator, state = self._jumper
        bits = np.empty(ids.size, np.uint32)
        for index, id in enumerate(ids.tolist()):
            state["state"]["counter"] = [id // BLOCK, 0, position, self._turn]
            generator.state = state
            bits[index] = generator.random_raw(BLOCK // 2).view(np.uint32)[id % BLOCK]
        return bits

    @functools.cached_property
    def _jumper(self) -> tuple[np.random.Philox, Any]:
        """A generator and its first state. Setting a state costs far less than making a generator."""
        generator = np.random.Philox(key=self._seed)
        return generator, generator.state


def gumbel(bits: Logits, precision: str = "float32") -> Any:
    """The noise that these bits stand for, computed where the bits are. It rises with them, from -2.82 to 16.64."""
    xp = library_of(bits)
    uniform = ((bits >> 9).astype(getattr(xp, precision)) + 0.5) * 2.0**-23
    return -xp.log(-xp.log(uniform))


# A sweep's rows often have the same seed and turn, and then reach each position in the same pass.
@functools.lru_cache(maxsize=8)
def _all_bits(seed: int, turn: int, position: int, size: int) -> np.ndarray:
    generator = np.random.Philox(key=seed, counter=np.array([0, 0, position, turn], np.uint64))
    bits = generator.random_raw((size + 1) // 2).view(np.uint32)[:size]
    bits.flags.writeable = False
    return bits
