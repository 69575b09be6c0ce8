"""Finding what the disk adds to a row's prefix in memory, and building the row's cache from both."""

from dataclasses import dataclass, field
from typing import cast

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.disk.folder import Folder
from mlx_notebook.engine.kv.disk.names import CHUNK, COMPLETE, SLICEABLE, STATE
from mlx_notebook.engine.kv.disk.reader import Reader
from mlx_notebook.engine.kv.radix_tree import Match
from mlx_notebook.engine.kv.row_cache import Block, RowCache, Snapshot
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel


@dataclass
class DiskMatch:
    """How much of a prompt is on disk, from the last start of a chunk that the store can reach."""

    start: int
    chunks: list[str] = field(default_factory=list)  # the files that follow `start` without a gap
    complete: int = 0  # how many of them give a cache with no need of a state
    needed: int = 0  # how many of them lead to the longest prefix from which a cache can be rebuilt
    state: str | None = None  # the file of the state there, if rebuilding needs one

    @property
    def shared(self) -> int:
        return self.start + CHUNK * len(self.chunks)

    @property
    def usable(self) -> int:
        return self.start + CHUNK * self.needed

    @property
    def files(self) -> list[str]:
        """What to read, in order."""
        return self.chunks[: self.needed] + ([self.state] if self.state else [])


def match_on_disk(folder: Folder, names: list[str], in_memory: Match) -> DiskMatch:
    """It only asks whether files exist, which is quick enough for the engine's thread."""
    match, is_complete = DiskMatch(in_memory.usable // CHUNK * CHUNK), in_memory.checkpoint is None
    for name in names[match.start // CHUNK :]:
        suffix = next((suffix for suffix in (COMPLETE, SLICEABLE) if folder.has(name + suffix)), None)
        if suffix is None:
            break
        match.chunks.append(name + suffix)
        is_complete = is_complete and suffix == COMPLETE
        if is_complete:
            match.needed = match.complete = len(match.chunks)
        elif folder.has(name + STATE):
            match.needed, match.state = len(match.chunks), name + STATE
    return match


class DiskRead:
    """A waiting row's prefix, on its way from disk."""

    def __init__(self, row: Row, model: LoadedModel, match: DiskMatch, reader: Reader) -> None:
        self.row, self.model, self.reader = row, model, reader
        self._match = match
        self._blocks: list[Block] = []
        self._state: Snapshot | None = None

    def collect(self, wait: float) -> bool:
        """Hand what has arrived to the runner. Returns whether the read has ended."""
        entries, has_ended = self.reader.take(wait)
        while entries:
            entry = entries.pop(0)  # Each is freed as soon as the runner has its own copy.
            snapshot = self.model.runner.from_arrays(entry.arrays)
            if entry.name == self._match.state:
                self._state = snapshot
            else:
                self._blocks.append(cast(Block, snapshot))
        return has_ended

    def build_cache(self, in_memory: Match) -> RowCache | None:
        """A cache of all that was read and can be used, or None if that is no more than the store now has."""
        start, blocks = self._match.start, self._blocks if self._state else self._blocks[: self._match.complete]
        end = start + CHUNK * len(blocks)
        # The store may have evicted or replaced the tokens before `start` during the read.
        before = in_memory.segments_before(start)
        has_every_layer = self._state or all(segment.complete for segment, _ in before)
        if end <= in_memory.usable or in_memory.shared < start or not has_every_layer:
            return None
        cache = self.model.runner.new_cache()
        parts = [(segment.block, count) for segment, count in before] + [(block, CHUNK) for block in blocks]
        cache.fill(parts, self._state, upcoming=len(self.row.tokens) - end)
        return cache
