"""Keeping track of turns and sweeps until they end."""

from collections.abc import Callable, Iterator
from typing import Protocol

from mlx_notebook.interrupts import uninterrupted
from mlx_notebook.protocol.errors import ChatError


class Work(Protocol):
    """A turn or a sweep."""

    @property
    def done(self) -> bool: ...

    def start(self) -> None: ...

    def cancel(self, note: str = "") -> None:
        """End it now. `note` tells the user why."""

    def fail(self, error: ChatError) -> None:
        """End it now, as a failure."""

    def cancel_unsent(self, model: str | None, note: str) -> None:
        """Cancel what has yet to be sent to that model, or to any model if it is None."""

    def wait(self) -> object: ...

    def when_done(self, callback: Callable[[], None]) -> None:
        """Call back once it has ended, at once if it already has."""


class PendingWork:
    """Work in the order that it started. Each piece leaves by itself when it ends."""

    def __init__(self) -> None:
        self._work: dict[Work, None] = {}

    def __iter__(self) -> Iterator[Work]:
        # Work that a forked child inherits has ended there without calling back.
        return (work for work in list(self._work) if not work.done)

    def add(self, work: Work) -> None:
        self._work[work] = None
        work.when_done(lambda: self._work.pop(work, None))

    @uninterrupted()
    def cancel(self, note: str = "") -> None:
        # A sweep is older than its rows, so it goes first. Otherwise each cancelled row would send the next.
        for work in self:
            work.cancel(note)

    def wait(self) -> None:
        """Wait for the work that is pending now."""
        for work in self:
            work.wait()
