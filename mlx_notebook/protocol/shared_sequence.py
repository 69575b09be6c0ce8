"""Sequences that hold a common beginning only once, so that a turn need not keep its own copy of all before it."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")
IDS_IN_A_BLOCK = 128
OBJECTS_IN_A_BLOCK = 32


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class _Block:
    before: "_Block | None"
    items: Sequence[Any]


# Keys hold ids and not references, so this table keeps nothing alive. An id cannot be reused while its entry exists,
# since the block refers to the block before it and to its items.
_blocks: WeakValueDictionary[tuple[int, int, bytes], _Block] = WeakValueDictionary()


class SharedSequence(Sequence[T]):
    """An immutable sequence. Those that begin alike share their full blocks, and each owns only its last few items.

    Its length is known at once. Reading any item takes time in proportion to the whole.
    """

    __slots__ = ("_last_block", "_length", "_rest")

    def __init__(self, items: Sequence[T], block_size: int, numbers: "array[int]") -> None:
        """`numbers` has one number for each item, which is the same only for items that can stand for each other."""
        self._length, full = len(items), len(items) - len(items) % block_size
        block = None
        for start in range(0, full, block_size):
            key = id(block), block_size, numbers[start : start + block_size].tobytes()
            block = _blocks.get(key) or _blocks.setdefault(key, _Block(block, items[start : start + block_size]))
        self._last_block, self._rest = block, items[full:]

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(reversed(list(self._parts_from_the_end())))

    def __reversed__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(map(reversed, self._parts_from_the_end()))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def _parts_from_the_end(self) -> Iterator[Sequence[T]]:
        yield self._rest
        block = self._last_block
        while block:
            yield block.items
            block = block.before


def shared_ids(ids: Sequence[int]) -> Sequence[int]:
    """Token ids, which take four bytes each and are shared by value."""
    packed = array("I", ids)
    return SharedSequence(packed, IDS_IN_A_BLOCK, packed)


def shared_objects(objects: Sequence[T]) -> Sequence[T]:
    """Objects, which are shared by identity. A few stay a plain tuple."""
    if isinstance(objects, SharedSequence) or len(objects) < OBJECTS_IN_A_BLOCK:
        return objects
    return SharedSequence(tuple(objects), OBJECTS_IN_A_BLOCK, array("Q", map(id, objects)))
