"""The nodes of the store's trees, in which prompts that begin alike hold their common beginning once."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from mlx_notebook.engine.kv.prefixes import common_prefix
from mlx_notebook.engine.kv.row_cache import Block, Snapshot


@dataclass(eq=False)
class Root:
    children: dict[int, "Segment"] = field(default_factory=dict)  # by their first key


@dataclass(eq=False)
class Segment:
    """A run of tokens, with the keys and values of the layers that can be sliced."""

    parent: "Segment | Root"
    keys: list[int]  # its part of a row's key sequence
    block: Block
    complete: bool  # whether the block has every layer, so that a cache can be rebuilt at any of its tokens
    disposable: bool = False  # whether it is the short end of a sweep's row
    checkpoint: "Checkpoint | None" = None
    children: dict[int, "Segment"] = field(default_factory=dict)  # by their first key
    nbytes: int = 0


@dataclass(eq=False)
class Checkpoint:
    """The layers that cannot be sliced, as they were at the end of `segment`."""

    segment: Segment
    state: Snapshot
    nbytes: int


@dataclass
class Match:
    """How much of a key sequence is stored. It is valid only until the store next changes."""

    path: list[tuple[Segment, int]] = field(default_factory=list)  # each segment, and how many of its tokens match
    usable: int = 0  # the longest prefix from which a cache can be rebuilt
    checkpoint: Checkpoint | None = None  # the checkpoint at `usable`, if rebuilding needs one

    @property
    def shared(self) -> int:
        """The number of tokens that match, whether or not a cache can be rebuilt there."""
        return sum(count for _, count in self.path)

    @property
    def nbytes(self) -> int:
        return sum(segment.nbytes for segment, _ in self.path) + (self.checkpoint.nbytes if self.checkpoint else 0)

    def segments_before(self, end: int) -> list[tuple[Segment, int]]:
        """The part of `path` that holds the first `end` tokens."""
        parts = []
        for segment, count in self.path:
            if end > 0:
                parts.append((segment, min(count, end)))
            end -= count
        return parts

    @property
    def departs(self) -> bool:
        """Whether a stored prompt goes on differently where this match ends."""
        if not self.path:
            return False
        segment, count = self.path[-1]
        return count < len(segment.keys) or bool(segment.children)


def longest_match(root: Root, keys: list[int]) -> Match:
    match = Match()
    children, at, complete = root.children, 0, True
    while at < len(keys) and (segment := children.get(keys[at])):
        count = common_prefix(segment.keys, keys[at : at + len(segment.keys)])
        match.path.append((segment, count))
        at += count
        whole = count == len(segment.keys)
        complete = complete and segment.complete
        if complete:
            match.usable = at
        elif whole and segment.checkpoint:
            match.usable, match.checkpoint = at, segment.checkpoint
        if not whole:
            break
        children = segment.children
    return match


def entries(root: Root) -> Iterator[Segment | Checkpoint]:
    """Everything under a root, each entry before those that depend on it."""
    stack = list(root.children.values())
    while stack:
        segment = stack.pop()
        yield segment
        if segment.checkpoint:
            yield segment.checkpoint
        stack.extend(segment.children.values())
