"""A notebook's cell, and the results of its last run."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from mlx_notebook.chat.context import Context, Entry
from mlx_notebook.chat.history import History
from mlx_notebook.chat.pending import Work
from mlx_notebook.chat.turn import Turn
from mlx_notebook.notebook.cells import cell_source
from mlx_notebook.notebook.cells.links import Link
from mlx_notebook.notebook.cells.marks import Mark
from mlx_notebook.protocol.errors import ChatError


class View(Protocol):
    """The output that shows a call."""

    def set_mark(self, mark: Mark | None) -> None: ...

    def cleared(self) -> None:
        """Its cell is running again, so the page has removed it and must not get it back."""

    def reconcile(self, shown: Sequence[Mapping[str, Any]]) -> None:
        """Given what the page says that its cell shows, send the output again if the page has it wrong."""


@dataclass(eq=False)
class Branch:
    """A conversation that a call read, or started its session from."""

    context: Context
    # The session that it goes on following. None for a loaded file, or once Python has dropped what it read.
    history: History | None = None
    before: int | None = None  # as in --before


@dataclass(eq=False)
class Call:
    """What one magic, or one Python call on a session, did. Its fields apply in this order."""

    history: History
    undoes: int = 0
    resets: bool = False
    start: Branch | None = None  # the conversation that --from or `%chat load` put in the session's place
    reads: tuple[Branch, ...] = ()  # what a --once turn or a sweep's rows continued
    basis: Context | None = None  # what its entry's turn continued
    entry: Entry | None = None
    work: Work | None = None
    by_python: bool = False
    serial: int = field(default_factory=itertools.count().__next__)  # higher for a call that was made later
    dropped: bool = False  # for good, whatever its cell's place; `entry` is then only what stayed behind
    dropped_in: "Cell | None" = None  # the cell that was running then
    refusal: ChatError | None = None
    finished_before: Turn | None = None
    mark: Mark | None = None
    lacks: Mark | None = None  # what was missing above it when it was made
    link: Link | None = None
    view: View | None = None

    @property
    def turn(self) -> Turn | None:
        return self.work if isinstance(self.work, Turn) else None

    @property
    def last_finished(self) -> Turn | None:
        """The latest turn in this place that finished. It is kept so that taking back a bad edit is instant."""
        return self.turn if self.turn and self.turn.feed.finished else self.finished_before

    @property
    def lost(self) -> bool:
        """Whether its turn was stopped or failed, or is about to go with one that was."""
        return isinstance(self.work, Turn) and self.work.lost

    @property
    def branches(self) -> tuple[Branch, ...]:
        return (*self.reads, self.start) if self.start else self.reads


@dataclass(eq=False)
class Cell:
    id: str
    source: str | None = None  # as it is on screen; None if the front end does not say
    ran_source: str | None = None  # of the run that made its calls
    last_run_failed: bool = False  # before it made any call, so that the calls of the run before still stand
    number: int | None = None
    document: str | None = None
    deleted: bool = False  # it is kept all the same, since a deletion can be undone
    calls: list[Call] = field(default_factory=list)
    replaced: deque[Call] = field(default_factory=deque)  # while it runs, its last run's calls that still stand
    followers: list[Call] = field(default_factory=list)  # Python calls from elsewhere, made when it was the last turn

    def __iter__(self) -> Iterator[Call]:
        yield from (*self.calls, *self.replaced, *self.followers)

    def remove(self, unwanted: Callable[[Call], bool]) -> None:
        self.calls = [call for call in self.calls if not unwanted(call)]
        self.replaced = deque(call for call in self.replaced if not unwanted(call))
        self.followers = [call for call in self.followers if not unwanted(call)]

    @property
    def name(self) -> str:
        """What to call it, so that the user can find it."""
        words = cell_source.quote(self.source or self.ran_source or "")
        if self.number:
            return f'cell {self.number} ("{words}")'
        return f'the cell "{words}"'

    @property
    def has_changed(self) -> bool:
        """Whether it is a %%chat cell that no longer shows what it last sent."""
        if self.source is None or not cell_source.is_chat_cell(self.ran_source or ""):
            return False
        return self.last_run_failed or self.source.strip() != (self.ran_source or "").strip()

    @property
    def awaits_run(self) -> bool:
        """Whether its source on screen has yet to run, with no magic's call standing in for it."""
        if not self.source or self.deleted or any(not call.by_python for call in self):
            return False
        return self.source.strip() != (self.ran_source or "").strip()
