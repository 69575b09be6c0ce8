"""The log that owns a session's history. A session has one to itself until a notebook's cell uses it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import cast

from mlx_notebook.chat.log.conversation import Conversation, Drop, Entry
from mlx_notebook.chat.log.fold import Fold
from mlx_notebook.chat.log.gaps import Origin
from mlx_notebook.chat.log.operations import Add, Branch, Call, Cut, Load, Moved, Named, Read, Removed, Reset, Undo
from mlx_notebook.chat.log.state import State
from mlx_notebook.chat.pending import PendingWork, Work
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.turn import Turn
from mlx_notebook.interrupts import StateLock, uninterrupted


class History:
    """A session's name, its pending work, and the log that has its turns."""

    def __init__(self, runtime: Runtime, start: Conversation) -> None:
        self.runtime = runtime
        self.name: str | None = None
        self.pending = PendingWork()  # its undone turns, --once turns and sweeps are here too
        self.latest: Turn | None = None  # the last turn that was asked, committed or not
        self.log = Log.of(self, start)

    def conversation(self) -> Conversation:
        """The conversation at the end of the log."""
        with self.runtime.history_lock:
            return self.log.state().conversation(self)

    def rename(self, name: str) -> None:
        with self.runtime.history_lock:
            if name != self.name:
                self.name = name
                self.log.refold()

    @uninterrupted()
    def start(self, work: Work) -> None:
        """Send a turn or a sweep as this session's work."""
        work.start()
        self.pending.add(work)
        self.latest = work if isinstance(work, Turn) else self.latest


class Log:
    """Calls in order. Python's go at the end and take effect at once. Hold `lock` to use it, and never wait then."""

    def __init__(self, lock: StateLock, sessions: tuple[Named, ...] = ()) -> None:
        self.lock = lock
        self._fold = Fold(sessions)

    @staticmethod
    def of(history: History, start: Conversation) -> "Log":
        """A log for this session alone."""
        log = Log(history.runtime.history_lock, (history,))
        log._insert_first(Call(history, Load(start)))
        return log

    def state(self) -> State:
        """The state after the last call."""
        return self._fold.state()

    def calls(self) -> Iterator[Call]:
        return iter(cast(list[Call], self._fold.items))

    def refold(self) -> None:
        """Call it when something that the fold reads has changed in place."""
        self._fold.forget_from(0)

    def refold_from(self, call: Call) -> None:
        """Call it when this call has changed in place."""
        with suppress(ValueError):  # The fold does not have the calls of deleted cells.
            self._fold.forget_from(self._fold.items.index(call))

    def append(self, history: History, call: Call) -> None:
        """Apply a call from Python. An undo, reset or load is not logged: it removes calls for good."""
        match call.operation:
            case Add(fork=fork) as add:
                if fork:
                    self._restart(history, fork.conversation, {})
                    history.latest = call.turn
                    call.operation = replace(add, fork=None)
                self._insert_last(call)
            case Undo(count):
                self._undo(history, history.conversation().dropped_by_undo(count))
                history.latest = history.conversation().last_turn
            case Reset():
                drop = (conversation := history.conversation()).dropped_by_reset()
                self._restart(history, Conversation(conversation.base), drop)
            case Load(conversation):
                self._restart(history, conversation, {})

    @property
    def running_cell(self) -> Origin | None:
        return None

    def _insert_first(self, call: Call) -> None:
        self._fold.follow([call, *self._fold.items])

    def _insert_last(self, call: Call) -> None:
        items = cast(list[Call], self._fold.items)
        # All that follows a lost turn is lost too, so such calls are always the last.
        while items[-1].entry and items[-1].entry.lost:
            items.pop()
            self._fold.forget_from(len(items))
        items.append(call)

    def _calls_changed(self) -> None:
        self._fold.follow([call for call in self.calls() if not can_be_forgotten(call)])

    def _undo(self, history: History, drop: Drop) -> None:
        """An undone reply is not cancelled, since a headless run would have finished it by now."""
        self._detach_branches(history, drop)
        for call in self.calls():
            if call.session is not history:
                continue
            before = call.operation
            if isinstance(before, Load) and not drop.keys().isdisjoint(before.conversation.entries):
                call.operation = Load(before.conversation.without(drop))
            elif call.fork and not drop.keys().isdisjoint(call.fork.conversation.entries):
                fork = Branch(call.fork.conversation.without(drop))
                call.operation = replace(cast(Add | Removed, call.operation), fork=fork)
            if call.entry and call.entry in drop:
                self._remove(call, drop[call.entry], call.fork)
            if call.operation is not before:
                self.refold_from(call)
        self._calls_changed()

    def _restart(self, history: History, start: Conversation, drop: Drop) -> None:
        """Remove all of the session's calls. It then holds `start`, and whatever `drop` says stays."""
        self._detach_branches(history, None)
        staying = dict(drop)
        for call in self.calls():
            if call.session is history and not isinstance(call.operation, Read):
                # The model that a reset keeps stays with the cell that named it, and goes if that cell changes.
                entry = call.operation.stays if isinstance(call.operation, Removed) else call.entry
                self._remove(call, staying.pop(entry, None) if entry else None)
        for entry in filter(None, staying.values()):
            start = start.plus(entry)
        self._insert_first(Call(history, Load(start)))  # A new first item has the whole log folded again.
        self._calls_changed()
        history.latest = None

    def _detach_branches(self, history: History, drop: Drop | None) -> None:
        """A fork, a --once turn or a sweep keeps what it read when Python drops that from the session."""
        for call in self.calls():
            for branch in call.branches:
                if branch.follows is history and (drop is None or drop.keys() & branch.conversation.entries):
                    branch.follows = None
                    self.refold_from(call)

    def _remove(self, call: Call, stays: Entry | None = None, fork: Branch | None = None) -> None:
        was = call.operation if isinstance(call.operation, Removed) else Removed(self.running_cell, call.entry)
        call.operation = Removed(was.by, None if call.by_python else was.entry, stays, fork)
        call.work = None if call.by_python else call.work


def can_be_forgotten(call: Call) -> bool:
    """Whether a call from Python has left its session, and there is nothing more to say of it."""
    match call.operation:
        case Moved(moved):
            return moved.entry is None or moved.lost
        case Removed(stays=stays):
            return call.by_python and not stays
        case Cut():
            return call.cell is None
    return False
