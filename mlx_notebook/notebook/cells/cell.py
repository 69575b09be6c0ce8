"""A notebook's cell, and the results of its last run."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from mlx_notebook.chat.log.context import Context, Entry
from mlx_notebook.chat.log.history import History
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
    """What one magic, or one Python call on a session, did."""

    history: History
    # These say how it changes its session, and apply in this order.
    undoes: int = 0
    resets: bool = False
    start: Branch | None = None  # the conversation that --from or `%chat load` put in the session's place
    entry: Entry | None = None

    # These say what it was made from, and what it started.
    basis: Context | None = None  # what its entry's turn continued
    reads: tuple[Branch, ...] = ()  # what a --once turn or a sweep's rows continued
    work: Work | None = None
    finished_before: Turn | None = None
    serial: int = field(default_factory=itertools.count().__next__)  # higher for a call that was made later

    # These are for Python's calls, which always go to the end of their session.
    by_python: bool = False
    made_in: "Cell | None" = None  # the cell that was running
    is_cut: bool = False  # a cell above it has changed, so it has left the session for good
    stands_for: "Call | None" = None  # this is only a note in `made_in`, of a call that went further down

    # An undo or reset with no place among the cells has removed it for good. `entry` has the settings that survive.
    discarded: bool = False
    discarded_in: "Cell | None" = None  # the cell that was running then

    # These are for its output.
    refusal: ChatError | None = None
    mark: Mark | None = None
    mark_when_sent: Mark | None = None
    link: Link | None = None
    view: View | None = None

    @property
    def restarts(self) -> bool:
        """Whether it is a `%chat reset` or a `%chat load`."""
        return self.resets or (self.start is not None and not (self.by_python or self.entry or self.discarded))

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
    last_run_failed: bool = False  # it raised before making any call, so the calls of the run before still stand
    number: int | None = None
    document: str | None = None
    deleted: bool = False  # it is kept all the same, since a deletion can be undone
    calls: list[Call] = field(default_factory=list)
    not_yet_replaced: deque[Call] = field(default_factory=deque)  # its last run's calls, while it runs again
    # Python's calls from other cells or threads follow whichever cell then ended their session.
    python_calls_after: list[Call] = field(default_factory=list)
    # With no page to give the order, these are the cells with turns that it jumped over and that have not run since.
    skipped: list["Cell"] = field(default_factory=list)

    def __iter__(self) -> Iterator[Call]:
        yield from (*self.calls, *self.not_yet_replaced, *self.python_calls_after)

    def remove(self, unwanted: Callable[[Call], bool]) -> None:
        self.calls = [call for call in self.calls if not unwanted(call)]
        self.not_yet_replaced = deque(call for call in self.not_yet_replaced if not unwanted(call))
        self.python_calls_after = [call for call in self.python_calls_after if not unwanted(call)]

    @property
    def name(self) -> str:
        """What to call it, so that the user can find it."""
        words = cell_source.quote(self.source or self.ran_source or "")
        if self.number:
            return f'cell {self.number} ("{words}")'
        return f'the cell "{words}"'

    @property
    def has_changed(self) -> bool:
        """Whether its magics on screen are no longer the ones that made its calls."""
        # Every cell is asked this several times whenever one runs, so the usual case must not parse anything.
        if self.source == self.ran_source and not self.last_run_failed:
            return False
        if self.source is None or not (ran := cell_source.chat_part(self.ran_source or "")):
            return False
        return self.last_run_failed or cell_source.chat_part(self.source) != ran
