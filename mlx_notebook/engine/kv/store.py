"""Computed prefixes, in one radix tree for each model, under one byte budget."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import mlx.core as mx

from mlx_notebook.engine.kv.prefixes import common_prefix
from mlx_notebook.engine.runners.mlx_lm import layer_caches as layers
from mlx_notebook.engine.runners.mlx_lm.layer_caches import Cache, Slices, States

# A sweep's rows are many and seldom continued. Of their short ends, which are cheap to compute again,
# only the latest stay, so that a long sweep neither fills the budget nor evicts anyone's chat.
DISPOSABLE_TOKENS, DISPOSABLE_KEPT = 256, 128


@dataclass(eq=False)
class Checkpoint:
    """The layers that cannot be sliced, as they were at the end of `segment`."""

    segment: "Segment"
    states: States
    nbytes: int


@dataclass(eq=False)
class Segment:
    """A run of tokens, with the keys and values of the layers that can be sliced."""

    parent: "Segment | None"
    tokens: list[int]
    slices: Slices
    complete: bool  # it has every layer, so a cache can be rebuilt at any of its tokens
    disposable: bool = False
    checkpoint: Checkpoint | None = None
    children: dict[int, "Segment"] = field(default_factory=dict)
    nbytes: int = 0


@dataclass
class Match:
    path: list[tuple[Segment, int]]  # each with the number of its tokens that match
    usable: int  # tokens at which a cache can be rebuilt
    checkpoint: Checkpoint | None

    @property
    def shared(self) -> int:
        return sum(count for _, count in self.path)

    @property
    def nbytes(self) -> int:
        return sum(segment.nbytes for segment, _ in self.path) + (self.checkpoint.nbytes if self.checkpoint else 0)

    @property
    def departs(self) -> bool:
        """Whether a stored prompt goes on differently where this match ends."""
        if not self.path:
            return False
        segment, count = self.path[-1]
        return count < len(segment.tokens) or bool(segment.children)


class KVStore:
    def __init__(self, budget: int) -> None:
        self.nbytes = 0
        self.evictions = 0
        self._budget = budget
        self._roots: dict[Hashable, Segment] = {}
        # Least recently used first. A segment always comes after its children and its checkpoint,
        # so the first entry has neither, and eviction takes constant time.
        self._recent: OrderedDict[Segment | Checkpoint, None] = OrderedDict()
        self._disposable: OrderedDict[Segment, None] = OrderedDict()

    def resize(self, budget: int) -> None:
        self._budget = max(budget, 0)
        while self._recent and self.nbytes > self._budget:
            self._remove(next(iter(self._recent)))
            self.evictions += 1

    def match(self, model: Hashable, tokens: list[int]) -> Match:
        match = Match([], 0, None)
        segment, at, complete = self._roots.get(model), 0, True
        while segment and at < len(tokens) and (segment := segment.children.get(tokens[at])):
            count = common_prefix(segment.tokens, tokens[at : at + len(segment.tokens)])
            match.path.append((segment, count))
            at += count
            whole = count == len(segment.tokens)
            complete = complete and segment.complete
            if complete:
                match.usable = at
            elif whole and segment.checkpoint:
                match.usable, match.checkpoint = at, segment.checkpoint
            if not whole:
                break
        return match

    def restore(self, match: Match, cache: Cache, room: int) -> None:
        """Fill an empty cache with the match's usable tokens."""
        pieces, left = [], match.usable
        for segment, count in match.path:
            if left:
                pieces.append((segment.slices, count))
                left -= count
        if pieces:
            layers.fill(cache, pieces, match.checkpoint.states if match.checkpoint else {}, room)
            self._touch(match.path[len(pieces) - 1][0], match.checkpoint)

    def insert(self, model: Hashable, tokens: list[int], cache: Cache, from_sweep: bool = False) -> None:
        """Keep a cache that holds exactly `tokens`, unless it alone would exceed the budget."""
        match = self.match(model, tokens)
        if match.usable == len(tokens):
            if match.path:
                self._touch(match.path[-1][0], match.checkpoint)
            return
        shared = match.shared
        slices = layers.copy_slices(cache, len(tokens), shared, len(tokens))
        states = layers.copy_states(cache, len(tokens))
        kept = sum(segment.nbytes * count // len(segment.tokens) for segment, count in match.path)
        if kept + layers.byte_count([slices, states]) > self._budget:
            return
        # Computed before the tree changes, so that a failure leaves it as it was.
        mx.eval(slices, states)

        end = self._roots.setdefault(model, Segment(None, [], {}, True))
        if match.path:
            end = self._split(*match.path[-1])
        if not states:
            self._complete(end, shared, cache, len(tokens))
        if shared < len(tokens):
            disposable = from_sweep and len(tokens) - shared < DISPOSABLE_TOKENS
            end = self._attach(Segment(end, tokens[shared:], slices, not states, disposable))
            if disposable:
                self._disposable[end] = None
        if states:
            end.checkpoint = Checkpoint(end, states, layers.byte_count(states))
            self.nbytes += end.checkpoint.nbytes
        self._touch(end, end.checkpoint)
        self._dispose()
        self.resize(self._budget)

    def drop(self, model: Hashable) -> None:
        if root := self._roots.pop(model, None):
            for entry in reversed(list(_entries(root))):
                self._remove(entry)

    def check(self) -> None:
        """Raise if the byte count or the eviction order is wrong."""
        entries = [entry for root in self._roots.values() for entry in _entries(root)]
        held = layers.byte_count([e.states if isinstance(e, Checkpoint) else e.slices for e in entries])
        if held != self.nbytes or held > self._budget:
            raise AssertionError(f"counted {self.nbytes} bytes, holding {held}, budget {self._budget}")
        rank = {entry: index for index, entry in enumerate(self._recent)}
        if set(rank) != set(entries):
            raise AssertionError("the eviction order and the tree hold different entries")
        for entry in entries:
            owner = entry.segment if isinstance(entry, Checkpoint) else entry.parent
            if owner in rank and rank[owner] < rank[entry]:
                raise AssertionError("a segment would be evicted before what depends on it")

    def _dispose(self) -> None:
        while len(self._disposable) > DISPOSABLE_KEPT:
            segment, _ = self._disposable.popitem(last=False)
            while segment.parent and segment.disposable and not segment.children and segment not in self._disposable:
                if segment.checkpoint:
                    self._remove(segment.checkpoint)
                self._remove(segment)
                segment = segment.parent

    def _attach(self, segment: Segment) -> Segment:
        if segment.parent:
            segment.parent.children[segment.tokens[0]] = segment
        self._set_slices(segment, segment.slices)
        return segment

    def _set_slices(self, segment: Segment, slices: Slices) -> None:
        nbytes = layers.byte_count(slices)
        self.nbytes += nbytes - segment.nbytes
        segment.slices, segment.nbytes = slices, nbytes

    def _split(self, segment: Segment, count: int) -> Segment:
        """The segment that ends after `count` of this one's tokens."""
        if count == len(segment.tokens):
            return segment
        first, rest = (
            layers.cut(segment.slices, 0, count),
            layers.cut(segment.slices, count, len(segment.tokens)),
        )
        mx.eval(first, rest)
        head = self._attach(
            Segment(segment.parent, segment.tokens[:count], first, segment.complete, segment.disposable)
        )
        segment.parent, segment.tokens, segment.slices = head, segment.tokens[count:], rest
        self._attach(segment)
        self._touch(head, None)
        return head

    def _complete(self, segment: Segment, end: int, cache: Cache, length: int) -> None:
        """Give the path its sliding layers, which a prompt stored from past the window lacked."""
        while segment.parent:
            start = end - len(segment.tokens)
            if not segment.complete:
                slices = layers.copy_slices(cache, length, start, end)
                mx.eval(slices)
                self._set_slices(segment, slices)
                segment.complete = True
            segment, end = segment.parent, start

    def _touch(self, segment: Segment, checkpoint: Checkpoint | None) -> None:
        entries: list[Segment | Checkpoint] = [checkpoint] if checkpoint else []
        while segment.parent:
            entries.append(segment)
            segment = segment.parent
        for entry in entries:
            self._recent[entry] = None
            self._recent.move_to_end(entry)

    def _remove(self, entry: Segment | Checkpoint) -> None:
        del self._recent[entry]
        self.nbytes -= entry.nbytes
        if isinstance(entry, Checkpoint):
            entry.segment.checkpoint = None
        elif entry.parent:
            del entry.parent.children[entry.tokens[0]]
            self._disposable.pop(entry, None)


def _entries(root: Segment) -> Iterator[Segment | Checkpoint]:
    """Everything under a root, each entry before those that depend on it."""
    stack = list(root.children.values())
    while stack:
        segment = stack.pop()
        yield segment
        if segment.checkpoint:
            yield segment.checkpoint
        stack.extend(segment.children.values())
