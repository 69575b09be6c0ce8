"""What a log is made of: calls that each do one operation to a session, and the notebook's cells between them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.chat.log.gaps import Gap, Origin
from mlx_notebook.chat.log.inputs import Digest, Input, Reading
from mlx_notebook.chat.pending import Work
from mlx_notebook.chat.turn import Turn
from mlx_notebook.protocol.errors import ChatError


class Named(Protocol):
    """A session, as far as the fold needs to know it."""

    name: str | None


@dataclass(eq=False)
class Branch:
    """The conversation that a fork, a --once turn or a sweep continued."""

    conversation: Conversation
    follows: Named | None = None  # the session that it came from, until Python drops those turns from it
    before: int | None = None  # as in --before


@dataclass(frozen=True)
class Add:
    """Add a turn or a written message. A turn counts only while the conversation above is still its `basis`."""

    entry: Entry
    basis: Conversation | None = None  # None for a written message, which follows anything
    fork: Branch | None = None  # as in --from


@dataclass(frozen=True)
class Read:
    """A --once turn or a sweep, which changes no session."""

    branches: tuple[Branch, ...]


@dataclass(frozen=True)
class Undo:
    count: int


@dataclass(frozen=True)
class Reset:
    pass


@dataclass(frozen=True)
class Load:
    conversation: Conversation


@dataclass(frozen=True)
class Removed:
    """Replaces an operation that an undo, reset or load from Python has removed for good."""

    by: Origin | None  # the cell that was running then
    entry: Entry | None  # what it had added
    stays: Entry | None = None  # the settings that outlast it
    fork: Branch | None = None


@dataclass(frozen=True)
class Cut:
    """A Python turn that was dropped because a cell above it changed."""

    entry: Entry


@dataclass(frozen=True)
class Moved:
    """Marks the cell that made a Python call, when the call itself was placed further down."""

    call: "Call"


Operation = Add | Read | Undo | Reset | Load | Removed | Cut | Moved


@dataclass(eq=False)
class Call:
    """One operation on one session, made by a magic or by Python."""

    session: Named
    operation: Operation
    work: Work | None = None  # the turn or the sweep that it started
    cell: Origin | None = None  # the cell that was running
    by_python: bool = True
    refusal: ChatError | None = None  # why its work was not sent, if a turn above it had failed
    readings: Sequence[Reading] = ()  # what a magic found in the notebook's variables, files and defaults
    serial: int = field(default_factory=itertools.count().__next__)  # higher for a call that was made later

    @property
    def entry(self) -> Entry | None:
        """What it adds to its session, if it still tries to."""
        return self.operation.entry if isinstance(self.operation, Add) else None

    @property
    def entry_even_if_cut(self) -> Entry | None:
        return self.operation.entry if isinstance(self.operation, Add | Cut) else None

    @property
    def turn(self) -> Turn | None:
        return self.work if isinstance(self.work, Turn) else None

    @property
    def lost(self) -> bool:
        """Whether its turn was stopped or failed, or is about to go with one that was."""
        return isinstance(self.work, Turn) and self.work.lost

    @property
    def fork(self) -> Branch | None:
        return self.operation.fork if isinstance(self.operation, Add | Removed) else None

    @property
    def branches(self) -> tuple[Branch, ...]:
        if isinstance(self.operation, Read):
            return self.operation.branches
        return (self.fork,) if self.fork else ()


class CellStart(NamedTuple):
    """The calls that follow are in this cell."""

    cell: Origin
    document: str | None  # None if no page has reported the cell
    is_edited: bool  # its magics on screen are no longer the ones that made its calls
    skipped: tuple[tuple[Origin, Call], ...] = ()  # the cells that a Run All jumped over to get here, by their calls


@dataclass(frozen=True, eq=False)
class NotRun:
    """The cell's source would change a session, but it has made no such call."""

    gap: Gap
    session: str | None  # None if it could be any session
    written: frozenset[str | None]  # the sessions that the cell does have calls on
    has_run: bool
    has_reply: bool  # whether the cell shows one, from this kernel or an earlier one


class Left(NamedTuple):
    """What the cell's last run left in the variables, files and defaults that replies read."""

    digests: Mapping[Input, Digest | None]
    in_earlier_kernel: frozenset[Input]  # what it left for saved replies, if it has not run in this kernel


@dataclass(frozen=True, eq=False)
class Saved:
    """A reply that an earlier kernel left on the page. It is in no session, but can still go stale."""

    link: Mapping[str, Any]  # as notebook/cells/links.py writes it
    readings: tuple[Reading, ...]
    origins: Mapping[Input, str | None]  # the id of the cell that had left each, where that is known


Item = Call | CellStart | NotRun | Left | Saved
