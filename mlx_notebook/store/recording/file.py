"""A recording on disk, which other kernels, git and `refresh` may change at any time."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from mlx_notebook.filesystem.files import decode_text, write_atomically
from mlx_notebook.protocol.errors import RecordingError
from mlx_notebook.protocol.key import key_of
from mlx_notebook.protocol.result import Json
from mlx_notebook.store import migrations
from mlx_notebook.store.recording.contents import Contents, parse
from mlx_notebook.store.recording.entry import to_line

# A file that starts like this is in our own format and encoding, so lines can be appended to it.
OWN_HEADER = to_line(migrations.header("recording")).removesuffix("}").encode() + b","
# An appended line starts with this in place of its "{" until it is whole. That tells the remains of a killed
# kernel, which are skipped, from a file that was damaged later, which is an error.
UNFINISHED = b"~"

Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class _Snapshot:
    contents: Contents
    stamp: Stamp | None = None
    can_append: bool = False


class RecordingFile:
    """Any thread may call `read`, which never waits for a write. The methods that write are for one thread.

    Every method raises RecordingError if the file is damaged or cannot be reached, and then changes nothing.
    """

    def __init__(self, path: Path, new_day: date) -> None:
        self.path = path
        self._snapshot = _Snapshot(Contents(new_day))
        self._appending_to: Contents | None = None
        self._is_unsorted = False

    @property
    def day(self) -> date:
        """The date in the header. While the file is missing or damaged, it is the last one known."""
        with suppress(RecordingError):
            return self.read().day
        return self._snapshot.contents.day

    def read(self) -> Contents:
        """What the file holds now. It is parsed again only if someone else has changed it."""
        with self._explained("read"):
            return self._appending_to or self._current().contents

    def add(self, new: Json, day: date) -> None:
        """Store an entry whose prompt was made on `day`. It is on disk when this returns."""
        with self._explained("write"), _locked(self.path):
            snapshot = self._current()
            contents = snapshot.contents
            if day != contents.day:
                raise RecordingError(
                    f"{self.path.name} was replaced by a recording of another date during the reply. Run it again."
                )
            stored, blocks = contents.encode(new)
            if not snapshot.can_append:
                entries = contents.entries | {stored.key: stored}
                write_atomically(self.path, replace(contents, entries=entries, blocks=contents.blocks | blocks).text())
                return
            self._appending_to, self._is_unsorted = contents, True
            try:
                stamp = _append(self.path, [*map(to_line, blocks.values()), stored.line])
                contents.add(stored, blocks)
                self._snapshot = replace(snapshot, stamp=stamp)
            finally:
                self._appending_to = None

    def sort(self) -> None:
        """Move the lines that `add` appended to their places."""
        if self._is_unsorted and self.path.exists():
            with self._explained("write"), _locked(self.path):
                # Editors do not take the lock, so one may have saved the file in the middle of an append.
                self._snapshot = replace(self._snapshot, stamp=None)
                if (snapshot := self._current()).can_append:
                    write_atomically(self.path, snapshot.contents.text())
        self._is_unsorted = False

    def keep_only(self, used: list[Json], day: date) -> tuple[int, int]:
        """Make the file hold just these entries, even if it was damaged. Returns how many it holds and dropped.

        A file that already does is left as it is, whatever its format.
        """
        wanted = {key_of(each["request"]): each for each in used}
        with self._explained("write"), _locked(self.path):
            old = None
            with suppress(RecordingError):
                old = self._current().contents if self.path.exists() and self.path.stat().st_size else None
            new = Contents(day, blocks=dict(old.blocks) if old else {})
            for key, each in wanted.items():
                new.add(*((old.entries[key], {}) if old and old.get(key) == each else new.encode(each)))
            if self._snapshot.can_append or old is None or old != new:
                write_atomically(self.path, new.text())
            return len(wanted), len(old.entries.keys() - wanted.keys()) + len(old.orphans) if old else 0

    def after_fork(self) -> None:
        """In a forked child, forget the parent's write, which this process will never see end."""
        self._appending_to, self._is_unsorted = None, False

    def _current(self) -> _Snapshot:
        snapshot = self._snapshot
        try:
            # The stamp is taken first, so a change during the read is seen by the next call.
            if (stamp := _stamp(self.path.stat())) == snapshot.stamp:
                return snapshot
            data = self.path.read_bytes()
        except FileNotFoundError:
            snapshot = _Snapshot(Contents(snapshot.contents.day))
        else:
            if can_append := data.startswith(OWN_HEADER):
                data = re.sub(rb"\n" + UNFINISHED + rb".*", b"\n", data)
            text = decode_text(data, self.path, RecordingError)
            snapshot = _Snapshot(parse(text, self.path.name, snapshot.contents), stamp, can_append)
        self._snapshot = snapshot
        return snapshot

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Check the path, its permissions and the disk."
            raise RecordingError(f"Cannot {verb} {self.path}: {error.strerror}. {remedy}") from None


def _stamp(stat: os.stat_result) -> Stamp:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _append(path: Path, lines: list[str]) -> Stamp:
    """Add lines so that, wherever this is cut off, each is either whole or marked as unfinished."""
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        separator = b"" if file.read(1) == b"\n" else b"\n"
        starts = []
        for line in lines:
            file.write(separator)
            starts.append(file.tell())
            file.write(UNFINISHED + line.encode()[1:])
            separator = b"\n"
        file.flush()
        os.fsync(file.fileno())
        for start in starts:
            os.pwrite(file.fileno(), b"{", start)
        # The last newline comes last so that the size changes: the clock may be too coarse to show those edits.
        file.write(b"\n")
        file.flush()
        return _stamp(os.fstat(file.fileno()))


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Exclude other writers, in any process. The lock is on the folder, because sorting replaces the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        # Closing would not be enough, since a child that was forked meanwhile shares the lock until it exits.
        fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)
