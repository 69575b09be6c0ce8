"""What a sweep has lately read from files and pictures, so that its rows read each once and all see the same."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

HELD_BYTES = 128_000_000
HELD_ITEMS = 256
T = TypeVar("T")


class HeldFiles:
    def __init__(self) -> None:
        self.working_directory = Path.cwd()
        self._items: dict[Hashable, tuple[Any, Any, int]] = {}  # least recently used first
        self._bytes = 0
        self._lock = threading.Lock()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        marker = _current.set(self)
        try:
            yield
        finally:
            _current.reset(marker)

    def get(self, key: Hashable, origin: Any, read: Callable[[], T], size: Callable[[T], int]) -> T:
        with self._lock:
            if item := self._items.pop(key, None):
                self._items[key] = item
                return item[0]
        content = read()
        with self._lock:
            # Its origin is held too, so that no other object gets the same id.
            if self._items.setdefault(key, item := (content, origin, size(content))) is item:
                self._bytes += item[2]
            while len(self._items) > HELD_ITEMS or (self._bytes > HELD_BYTES and len(self._items) > 1):
                self._bytes -= self._items.pop(next(iter(self._items)))[2]
        return content


_current: ContextVar[HeldFiles | None] = ContextVar("held_files", default=None)


def read_once(key: Hashable, read: Callable[[], T], size: Callable[[T], int], origin: Any = None) -> T:
    return held.get(key, origin, read, size) if (held := _current.get()) else read()


def path_of(name: str) -> Path:
    """A file's name, from the directory that was current when the sweep began."""
    path = Path(name).expanduser()
    return held.working_directory / path if (held := _current.get()) else path
