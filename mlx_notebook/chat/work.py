"""Keeping track of replies and sweeps until they end."""

from collections.abc import Callable
from typing import Protocol


class Work(Protocol):
    def cancel(self, note: str = "") -> None: ...
    def wait(self) -> object: ...
    def when_done(self, callback: Callable[[], None]) -> None: ...


class Unfinished:
    def __init__(self) -> None:
        self._work: dict[Work, None] = {}

    def __len__(self) -> int:
        return len(self._work)

    def add(self, work: Work) -> None:
        self._work[work] = None
        work.when_done(lambda: self._work.pop(work, None))

    def cancel(self, note: str = "") -> None:
        # Oldest first: a sweep before its rows, or each cancelled row would send the next.
        for work in list(self._work):
            work.cancel(note)

    def wait(self) -> list[object]:
        """For what is unfinished now. Returns how each ended."""
        return [work.wait() for work in list(self._work)]
