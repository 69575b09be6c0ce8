"""Keys and values in pages of 32 tokens, as the `RowCache` and `Block` that the store and the scheduler use.

A full page never changes, so rows and the store share it and nothing is copied. Only the tokens on a page that is
partly used are copied, and the store holds those without the page's empty room. A hybrid model's row also has a
state, which each pass changes in place, so that is always copied.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from mlx_notebook.engine.kv.row_cache import Arrays, Block, Snapshot
from mlx_notebook.engine.runners.fused.structs import PAGE_TOKENS, aligned_zeros


class CacheShape(NamedTuple):
    heads: int  # the KV heads of all layers together
    head_size: int
    state_floats: int

    @property
    def page_floats(self) -> int:
        return self.heads * 2 * PAGE_TOKENS * self.head_size

    def bytes_for(self, tokens: int) -> int:
        """The size of the pages that hold this many tokens."""
        return -(-tokens // PAGE_TOKENS) * self.page_floats * 4

    def row_bytes(self, tokens: int) -> int:
        return self.bytes_for(tokens) + self.state_floats * 4


@dataclass(eq=False, slots=True)
class Piece:
    """Consecutive tokens that lie within one page."""

    keys: np.ndarray  # (head, feature, token)
    values: np.ndarray  # (head, token, feature)

    def __len__(self) -> int:
        return self.values.shape[1]

    def view(self, start: int, end: int) -> "Piece":
        """Its tokens from `start` up to `end`. If those are all of them, it is the piece itself."""
        return self if end - start == len(self) else Piece(self.keys[:, :, start:end], self.values[:, start:end])

    def cut(self, start: int, end: int) -> "Piece":
        """As `view`, but a part is copied, so that it keeps no more memory alive than it counts."""
        part = self.view(start, end)
        return part if part is self else Piece(part.keys.copy(), part.values.copy())


class Page(Piece):
    """A whole page, laid out as native/fused/model.h says."""

    __slots__ = ("address",)

    def __init__(self, shape: CacheShape) -> None:
        memory = aligned_zeros(shape.page_floats * 4).view(np.float32).reshape(shape.heads, 2, -1)
        self.values = memory[:, 0].reshape(shape.heads, PAGE_TOKENS, shape.head_size)
        self.keys = memory[:, 1].reshape(shape.heads, shape.head_size, PAGE_TOKENS)
        self.address: int = memory.ctypes.data

    def write(self, start: int, piece: Piece) -> None:
        self.keys[:, :, start : start + len(piece)] = piece.keys
        self.values[:, start : start + len(piece)] = piece.values


def _overlaps(pieces: list[Piece], start: int, end: int) -> list[tuple[Piece, int, int]]:
    """The pieces that hold the tokens from `start` up to `end`, each with that range in its own terms."""
    found, first = [], 0
    for piece in pieces:
        if first >= end:
            break
        if (size := len(piece)) > start - first:
            found.append((piece, max(start - first, 0), min(end - first, size)))
        first += size
    return found


@dataclass
class PagedBlock:
    pieces: list[Piece]

    @property
    def nbytes(self) -> int:
        return sum(2 * piece.keys.nbytes for piece in self.pieces)

    def evaluate(self) -> None:
        """Its copies were made at once."""

    def cut(self, start: int, end: int) -> "PagedBlock":
        return PagedBlock([piece.cut(first, last) for piece, first, last in _overlaps(self.pieces, start, end)])

    def to_arrays(self) -> Arrays:
        """Views of its pieces, by side and number."""
        return {
            f"{side}.{number}": getattr(piece, side)
            for number, piece in enumerate(self.pieces)
            for side in ("keys", "values")
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays, shape: CacheShape) -> "PagedBlock":
        pieces = []
        for number in range(len(arrays) // 2):
            piece = Piece(arrays[f"keys.{number}"], arrays[f"values.{number}"])
            if len(piece) == PAGE_TOKENS:
                (page := Page(shape)).write(0, piece)
                pieces.append(cast(Piece, page))
            else:
                pieces.append(Piece(piece.keys.copy(), piece.values.copy()))
        return cls(pieces)


@dataclass
class State:
    floats: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.floats.nbytes

    def evaluate(self) -> None:
        """Its copy was made at once."""

    def to_arrays(self) -> Arrays:
        return {"state": self.floats}


def from_arrays(arrays: Arrays, shape: CacheShape) -> Snapshot:
    return State(arrays["state"]) if "state" in arrays else PagedBlock.from_arrays(arrays, shape)


class PagedCache:
    def __init__(self, shape: CacheShape) -> None:
        self.length = 0
        self.pages: list[Page] = []
        self.is_sliceable = not shape.state_floats
        self._shape = shape
        self._state = aligned_zeros(shape.state_floats * 4).view(np.float32)
        self.state_address: int = self._state.ctypes.data

    def make_room(self, count: int) -> None:
        """Add the pages that `count` more tokens need."""
        while len(self.pages) * PAGE_TOKENS < self.length + count:
            self.pages.append(Page(self._shape))

    def fork(self) -> "PagedCache":
        """A cache of the same tokens, which can grow without changing this one."""
        other = PagedCache(self._shape)
        other._state[:] = self._state
        for piece, start, end in _overlaps(list(self.pages), 0, self.length):
            other._append(piece.view(start, end))
        return other

    def copy_block(self, start: int, end: int) -> PagedBlock:
        return PagedBlock(list(self.pages)).cut(start, end)

    def copy_state(self) -> State | None:
        return None if self.is_sliceable else State(self._state.copy())

    def fill(self, blocks: list[tuple[Block, int]], state: Snapshot | None, upcoming: int) -> None:
        # The store's key names the runner, so these can only be blocks that this module made.
        if state:
            self._state[:] = cast(State, state).floats
        for block, count in blocks:
            for piece, start, end in _overlaps(cast(PagedBlock, block).pieces, 0, count):
                self._append(piece.view(start, end))

    def trim(self, count: int) -> None:
        was_full = self.length // PAGE_TOKENS
        self.length -= count
        index, used = divmod(self.length, PAGE_TOKENS)
        last = self.pages[index] if used else None
        if last is not None and index < was_full:
            # The page was full, so others may hold it, and this cache must write to a copy.
            kept, last = last.view(0, used), Page(self._shape)
            last.write(0, kept)
        self.pages[index:] = [] if last is None else [last]

    def _append(self, piece: Piece) -> None:
        if isinstance(piece, Page) and self.length == len(self.pages) * PAGE_TOKENS:
            self.pages.append(piece)
        else:
            self.make_room(len(piece))
            self.pages[-1].write(self.length % PAGE_TOKENS, piece)
        self.length += len(piece)
