"""The state behind a Session: its entries, pending ones included."""

from collections.abc import Mapping
from typing import Any, Protocol

from mlx_notebook.chat.log.context import Context, Drop, Entry
from mlx_notebook.chat.pending import PendingWork
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.turn import Turn
from mlx_notebook.interrupts import uninterrupted
from mlx_notebook.protocol.messages import Message


class Observer(Protocol):
    """Hears of each change to a history, with the history's lock held."""

    def appended(self, history: "History", entry: Entry) -> None: ...

    def undone(self, history: "History", drop: Drop) -> None: ...

    def restarted(self, history: "History", drop: Drop) -> None:
        """Every entry was dropped, by a reset or because the history was replaced."""


class History:
    """Every change takes effect at once, in call order. Nothing here waits."""

    def __init__(self, runtime: Runtime, start: Context) -> None:
        self.runtime = runtime
        self.name: str | None = None
        self.pending = PendingWork()  # its undone turns, --once turns and sweeps are here too
        self.latest: Turn | None = None  # the last turn that was asked, committed or not
        self.observer: Observer | None = None
        self._lock = runtime.history_lock
        self._base, self._entries = start.base, list(start.entries)

    def context(self) -> Context:
        """The conversation as it is now."""
        with self._lock:
            self._entries = [entry for entry in self._entries if not entry.lost]
            return Context(self._base, tuple(self._entries), self.name)

    @uninterrupted()
    def start(self, turn: Turn) -> None:
        """Send a turn as this session's work, without adding it to the conversation."""
        turn.start()
        self.pending.add(turn)
        self.latest = turn

    def send(self, messages: tuple[Message, ...], given: Mapping[str, Any], commit: bool = True) -> Turn:
        """Ask at the end of the conversation."""
        with self._lock:
            turn = self.context().plan_turn(self.runtime, messages, given, self.name)
            self.start(turn)
            if commit:
                self.append(Entry.of_turn(turn))
            return turn

    def add(self, message: Message, settings: Mapping[str, Any]) -> None:
        with self._lock:
            self.append(Entry.written(message, settings, behind=self.context().pending))

    def append(self, entry: Entry) -> None:
        with self._lock:
            self._entries.append(entry)
            if self.observer:
                self.observer.appended(self, entry)

    def undo(self, count: int) -> None:
        """An undone reply is not cancelled, since a headless run would have finished it by now."""
        with self._lock:
            context = self.context()
            drop = context.dropped_by_undo(count)
            self.mirror(context.without(drop))
            self.latest = self.context().last_turn
            if self.observer:
                self.observer.undone(self, drop)

    def reset(self) -> None:
        with self._lock:
            context = self.context()
            drop = context.dropped_by_reset()
            self._restart(context.without(drop), drop)

    def replace(self, context: Context) -> None:
        with self._lock:
            self._restart(context, {})

    def mirror(self, context: Context) -> None:
        """Hold this conversation, and do not tell the observer. It is how the observer makes its own changes."""
        with self._lock:
            self._base, self._entries = context.base, list(context.entries)

    def _restart(self, context: Context, drop: Drop) -> None:
        self.mirror(context)
        self.latest = None
        if self.observer:
            self.observer.restarted(self, drop)
