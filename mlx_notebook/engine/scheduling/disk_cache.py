"""Deciding what rows read from disk and write to it. Whatever fails here costs only reuse."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.disk.entry import Entry
from mlx_notebook.engine.kv.disk.folder import Folder, chosen_folder
from mlx_notebook.engine.kv.disk.names import CHUNK, COMPLETE, SLICEABLE, STATE, ChunkNames, software_id
from mlx_notebook.engine.kv.disk.reader import Reader
from mlx_notebook.engine.kv.disk.writer import Writer
from mlx_notebook.engine.kv.radix_tree import Match
from mlx_notebook.engine.kv.row_cache import RowCache
from mlx_notebook.engine.scheduling.disk_read import DiskRead, match_on_disk
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel
from mlx_notebook.protocol.events import Failed

logger = logging.getLogger(__name__)

MIN_SAVED_TOKENS = 256  # Fewer tokens than this are quick to compute again.
DISK_SPEED = 500e6  # the bytes a second that we expect to read, when deciding what is worth writing
# A state is also taken at least this far before a prompt's end, where another question on the same text may part.
QUESTION_TOKENS = 32
# States on one prompt are at least this share of its length apart, so that a conversation writes few of them.
STATE_SPACING = 1 / 16
SECONDS_BETWEEN_EXPIRIES = 3600


@dataclass
class _Progress:
    """How far one row has got with the disk."""

    names: ChunkNames
    reused: int = 0  # the tokens that it did not have to compute
    saved: int = 0  # the chunks that it has written, or found written
    wants_reader: bool = False


class DiskCache:
    def __init__(self) -> None:
        self.limit = 0
        self.writer = Writer()
        self.read: DiskRead | None = None  # One row reads at a time, so rows that share a prefix read it once.
        self._rows: WeakKeyDictionary[Row, _Progress] = WeakKeyDictionary()
        self._next_expiry = 0.0
        software_id()  # It must describe the code that is running, and an upgrade may yet replace the files.

    def request_read(self, row: Row, model: LoadedModel, in_memory: Match) -> bool:
        """Start or queue a read if the disk has more of the prompt. Returns whether the row must wait for that."""
        if not (folder := self._folder_for(row, model)):
            return False
        if time.time() >= self._next_expiry:
            self._next_expiry = time.time() + SECONDS_BETWEEN_EXPIRIES
            with suppress(OSError):
                folder.delete_unused()
        progress = self._progress(row, model)
        progress.reused = in_memory.usable
        if len(row.tokens) <= max(in_memory.usable + CHUNK, MIN_SAVED_TOKENS):
            return False
        if self.read and progress.wants_reader:
            return True
        names = progress.names.up_to(row.key_sequence, len(row.tokens) - 1)
        match = match_on_disk(folder, names, in_memory)
        if match.shared >= max(match.usable, in_memory.usable) + CHUNK:
            # This prompt parts here from one on disk that has no state here, so a third may too.
            row.marks.add(match.shared)
        progress.wants_reader = match.usable >= in_memory.usable + CHUNK
        if progress.wants_reader and not self.read:
            reader = Reader(folder, match.files, _files_of(names[: match.usable // CHUNK]))
            self.read = DiskRead(row, model, match, reader)
        return progress.wants_reader

    def collect(self, read: DiskRead, wait: float) -> bool:
        """Take in what has arrived, waiting up to `wait` seconds for the rest. Returns whether the read has ended."""
        try:
            return read.collect(wait)
        except Exception:
            logger.exception("KV from disk could not be used, and will be computed again")
            return True

    def finish_read(self, read: DiskRead, in_memory: Match) -> RowCache | None:
        """The row's cache, or None if it should start from the store after all."""
        self.drop_read()
        try:
            cache = read.build_cache(in_memory)
        except Exception:
            logger.exception("KV from disk could not be used, and will be computed again")
            return None
        self._rows[read.row].reused = cache.length if cache else in_memory.usable
        return cache

    def drop_read(self) -> None:
        if self.read:
            self.read.reader.stop()
            self.read = None

    def forget_progress(self, row: Row) -> None:
        """Call it when the row's keys change, since the names of its files follow from them."""
        self._rows.pop(row, None)

    def close(self) -> None:
        """Stop reading, and finish writing."""
        self.drop_read()
        self.writer.flush()

    def pass_size(self, row: Row, model: LoadedModel, most: int) -> int:
        """The most tokens for the row's next prefill pass, which must end wherever a state may be written."""
        return min([most, *(at - row.fed for at in self._state_positions(row, model) if at > row.fed)])

    def save(self, row: Row, model: LoadedModel) -> None:
        """Have the row's new chunks written. It is called after each pass, so that few wait in memory at a time."""
        if row.fed < MIN_SAVED_TOKENS or not row.cache or isinstance(row.ending, Failed):
            return
        if folder := self._folder_for(row, model):
            try:
                self._save(row, row.cache, model, folder)
            except Exception:
                # A warning would be printed into whichever cell is running, and fail its comparison under nbval.
                logger.info("KV could not be copied out for the disk", exc_info=True)

    def _save(self, row: Row, cache: RowCache, model: LoadedModel, folder: Folder) -> None:
        progress, room, end = self._progress(row, model), self.writer.room(), self._tokens_to_save(row, row.fed, model)
        names = progress.names.up_to(row.key_sequence, end if end >= MIN_SAVED_TOKENS else 0)
        # A chunk of every layer serves in place of one with fewer, but not the other way round.
        suffixes = (COMPLETE,) if cache.is_sliceable else (SLICEABLE, COMPLETE)
        entries = []
        while room > 0 and (index := progress.saved) < len(names):
            if not any(self._has(folder, names[index] + suffix) for suffix in suffixes):
                block = cache.copy_block(index * CHUNK, (index + 1) * CHUNK)
                seconds = model.seconds_for(CHUNK) or block.nbytes / DISK_SPEED
                if seconds < block.nbytes / DISK_SPEED or (index + 1) * block.nbytes > folder.limit:
                    break
                entries.append(Entry(names[index] + suffixes[0], block.to_arrays(), seconds))
                room -= block.nbytes
            progress.saved += 1
        if room > 0 and progress.saved == len(names) and row.fed in self._state_positions(row, model):
            entries += self._state_entry(cache, model, folder, names)
        if entries:
            self.writer.post(folder, entries, _files_of(names[: progress.saved]))

    def _state_entry(self, cache: RowCache, model: LoadedModel, folder: Folder, names: list[str]) -> list[Entry]:
        """The cache's state, unless it has none, or computing from an earlier one is about as quick as reading it."""
        if not (state := cache.copy_state()) or state.nbytes > folder.limit:
            return []
        seconds = model.seconds_for(CHUNK)
        break_even = state.nbytes / DISK_SPEED / seconds if seconds else 0
        spacing = int(max(break_even, len(names) * STATE_SPACING, 1))  # in chunks
        if spacing > len(names) or any(self._has(folder, name + STATE) for name in names[-spacing:]):
            return []
        return [Entry(names[-1] + STATE, state.to_arrays(), 0.0)]

    def _state_positions(self, row: Row, model: LoadedModel) -> set[int]:
        """The last end of a chunk before each place where a later prompt is likely to leave this one."""
        if model.runner.trims or not self._folder_for(row, model):
            return set()
        last = self._tokens_to_save(row, len(row.prepared.prompt), model)
        ends = (at // CHUNK * CHUNK for at in (*row.marks, len(row.prepared.prompt) - QUESTION_TOKENS))
        return {at for at in ends if MIN_SAVED_TOKENS <= at <= last}

    def _tokens_to_save(self, row: Row, end: int, model: LoadedModel) -> int:
        """How many of the row's first `end` tokens to keep. A sweep's short ends and replies are seldom used again."""
        if not row.background:
            return end
        prompt, reused = len(row.prepared.prompt), self._progress(row, model).reused
        return min(end, prompt, prompt if prompt - reused >= MIN_SAVED_TOKENS else reused)

    def _folder_for(self, row: Row, model: LoadedModel) -> Folder | None:
        # Verifying is meant to check this machine's model, and not numbers that an earlier run left behind.
        return chosen_folder(self.limit) if model.disk_key and not row.request.expected else None

    def _progress(self, row: Row, model: LoadedModel) -> _Progress:
        if row not in self._rows:
            self._rows[row] = _Progress(ChunkNames(model.disk_key))
        return self._rows[row]

    def _has(self, folder: Folder, name: str) -> bool:
        return self.writer.is_pending(name) or folder.has(name)


def _files_of(names: list[str]) -> list[str]:
    """Every file that these chunks may have."""
    return [name + suffix for name in names for suffix in (COMPLETE, SLICEABLE, STATE)]
