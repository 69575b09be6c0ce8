"""Keeping track of replies and sweeps until they end."""

from collections.abc import Callable, Iterator
from typing import Protocol


class Work(Protocol):
    def cancel(self, note: str = "") -> None: ...
    def wait(self) -> object: ...
    def when_done(self, callback: Callable[[], None]) -> None: ...


class Unfinished:
    def __init__(self) -> None:
        self._work: dict[Work, None] = {}

    def __iter__(self) -> Iterator[Work]:
        return iter(list(self._work))

    def add(self, work: Work) -> None:
        self._work[work] = None
        work.when_done(lambda: self._work.pop(work, None))

    def cancel(self, note: str = "") -> None:
        # Oldest first: a sweep before its rows, or each cancelled row would send the next.
        for work in self:
            work.cancel(note)

    def wait(self) -> list[object]:
        """For what is unfinished now. Returns how each ended."""
        return [work.wait() for work in self]
