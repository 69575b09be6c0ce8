"""What a reply read, what the cells above it left, and how the two can differ."""

import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mlx_notebook.chat.log.digests import short_hash
from mlx_notebook.chat.log.gaps import Origin
from mlx_notebook.chat.replies.feed import Feed


class Input(NamedTuple):
    """Something that a reply can read.

    A "definition" is a variable as a Python cell last set it. Code is read that way, so that the state which a tool
    or a check changes as it runs does not count as a change to it.
    """

    kind: Literal["variable", "definition", "file", "default"]
    name: str

    def __str__(self) -> str:
        return {"file": "the file ", "default": "the default "}.get(self.kind, "") + f"`{self.name}`"


class Outcome:
    """How a reply or a sweep ended. Until it has, its digest equals no other."""

    def __init__(self, feed: Feed, content: Callable[[], object]) -> None:
        self._pending: tuple[Feed, Callable[[], object]] | None = feed, content
        self._digest = secrets.token_hex(6)
        feed.when_done(self._settle)

    @property
    def digest(self) -> str:
        self._settle()
        return self._digest

    @property
    def running(self) -> Feed | None:
        """The feed that it waits for, if any."""
        self._settle()
        return pending[0] if (pending := self._pending) else None

    def _settle(self) -> None:
        if (pending := self._pending) and pending[0].ending:
            self._digest, self._pending = short_hash(repr(pending[1]())), None


class Digest(NamedTuple):
    """A value's content, as hashes."""

    content: str  # for a table, only of its length and index
    columns: Mapping[str, str] = {}
    outcomes: tuple[Outcome, ...] = ()  # of the replies and sweeps in it
    # If part of it cannot be seen, as with an iterator, each assignment gets a new number and so counts as a change.
    assignment: int = 0

    @property
    def without_columns(self) -> str:
        if not (self.outcomes or self.assignment):
            return self.content
        return short_hash(f"{self.content} {self.assignment} {[each.digest for each in self.outcomes]}")

    @property
    def holds_in_any_kernel(self) -> bool:
        return not self.assignment and not any(each.running for each in self.outcomes)


UNSET = Digest("")  # of a name that is not bound, a missing file, or a default that nobody has set


class Held(NamedTuple):
    """What the nearest cell above left in a source."""

    cell: Origin | None  # None if it was so before any cell ran
    digest: Digest | None  # None if it was too large to digest while no reply read it
    is_stale: bool = False  # that cell has a stale reply
    # A nearer cell that set it in an earlier kernel and has not run in this one. Only saved replies go by it.
    not_yet_run: "Held | None" = None


class Change(NamedTuple):
    """Why a reply no longer follows from one of its inputs."""

    what: str
    read_from: Origin | None  # the cell whose value it used, if that is not the right one
    nearest: Origin | None
    is_passed_on: bool = False  # the value is the same, but the cell that left it is stale


@dataclass(frozen=True, eq=False, slots=True)
class Reading:
    """What a reply found in a source."""

    source: Input
    digest: Digest
    origin: Origin | None = None  # the cell that had left it, if that is known
    was_nearest: bool = False  # whether that was then the nearest cell above to have left it
    # The columns that it used, or None for the whole value. A sweep's check shows its own only as it runs.
    columns: Callable[[], Collection[str] | None] = lambda: None

    def change(self, held: Held | None) -> Change | None:
        """Why it does not follow from what the cells above have left. None if it does, or if that is unknown."""
        held = held or Held(None, None)
        # If it took the value from the right cell at the time, it is enough to say that the value has changed.
        wrong_cell = None if self.origin is held.cell or (self.was_nearest and held.cell) else self.origin
        if held.digest is None and self.origin not in (None, held.cell):
            return Change(str(self.source), wrong_cell, held.cell)
        if held.digest and (what := self._difference(held.digest)):
            return Change(what, wrong_cell, held.cell)
        return Change(str(self.source), None, held.cell, True) if held.is_stale else None

    def _difference(self, now: Digest) -> str | None:
        then, used = self.digest, self.columns()
        if then.without_columns != now.without_columns or (used is None and list(then.columns) != list(now.columns)):
            return str(self.source)
        for column in then.columns if used is None else sorted(used):
            if then.columns.get(column) != now.columns.get(column):
                return f"the column `{column}` of {self.source}"
        return None
