"""Token ids that hold a common prefix only once, so that a turn need not keep its own copy of all before it."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

IDS_IN_A_BLOCK = 128


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class _Block:
    before: "_Block | None"
    ids: Sequence[int]


# A key holds the id() of the block before, so this table keeps nothing alive. That id cannot be reused while the entry
# exists, since the block refers to the one before it.
_blocks: WeakValueDictionary[tuple[int, bytes], _Block] = WeakValueDictionary()


class _SharedIds(Sequence[int]):
    """Its length is known at once. Reading any item takes time in proportion to the whole."""

    __slots__ = ("_last_block", "_length", "_rest")

    def __init__(self, ids: "array[int]") -> None:
        self._length, full = len(ids), len(ids) - len(ids) % IDS_IN_A_BLOCK
        block = None
        for start in range(0, full, IDS_IN_A_BLOCK):
            own = ids[start : start + IDS_IN_A_BLOCK]
            key = id(block), own.tobytes()
            block = _blocks.get(key) or _blocks.setdefault(key, _Block(block, own))
        self._last_block, self._rest = block, ids[full:]

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        parts: list[Sequence[int]] = [self._rest]
        block = self._last_block
        while block:
            parts.append(block.ids)
            block = block.before
        return itertools.chain.from_iterable(reversed(parts))

    def __reversed__(self) -> Iterator[int]:
        return reversed(tuple(self))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))


def shared_ids(ids: Sequence[int]) -> Sequence[int]:
    """An immutable copy, at four bytes for each id. Copies that begin alike share their full blocks."""
    return ids if isinstance(ids, _SharedIds) else _SharedIds(array("I", ids))
