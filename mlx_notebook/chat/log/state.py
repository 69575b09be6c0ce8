"""What each item of a log does. Python's undo, reset and load edit the log instead: see `Log.append`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import cast

from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.chat.log.gaps import Gap, Origin, Reason
from mlx_notebook.chat.log.inputs import Change, Held, Input, Reading
from mlx_notebook.chat.log.on_page import OnPage
from mlx_notebook.chat.log.operations import (
    Add,
    Branch,
    Call,
    CellStart,
    Cut,
    Item,
    Left,
    Load,
    Moved,
    Named,
    NotRun,
    Read,
    Removed,
    Reset,
    Saved,
    Undo,
)
from mlx_notebook.chat.log.session_state import SessionState


@dataclass(eq=False, slots=True)
class State:
    """Every session after one item. It does not change once `after` has returned it."""

    sessions: dict[Named, SessionState]
    cell: CellStart | None = None
    open_gaps: tuple[tuple[Origin | Call, Named, Gap], ...] = ()  # each lasts until the log reaches that cell or call
    held: Mapping[Input, Held] = field(default_factory=dict)  # by the nearest cell above that left each
    on_page: OnPage = field(default_factory=OnPage)
    cell_is_stale: bool = False  # whether the current cell has a stale reply so far
    # These are about the item, if it is a call or a saved reply.
    is_stale: bool = False  # it was made from another conversation than the one above it
    changes: tuple[Change, ...] = ()  # in the other things that it read
    is_certain: bool = True  # whether all that it read is known
    gaps: tuple[Gap, ...] = ()  # in the conversation above it
    dropped: tuple[Entry, ...] = ()  # what it took out of its session

    def after(self, item: Item) -> "State":
        state = State(self.sessions, self.cell, self.open_gaps, self.held, self.on_page, self.cell_is_stale)
        match item:
            case Call():
                state._close_gaps(item)
                state._check(item.readings)
                state._apply(item)
                state._pass_on(item)
            case CellStart():
                state._enter(item)
            case NotRun():
                state._note(item)
            case Left():
                state._leave(item)
            case Saved():
                state._apply_saved(item)
        return state

    def may_need_mark(self, item: Item) -> bool:
        """Whether there is anything to tell the user of the item that led to this state."""
        if not isinstance(item, Call):
            return isinstance(item, Saved)
        is_removed = isinstance(item.operation, Removed)
        return bool(self.cell_is_stale or self.is_stale or self.gaps or self.dropped or is_removed)

    def conversation(self, session: Named) -> Conversation:
        return self.sessions[session].conversation.named(session.name)

    def gaps_in(self, branch: Branch) -> tuple[Gap, ...]:
        return self.sessions[branch.follows].gaps_before(branch.before) if branch.follows else ()

    def _enter(self, start: CellStart) -> None:
        self.cell, self.cell_is_stale = start, start.is_edited
        self._close_gaps(start.cell)
        for cell, call in start.skipped:
            if call.entry_even_if_cut and call.session in self.sessions:
                self._open_gap(call, Gap(cell, Reason.SKIPPED, False, _sets(call.entry_even_if_cut)), until=cell)

    def _leave(self, left: Left) -> None:
        cell, held = cast(CellStart, self.cell).cell, dict(self.held)
        for source, digest in left.digests.items():
            held[source] = Held(cell if cell.id else None, digest, self.cell_is_stale)
        for source in left.in_earlier_kernel:
            held[source] = held.get(source, Held(None, None))._replace(not_yet_run=Held(cell, None, self.cell_is_stale))
        self.held = held

    def _check(self, readings: Iterable[Reading], is_saved: bool = False) -> None:
        """Hold what a reply read against what the cells above have left."""
        for reading in readings:
            held = self.held.get(reading.source)
            if is_saved:
                held = held and (held.not_yet_run or held)
                self.is_certain &= bool(held and held.digest)
            is_untouched = held and held.digest is reading.digest and not held.is_stale
            if not is_untouched and (change := reading.change(held)):
                self.changes += (change,)

    def _pass_on(self, call: Call) -> None:
        """A stale reply makes the session's later turns stale, and whatever reads what its cell leaves."""
        if not isinstance(call.operation, Read):
            self.on_page = self.on_page.without(call.session.name)
        if call.by_python or call.lost:
            return
        self.cell_is_stale |= bool(self.is_stale or self.changes) or any(gap.makes_stale for gap in self.gaps)
        if self.changes and call.entry and not (self.is_stale or self.sessions[call.session].is_stale):
            self._add(call.session, Gap(_cell_of(call), Reason.OUTDATED, changed=self.changes[0].what))

    def _apply_saved(self, saved: Saved) -> None:
        follows = self.on_page.follows(saved.link, self.sessions)
        self.is_stale, self.is_certain = follows is False, follows is True
        self._check(saved.readings, is_saved=True)
        is_stale = self.is_stale or bool(self.changes) or cast(CellStart, self.cell).is_edited
        self.cell_is_stale |= is_stale
        self.on_page = self.on_page.after(saved.link, self.sessions, is_stale)

    def _note(self, not_run: NotRun) -> None:
        if not not_run.has_reply:
            self.on_page = self.on_page.unknown(not_run.session, not_run.gap.is_turn, self.sessions)
        for session, state in self.sessions.items():
            # A reset that found no session made no call, which matters only once there is something to drop.
            is_moot = not_run.has_run and not state.conversation.last
            if not_run.session in (None, session.name) and session.name not in not_run.written and not is_moot:
                self._set(session, state.plus(not_run.gap))

    def _apply(self, call: Call) -> None:
        session = call.session
        if not (state := self.sessions[session]).exists:
            self._set(session, state := state._replace(exists=True))
        match call.operation:
            case Add(entry=entry) if self._is_invalidated(call):
                self.is_stale = True
                self._add(session, _missing(call, entry, Reason.STALE))
                return
            case Add() as add:
                self._fork(call, add.fork)
                self._add_entry(call, add)
            case Read(branches):
                self._set(session, state._replace(latest=call.turn or state.latest))
                self.gaps = tuple(dict.fromkeys(gap for branch in branches for gap in self.gaps_in(branch)))
                self.is_stale = not all(self._now(each).same_as(each.conversation) for each in branches)
                return
            case Undo(count):
                undone = state.undoable()[-count:] if count else []
                self.dropped = tuple(item for item in undone if isinstance(item, Entry))
                self._set(session, state.undone(undone) if count else state)
            case Reset():
                self._restart(call, state.conversation.without(state.conversation.dropped_by_reset()))
            case Load(conversation):
                self._restart(call, conversation.without_lost())
            case Removed() as removed:
                self._fork(call, removed.fork)
                self._leave_removed(call, removed)
                return
            case Cut(entry):
                self.is_stale = True
                self._leave_out(call, entry)
            case Moved(moved):
                if moved.entry and not _cell_of(call).deleted:
                    gap = Gap(_cell_of(call), Reason.WENT_TO_END, False, _sets(moved.entry), by_python=True)
                    self._open_gap(call, gap, until=moved)
        if self.cell and self.cell.is_edited and not (call.by_python or call.lost or self.is_stale):
            self._add(session, Gap(self.cell.cell, Reason.EDITED))

    def _is_invalidated(self, call: Call) -> bool:
        """Whether a reset above has run since a cell's call, or it is a fork that is below its own turns."""
        state = self.sessions[call.session]
        is_fork = call.fork is not None and call.fork.follows is not None
        return (call.serial < state.reset_at or (is_fork and state.conversation.turn_count > 0)) and not call.by_python

    def _add_entry(self, call: Call, add: Add) -> None:
        state, document = self.sessions[call.session], self.cell.document if self.cell else None
        outside = [cell for other, cell in state.first_cells.items() if document and other != document]
        self.gaps = state.gaps + tuple(Gap(cell, Reason.OUTSIDE) for cell in outside)
        self.is_stale = add.basis is not None and not state.conversation.same_as(add.basis)
        latest = call.turn or state.latest
        if self.is_stale or add.entry.lost:
            self._set(call.session, state._replace(latest=latest))
            self._leave_out(call, add.entry)
            return
        first_cells = state.first_cells
        if not call.by_python and document not in first_cells:
            first_cells = {**first_cells, document: _cell_of(call)}
        state = state._replace(latest=latest, last_change_was_a_cell=not call.by_python, first_cells=first_cells)
        self._set(call.session, state.plus(add.entry))

    def _leave_out(self, call: Call, entry: Entry) -> None:
        if not call.by_python:
            self._add(call.session, _missing(call, entry, _why_missing(call)))
        elif call.cell and not call.cell.deleted:
            self._add(call.session, Gap(call.cell, _why_missing(call), False, _sets(entry), by_python=True))

    def _leave_removed(self, call: Call, removed: Removed) -> None:
        self._set(call.session, self.sessions[call.session]._replace(last_change_was_a_cell=False))
        if removed.stays:
            self._add(call.session, removed.stays)
        # The cells between this one and the one that removed its turn would have seen that turn in a Run All.
        is_on_screen = self.cell is not None and self.cell.document is not None and not call.by_python
        if is_on_screen and removed.entry and removed.by and removed.by is not call.cell:
            lost_system = _sets(removed.entry) and not _sets(removed.stays)
            self._open_gap(call, Gap(_cell_of(call), _why_missing(call), False, lost_system), until=removed.by)

    def _fork(self, call: Call, fork: Branch | None) -> None:
        if fork:
            state = self.sessions[call.session]
            self.dropped = tuple(state.conversation.entries)
            self._set(call.session, state.restarted(self._now(fork), self.gaps_in(fork)))

    def _restart(self, call: Call, conversation: Conversation) -> None:
        state = self.sessions[call.session]
        self.dropped = tuple(state.conversation.entries)
        state = state.restarted(conversation)
        is_empty = call.by_python and not (conversation.last or conversation.base)
        reset_at = call.serial if isinstance(call.operation, Reset) else -1
        self._set(call.session, state._replace(last_change_was_a_cell=is_empty, reset_at=reset_at))

    def _now(self, branch: Branch) -> Conversation:
        """What the branch would continue if it were made here."""
        if branch.follows is None:
            return branch.conversation.without_lost()
        return self.sessions[branch.follows].conversation.before(branch.before)

    def _open_gap(self, call: Call, gap: Gap, until: Origin | Call) -> None:
        self._add(call.session, gap)
        self.open_gaps += ((until, call.session, gap),)

    def _close_gaps(self, reached: Origin | Call) -> None:
        for until, session, gap in self.open_gaps:
            if until is reached:
                self._set(session, self.sessions[session].without(gap))
                self.open_gaps = tuple(each for each in self.open_gaps if each[2] is not gap)

    def _add(self, session: Named, item: Entry | Gap) -> None:
        self._set(session, self.sessions[session].plus(item))

    def _set(self, session: Named, state: SessionState) -> None:
        self.sessions = {**self.sessions, session: state}  # The states before this one share the old dict.


def _cell_of(call: Call) -> Origin:
    return cast(Origin, call.cell)


def _sets(entry: Entry | None, setting: str = "system") -> bool:
    return entry is not None and setting in entry.settings


def _missing(call: Call, entry: Entry, reason: Reason) -> Gap:
    return Gap(_cell_of(call), reason, True, _sets(entry), _sets(entry, "tools"), entry.turn)


def _why_missing(call: Call) -> Reason:
    if call.refusal:
        return Reason.REFUSED
    if call.turn and call.turn.feed.error:
        return Reason.FAILED
    return Reason.STOPPED if call.lost else Reason.STALE
