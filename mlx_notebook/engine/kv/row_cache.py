"""What the store and the scheduler need of a runner's keys and values. How they are held is up to the runner.

A layer is *sliceable* while it holds one key and one value for every token so far. That is always so for plain
attention, and so for sliding attention until its window is full. Any other layer has only a *state*, which is valid
at exactly the position where it was copied.
"""

from typing import Protocol

import numpy as np

Arrays = dict[str, np.ndarray]


class Snapshot(Protocol):
    """A copy of part of a cache, which later passes never change."""

    @property
    def nbytes(self) -> int:
        """Its size, which is known before `evaluate`, so that a copy too large to keep need never be made."""

    def evaluate(self) -> None:
        """Finish making the copy, so that it no longer keeps the original alive."""

    def to_arrays(self) -> Arrays:
        """Its content, for the disk and for the runner's `from_arrays`.

        Another thread reads the arrays and frees them, so they must never change, and must not be views of MLX's.
        """


class Block(Snapshot, Protocol):
    """The sliceable layers' keys and values for a run of tokens."""

    def cut(self, start: int, end: int) -> "Block":
        """A copy of its tokens from `start` up to `end`."""


class RowCache(Protocol):
    """One row's keys and values. While the row is in a batch, only `length` may be used, unless it is alone there."""

    @property
    def length(self) -> int:
        """The number of tokens that it holds."""

    @property
    def is_sliceable(self) -> bool:
        """Whether every layer is sliceable now."""

    def copy_block(self, start: int, end: int) -> Block:
        """The sliceable layers, for the tokens from `start` up to `end`."""

    def copy_state(self) -> Snapshot | None:
        """The other layers as they are now, or None if there are none."""

    def fill(self, blocks: list[tuple[Block, int]], state: Snapshot | None, upcoming: int) -> None:
        """Fill an empty cache from consecutive blocks, each with the number of its tokens to use.

        `upcoming` more tokens are about to be computed, which a cache may want to leave room for.
        """

    def trim(self, count: int) -> None:
        """Forget the last tokens. Only for the caches of a runner whose `trims` is true."""
