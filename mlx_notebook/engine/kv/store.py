"""Computed prefixes, in one radix tree for each set of weights, under one byte budget."""

from collections import OrderedDict

from mlx_notebook.engine.kv.identity import WeightsId
from mlx_notebook.engine.kv.radix_tree import Checkpoint, Match, Root, Segment, entries, longest_match
from mlx_notebook.engine.kv.row_cache import Block, RowCache

# A sweep's rows are many and seldom continued, and their short ends are cheap to compute again. Keeping only the
# latest ends stops a long sweep from filling the budget and evicting someone's chat.
DISPOSABLE_TOKENS, DISPOSABLE_KEPT = 256, 128


class KVStore:
    """Finds KV by the weights that computed it and by a row's key sequence, which has one key for each token."""

    def __init__(self, budget: int) -> None:
        self.nbytes = 0
        self.evictions = 0
        self._budget = budget
        self._roots: dict[WeightsId, Root] = {}
        # The least recently used entry is first. A segment always comes after its children and its checkpoint,
        # so nothing depends on the first entry, and eviction takes constant time.
        self._recent: OrderedDict[Segment | Checkpoint, None] = OrderedDict()
        self._disposable: OrderedDict[Segment, None] = OrderedDict()

    def resize(self, budget: int) -> None:
        """Set the budget, and evict the least recently used entries until the rest fit it."""
        self._budget = max(budget, 0)
        while self._recent and self.nbytes > self._budget:
            self._remove(next(iter(self._recent)))
            self.evictions += 1

    def match(self, weights: WeightsId, keys: list[int]) -> Match:
        """The longest stored prefix of `keys`. Looking does not count as a use."""
        root = self._roots.get(weights)
        return longest_match(root, keys) if root else Match()

    def restore(self, match: Match, cache: RowCache, upcoming: int) -> None:
        """Fill an empty cache with the match's usable tokens, after which `upcoming` more will be computed."""
        if parts := match.segments_before(match.usable):
            blocks = [(segment.block, count) for segment, count in parts]
            cache.fill(blocks, match.checkpoint.state if match.checkpoint else None, upcoming)
            self._touch(parts[-1][0], match.checkpoint)

    def insert(self, weights: WeightsId, keys: list[int], cache: RowCache, from_sweep: bool = False) -> None:
        """Keep a copy of a cache that holds exactly the tokens of `keys`, unless it alone would exceed the budget."""
        if cache.length != len(keys):
            raise ValueError(f"a cache of {cache.length} tokens cannot be stored under {len(keys)} keys")
        match = self.match(weights, keys)
        if match.usable == len(keys):
            if match.path:
                self._touch(match.path[-1][0], match.checkpoint)
            return
        shared = match.shared
        block, state = cache.copy_block(shared, len(keys)), cache.copy_state()
        kept = sum(segment.nbytes * count // len(segment.keys) for segment, count in match.path)
        if kept + block.nbytes + (state.nbytes if state else 0) > self._budget:
            return
        # The copies are made before the tree changes, so that running out of memory leaves it as it was.
        block.evaluate()
        if state:
            state.evaluate()

        end = self._split(*match.path[-1]) if match.path else None
        if end and not state:
            self._complete(end, shared, cache)
        if end is None or shared < len(keys):
            disposable = from_sweep and len(keys) - shared < DISPOSABLE_TOKENS
            parent = end or self._roots.setdefault(weights, Root())
            end = self._attach(Segment(parent, keys[shared:], block, not state, disposable))
            if disposable:
                self._disposable[end] = None
        if state:
            end.checkpoint = Checkpoint(end, state, state.nbytes)
            self.nbytes += end.checkpoint.nbytes
        self._touch(end, end.checkpoint)
        self._drop_old_sweep_ends()
        self.resize(self._budget)

    def drop(self, weights: WeightsId) -> None:
        """Forget everything that these weights computed."""
        if root := self._roots.pop(weights, None):
            for entry in reversed(list(entries(root))):
                self._remove(entry)

    def check(self) -> None:
        """Raise AssertionError if the byte count or the eviction order is wrong."""
        stored = [entry for root in self._roots.values() for entry in entries(root)]
        held = sum((entry.state if isinstance(entry, Checkpoint) else entry.block).nbytes for entry in stored)
        if held != self.nbytes or held > self._budget:
            raise AssertionError(f"counted {self.nbytes} bytes, holding {held}, budget {self._budget}")
        rank: dict[object, int] = {entry: index for index, entry in enumerate(self._recent)}
        if set(rank) != set(stored):
            raise AssertionError("the eviction order and the tree hold different entries")
        for entry in stored:
            owner = entry.segment if isinstance(entry, Checkpoint) else entry.parent
            if owner in rank and rank[owner] < rank[entry]:
                raise AssertionError("a segment would be evicted before what depends on it")

    def _drop_old_sweep_ends(self) -> None:
        while len(self._disposable) > DISPOSABLE_KEPT:
            node: Segment | Root = self._disposable.popitem(last=False)[0]
            while isinstance(node, Segment) and node.disposable and not node.children and node not in self._disposable:
                if node.checkpoint:
                    self._remove(node.checkpoint)
                self._remove(node)
                node = node.parent

    def _attach(self, segment: Segment) -> Segment:
        segment.parent.children[segment.keys[0]] = segment
        self._set_block(segment, segment.block)
        return segment

    def _set_block(self, segment: Segment, block: Block) -> None:
        nbytes = block.nbytes
        self.nbytes += nbytes - segment.nbytes
        segment.block, segment.nbytes = block, nbytes

    def _split(self, segment: Segment, count: int) -> Segment:
        """Cut a segment after `count` tokens, unless it ends there, and return the first part."""
        if count == len(segment.keys):
            return segment
        first, rest = segment.block.cut(0, count), segment.block.cut(count, len(segment.keys))
        first.evaluate()
        rest.evaluate()
        head = self._attach(Segment(segment.parent, segment.keys[:count], first, segment.complete, segment.disposable))
        segment.parent, segment.keys, segment.block = head, segment.keys[count:], rest
        self._attach(segment)
        self._touch(head, None)
        return head

    def _complete(self, node: Segment | Root, end: int, cache: RowCache) -> None:
        """Give every layer to the segments up to `node`, which ends at token `end`.

        A prompt that was stored when its sliding window was already full left those layers out of its blocks.
        """
        while isinstance(node, Segment):
            start = end - len(node.keys)
            if not node.complete:
                block = cache.copy_block(start, end)
                block.evaluate()
                self._set_block(node, block)
                node.complete = True
            node, end = node.parent, start

    def _touch(self, node: Segment | Root, checkpoint: Checkpoint | None) -> None:
        """Mark a checkpoint, a segment and all its ancestors as just used, in that order."""
        used: list[Segment | Checkpoint] = [checkpoint] if checkpoint else []
        while isinstance(node, Segment):
            used.append(node)
            node = node.parent
        for entry in used:
            self._recent[entry] = None
            self._recent.move_to_end(entry)

    def _remove(self, entry: Segment | Checkpoint) -> None:
        del self._recent[entry]
        self.nbytes -= entry.nbytes
        if isinstance(entry, Checkpoint):
            entry.segment.checkpoint = None
        else:
            del entry.parent.children[entry.keys[0]]
            self._disposable.pop(entry, None)
