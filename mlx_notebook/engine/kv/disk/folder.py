"""The folder of entries, which any number of processes may read and write at once."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from mlx_notebook.engine.kv.disk.entry import Entry
from mlx_notebook.engine.kv.disk.names import CACHE_FILE_NAME, UNFINISHED

# An absolute path names another folder. Any other text turns the cache off.
FOLDER_VARIABLE = "MLX_NOTEBOOK_DISK_CACHE"
LOCK_SECONDS = 10.0  # how long to wait for another writer, whose process may have been suspended
# The cache leaves this much of the disk, so that it is never why a notebook cannot be saved.
MIN_FREE_DISK_BYTES = 10**9
KEPT_SECONDS = 7 * 24 * 3600  # An entry that has not been used for this long is deleted.


@dataclass(frozen=True)
class Folder:
    """Readers take no lock, since a file appears whole or not at all. Files that we did not name are left alone."""

    path: Path
    limit: int  # the most bytes that its entries may take

    def has(self, name: str) -> bool:
        return os.path.exists(os.path.join(self.path, name))

    def used_bytes(self) -> int:
        with suppress(OSError):
            return sum(stat.st_size for stat in self._files().values())
        return 0

    def delete_unused(self) -> None:
        """Raises OSError."""
        self._delete({name: stat for name, stat in self._files().items() if time.time() - stat.st_mtime > KEPT_SECONDS})

    def clear(self) -> int:
        """Delete every entry, and return their bytes. Raises OSError."""
        return self._delete(self._files()) if self.path.exists() else 0

    def _delete(self, files: dict[str, os.stat_result]) -> int:
        for name in files:
            (self.path / name).unlink(missing_ok=True)
        return sum(stat.st_size for stat in files.values())

    def read(self, name: str) -> Entry | None:
        """None if the entry is missing or damaged. A damaged one is deleted, so that it will be written again."""
        with suppress(OSError):
            if entry := Entry.decode(name, (self.path / name).read_bytes()):
                return entry
            (self.path / name).unlink()
        return None

    def discard(self, names: list[str]) -> None:
        for name in names:
            with suppress(OSError):
                (self.path / name).unlink()

    def mark_used(self, names: list[str]) -> None:
        """Date a prompt's files so that its end is evicted first, since a chunk is useless without those before it."""
        now = time.time_ns()
        for index, name in enumerate(names):
            with suppress(OSError):
                os.utime(self.path / name, ns=(now, now - 1000 * index))

    def write(self, entries: list[Entry], prompt_files: list[str]) -> None:
        """Add entries in order, as far as they fit once the least recently used files have gone. Raises OSError.

        `prompt_files` names all the files of the prompt that they belong to, none of which is evicted for them.
        """
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked():
            files, own = self._files(), set(prompt_files)
            for name in [name for name in files if name.endswith(UNFINISHED)]:
                # Nobody else holds the lock, so its writer was killed.
                del files[name]
                (self.path / name).unlink(missing_ok=True)
            used = sum(stat.st_size for stat in files.values())
            others = sorted(files.keys() - own, key=lambda name: files[name].st_mtime_ns, reverse=True)
            evictable = sum(files[name].st_size for name in others)
            limit = min(self.limit, used + shutil.disk_usage(self.path).free - MIN_FREE_DISK_BYTES)
            for entry in (entry for entry in entries if entry.name not in files):
                data = entry.encode()
                if used - evictable + len(data) > limit:
                    if limit < self.limit:
                        raise OSError("the disk is nearly full")
                    break
                while used + len(data) > limit:
                    oldest = others.pop()
                    (self.path / oldest).unlink(missing_ok=True)
                    used, evictable = used - files[oldest].st_size, evictable - files[oldest].st_size
                self._put(entry.name, data)
                used += len(data)
            self.mark_used(prompt_files)

    def _put(self, name: str, data: bytes) -> None:
        # There is no need to wait for the disk: an entry that a power cut has torn fails its checksum.
        unfinished = (self.path / name).with_suffix(UNFINISHED)
        try:
            with open(unfinished, "xb", opener=_open_privately) as file:
                file.write(data)
            unfinished.replace(self.path / name)
        finally:
            unfinished.unlink(missing_ok=True)

    def _files(self) -> dict[str, os.stat_result]:
        files = {}
        for name in filter(CACHE_FILE_NAME.fullmatch, os.listdir(self.path)):
            with suppress(FileNotFoundError):  # Another process, or the user, has just deleted it.
                files[name] = os.stat(os.path.join(self.path, name))
        return files

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with open(self.path / "lock", "ab", opener=_open_privately) as lock:
            deadline = time.monotonic() + LOCK_SECONDS
            while not _try_lock(lock.fileno()):
                if time.monotonic() > deadline:
                    raise TimeoutError("another process has kept the folder locked")
                time.sleep(0.02)
            try:
                yield
            finally:
                # Closing the file would not release the lock if a child that was forked meanwhile has it open too.
                fcntl.flock(lock, fcntl.LOCK_UN)


def chosen_folder(limit: int) -> Folder | None:
    """The user's folder, which may not exist yet, or None if the disk cache is off."""
    path = _named_path() or _usual_path()
    # Taking "0" or "off" for a folder would leave private prompts beside the notebook, where they might be committed.
    return Folder(path, limit) if limit and path.is_absolute() else None


def forget() -> int:
    """Delete every entry, even if the cache is off by now, and return their bytes. Raises OSError."""
    named = _named_path()
    return Folder(named if named and named.is_absolute() else _usual_path(), limit=0).clear()


def _named_path() -> Path | None:
    return Path(os.path.expanduser(named)) if (named := os.environ.get(FOLDER_VARIABLE)) else None


def _usual_path() -> Path:
    return platformdirs.user_cache_path("mlx_notebook") / "kv"


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
