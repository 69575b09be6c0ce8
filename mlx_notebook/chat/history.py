"""The state behind a Session: its entries, pending ones included."""

from collections.abc import Iterable, Mapping
from typing import Any

from mlx_notebook.chat.context import Context, Entry
from mlx_notebook.chat.pending import PendingWork
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.turn import Turn
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message


class History:
    """Every change takes effect at once, in call order. Only reading waits."""

    def __init__(
        self, runtime: Runtime, name: str | None, base: Mapping[str, Any], entries: Iterable[Entry] = ()
    ) -> None:
        self.name = name
        self.runtime = runtime
        self.lock = runtime.history_lock
        self.base = dict(base)
        self.entries = list(entries)
        self.resets = 0
        self.latest: Turn | None = None  # committed or not, for the inspector
        self.pending = PendingWork()  # with undone turns, --once turns and sweeps

    def context(self) -> Context:
        with self.lock:
            self.entries = [entry for entry in self.entries if not entry.lost]
            return Context(self.base, tuple(self.entries), self.name)

    def settled(self) -> Context:
        """The history as it is now, once its pending turns have ended."""
        context = self.context()
        for entry in context.entries:
            if entry.turn:
                entry.turn.feed.wait()
        return Context(context.base, tuple(entry for entry in context.entries if not entry.lost))

    def start(self, turn: Turn) -> None:
        turn.start()
        self.pending.add(turn)
        self.latest = turn

    def entry_for(self, turn: Turn) -> Entry:
        return Entry(self, turn.messages, turn.sticky, turn, turn.past.pending)

    def added_entry(self, context: Context, message: Message, settings: Mapping[str, Any]) -> Entry:
        if message.role == "system":
            return Entry(self, settings={**settings, "system": message.text})
        return Entry(self, (message,), dict(settings), behind=context.pending)

    def undo(self, count: int) -> None:
        """An undone reply is not cancelled: a headless run would have finished it by now."""
        with self.lock:
            turns = [entry for entry in self.context().entries if entry.messages]
            if count > len(turns):
                raise ChatError(f"Cannot undo {plural(count, 'turn')}: the session has {len(turns)}.")
            undone = turns[len(turns) - count :]
            # Sticky options hold for later turns, so they stay.
            self.entries = [
                Entry(self, settings=entry.settings, left_by=entry.slot) if entry in undone else entry
                for entry in self.entries
                if entry not in undone or entry.settings
            ]
            self.latest = self.context().last_turn

    def reset(self) -> None:
        """The model that the session started with stays. A later change of model goes with its turn."""
        with self.lock:
            first = next((entry for entry in self.context().entries if entry.settings or entry.turn), Entry(None))
            model = {key: value for key, value in first.settings.items() if key != "system"}
            kept = Entry(self, settings=model, left_by=first.left_by or first.slot)
            self.become(Context(self.base, (kept,) if model else ()))

    def become(self, context: Context) -> None:
        with self.lock:
            self.base, self.entries, self.latest = dict(context.base), list(context.entries), None
            self.resets += 1
