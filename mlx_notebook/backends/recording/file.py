"""A recording on disk: a header line, then one entry a line, in the order of their keys."""

import fcntl
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path

from mlx_notebook.backends.recording import entry
from mlx_notebook.protocol.errors import RecordingError
from mlx_notebook.storage.files import read_text, write_atomically

FORMAT = "mlx_notebook.recording"
VERSION = 1
REGENERATE = "`mlx-notebook refresh NOTEBOOK --regenerate`"
CONFLICT_MARKERS = ("<<<<<<<", "=======", ">>>>>>>", "|||||||")
# Each write replaces the whole file. One write for each 1/100 of it keeps the cost of an entry flat.
WRITE_SHARE = 100
WRITE_DELAY_SECONDS = 1.0


def parse(path: Path) -> tuple[date | None, dict[str, str]]:
    """The recording's date and its lines by key. An empty file has neither."""
    day = None
    lines: dict[str, str] = {}
    for number, line in enumerate(read_text(path, RecordingError).split("\n"), 1):
        if not (line := line.strip()):
            continue
        try:
            day, key = _parse_line(line, day)
        except RecordingError as error:
            raise RecordingError(f"{path.name}, line {number}: {error}") from None
        if key:
            lines.setdefault(key, line)  # a merge may have kept both sides
    return day, lines


def _parse_line(line: str, day: date | None) -> tuple[date, str | None]:
    if line.startswith(CONFLICT_MARKERS):
        raise RecordingError("an unresolved merge conflict. Delete the marker lines and keep both sides' entries.")
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        value = None
    if isinstance(value, dict) and value.get("format") == FORMAT:
        if value.get("version") != VERSION:
            raise RecordingError(
                f"this is recording format {value.get('version')!r}, and this release reads {VERSION}. "
                "Upgrade mlx_notebook."
            )
        with suppress(KeyError, TypeError, ValueError):
            if (stated := date.fromisoformat(value["date"])) == (day or stated):
                return stated, None
        raise RecordingError(f"a recording needs exactly one valid date. Restore the file, or run {REGENERATE}.")
    if day is None:
        raise RecordingError("this is not a recording's header. Restore the file, or choose another name.")
    if not entry.is_whole(value):
        raise RecordingError(
            "the entry is cut short or damaged. Restore the file, or delete that line and run "
            "`mlx-notebook refresh NOTEBOOK`."
        )
    return day, entry.key_of(value["request"])


def write(path: Path, day: date, lines: dict[str, str]) -> None:
    header = entry.to_line({"format": FORMAT, "version": VERSION, "date": day.isoformat()})
    write_atomically(path, "\n".join([header, *(lines[key] for key in sorted(lines)), ""]))


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Excludes other kernels. The lock is on the folder, as each write replaces the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


class RecordingFile:
    """Follows the file as others change it, and merges before each write."""

    def __init__(self, path: Path, new_day: date) -> None:
        self.path = path
        self.day = new_day
        self._lines: dict[str, str] = {}
        self._unwritten: dict[str, str] = {}
        self._seen: tuple[int, ...] | None = None
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None

    def read(self) -> dict[str, str]:
        with self._lock, self._explained("read"):
            if (stamp := self._stamp()) != self._seen:
                day, lines = parse(self.path) if stamp else (None, {})
                self.day, self._lines, self._seen = day or self.day, lines | self._unwritten, stamp
            return self._lines

    def add(self, key: str, line: str) -> None:
        with self._lock:
            self._lines[key] = self._unwritten[key] = line
            if len(self._unwritten) >= len(self._lines) // WRITE_SHARE:
                self.flush()
            elif self._timer is None:
                self._timer = threading.Timer(WRITE_DELAY_SECONDS, self.flush)
                self._timer.daemon = True
                self._timer.start()

    def flush(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
                self._timer = None
            if self._unwritten:
                with self._explained("write"), locked(self.path):
                    lines = self.read()
                    write(self.path, self.day, lines)
                    self._unwritten, self._seen = {}, self._stamp()

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            stat = self.path.stat()
        except FileNotFoundError:
            return None
        return stat.st_ino, stat.st_size, stat.st_mtime_ns

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RecordingError(f"Cannot {verb} {self.path}: {error.strerror}. Check the path.") from None
