"""Re-runs: a notebook cell replaces what it added last time, in place.

A cell may make several calls. The n-th call of a run replaces the n-th of the run before, and calls
that a run no longer makes are withdrawn when it ends. Each method checks before it changes anything.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlx_notebook.chat.context import Context, Entry
from mlx_notebook.chat.history import History
from mlx_notebook.chat.sweeps.run import SweepRun
from mlx_notebook.chat.turn import Turn
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message


@dataclass
class Call:
    """What one call left behind."""

    history: History
    entry: Entry | None = None  # None if it only read the session
    turn: Turn | None = None
    sweep: SweepRun | None = None
    is_fork: bool = False
    below: list[Entry] = field(default_factory=list)  # what followed its entry when it was placed
    finished_before: Turn | None = None
    # For each session that it branched from: the slot it came after, and that session's reset count.
    branches: dict[History, tuple[object, int]] = field(default_factory=dict)

    @property
    def last_finished(self) -> Turn | None:
        """So that undoing a bad edit brings its reply back at once."""
        return self.turn if self.turn and self.turn.feed.finished else self.finished_before

    def place(self, context: Context) -> int | None:
        return context.entries.index(self.entry) if self.entry in context.entries else None


class Cell:
    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._old: deque[Call] = deque()
        self._branches: dict[History, tuple[object, int]] = {}
        self._below: dict[History, list[Entry]] = {}  # what followed this run's latest entry

    def begin(self) -> None:
        self._old, self._calls = deque([*self._calls, *self._old]), []

    def end(self, succeeded: bool) -> None:
        """A run that failed before its first call destroys nothing."""
        while self._old and (succeeded or self._calls):
            _withdraw(self._old.popleft())
        self._below, self._branches = {}, {}

    def delete(self) -> None:
        self.begin()
        self.end(succeeded=True)

    def branch_from(self, history: History) -> Context:
        """The session as this cell first saw it, while that turn is still there."""
        context = history.context()
        entries, old = context.entries, self._old[0] if self._old else None
        if old and old.history is history and (place := old.place(context)) is not None:
            entries = entries[:place]
        elif old and history in old.branches and old.branches[history][1] == history.resets:
            slots = [entry.slot for entry in entries]
            if (slot := old.branches[history][0]) is None:
                # It saw an empty session. What has since been written at the start was meant for it.
                entries = tuple(_before_first_reply(list(entries)))
            elif slot in slots:
                entries = entries[: slots.index(slot) + 1]
        self._branches[history] = entries[-1].slot if entries else None, history.resets
        return Context(context.base, entries, history.name)

    def ask_once(
        self, history: History, context: Context, messages: tuple[Message, ...], given: Mapping[str, Any]
    ) -> Turn:
        turn = self._start(history, context.plan_turn(history.runtime, messages, given, history.name))
        self._replace(Call(history, turn=turn))
        return turn

    def start_sweep(self, history: History, sweep: SweepRun) -> None:
        self._replace(Call(history, sweep=sweep))
        sweep.start(history)

    def ask(
        self, history: History, fork: Context | None, messages: tuple[Message, ...], given: Mapping[str, Any]
    ) -> tuple[Turn, Entry]:
        with history.lock:
            above, below = self._surroundings(history, fork)
            turn, entry = (
                above.plan_turn(history.runtime, messages, given, history.name),
                self._in_place(history, above),
            )
            if entry and entry.turn and turn.repeats(entry.turn) and entry.settings == turn.sticky:
                turn = entry.turn
            else:
                entry = history.entry_for(self._start(history, turn))
            return turn, self._put(history, fork, above, entry, below)

    def add(self, history: History, fork: Context | None, message: Message, settings: Mapping[str, Any]) -> Entry:
        with history.lock:
            above, below = self._surroundings(history, fork)
            entry, old = history.added_entry(above, message, settings), self._in_place(history, above)
            if old and not old.turn and (old.messages, old.settings) == (entry.messages, entry.settings):
                entry = old
            return self._put(history, fork, above, entry, below)

    def _start(self, history: History, turn: Turn) -> Turn:
        if self._old and self._old[0].turn:
            turn.succeed(self._old[0].turn, self._old[0].last_finished)
        history.start(turn)
        return turn

    def _surroundings(self, history: History, fork: Context | None) -> tuple[Context, list[Entry]]:
        """What comes before this call's entry, and what comes after it."""
        context, old = history.context(), self._old[0] if self._old else None
        entries = list(context.entries)
        place = old.place(context) if old and old.history is history else None
        # A loop that has grown, or a retry after a failure, goes above the cells that were below it.
        was_lost = old and old.history is history and old.entry and old.entry.lost
        below = old.below if old and was_lost else self._below.get(history, [])
        if place is not None:
            above, below = entries[:place], entries[place + 1 :]
        elif below and entries[-len(below) :] == below:
            above = entries[: -len(below)]
        else:
            above, below = entries, []
        if fork:
            started_it = old and old.history is history and old.is_fork and (place is not None or was_lost)
            if any(entry.messages and not (started_it and entry.owner is not history) for entry in above):
                raise ChatError(
                    f"{history.name} already has turns, which --from would drop. "
                    f"Name a new session, or run `%chat reset {history.name}` first."
                )
            return Context(fork.base, fork.entries, history.name), below
        if old and old.is_fork and place is not None:
            return Context({}), below
        if old and old.entry:
            above = [entry for entry in above if entry.left_by is not old.entry.slot]
        return Context(context.base, tuple(above), history.name), below

    def _in_place(self, history: History, above: Context) -> Entry | None:
        """The last run's entry, if it is still there with the same past."""
        entry = self._old[0].entry if self._old and self._old[0].history is history else None
        is_there = history.entries[: len(above.entries) + 1] == [*above.entries, entry]
        return entry if is_there and history.base == above.base else None

    def _put(self, history: History, fork: Context | None, above: Context, entry: Entry, below: list[Entry]) -> Entry:
        old = self._old[0] if self._old else None
        call = Call(
            history, entry, entry.turn, is_fork=fork is not None, finished_before=old.last_finished if old else None
        )
        if old and old.entry is entry:
            self._old.popleft()
            history.latest = entry.turn or history.latest
        else:
            if old and old.entry:
                entry.slot = old.entry.slot
            below = _before_first_reply(below)
            history.base = dict(above.base)
            self._silence_old_calls()
            _rewrite(history, [*above.entries, entry, *below])
            if old:
                _withdraw(self._old.popleft())
        self._below[history] = call.below = below
        self._record(call)
        return entry

    def _replace(self, call: Call) -> None:
        self._silence_old_calls()
        if self._old:
            call.finished_before = self._old[0].last_finished
            _withdraw(self._old.popleft())
        self._record(call)

    def _record(self, call: Call) -> None:
        call.branches, self._branches = self._branches, {}
        self._calls.append(call)

    def _silence_old_calls(self) -> None:
        """Their outputs are gone already, so there is nothing to mark stale."""
        for call in self._old:
            if call.entry:
                call.entry.on_stale = None


def _before_first_reply(entries: list[Entry]) -> list[Entry]:
    """Written messages still stand after an edit above them. A reply to the old text does not."""
    cut = next((index for index, entry in enumerate(entries) if entry.turn), len(entries))
    return entries[:cut]


def _rewrite(history: History, entries: list[Entry]) -> None:
    kept = set(entries)
    dropped = [entry for entry in history.entries if entry not in kept and entry.owner is history]
    history.entries = entries
    for entry in entries:
        if not entry.turn and entry.behind and any(entry.behind is gone.turn for gone in dropped):
            entry.behind = None  # that turn is being replaced, which must not lose what was written after it
    for entry in reversed(dropped):
        if entry.on_stale:
            entry.on_stale()
        if entry.turn:
            entry.turn.feed.cancel("a cell before it was changed")


def _withdraw(call: Call) -> None:
    with call.history.lock:
        context = call.history.context()
        if call.entry and (place := call.place(context)) is not None:
            call.entry.on_stale = None
            above = () if call.is_fork else context.entries[:place]
            _rewrite(call.history, [*above, *_before_first_reply(list(context.entries[place + 1 :]))])
    if work := call.sweep or call.turn:
        work.cancel("its cell was run again")
