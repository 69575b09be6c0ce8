"""A conversation at one moment: what a new turn continues."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlx_notebook.chat.options.resolution import with_settings
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.turn import Past, Turn
from mlx_notebook.protocol.messages import Message


@dataclass(eq=False)
class Entry:
    """What one call added to a history. Forks share entries."""

    owner: object
    messages: tuple[Message, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # sticky options
    turn: Turn | None = None  # generates the message that follows `messages`
    behind: Turn | None = None  # was pending when this was added
    slot: object = field(default_factory=object)  # its cell's place, which outlives a re-run
    left_by: object = None  # the slot of the undone turn whose settings these are
    on_stale: Callable[[], None] | None = None

    @property
    def answer_count(self) -> int:
        return (self.turn is not None) + sum(message.role == "assistant" for message in self.messages)

    @property
    def lost(self) -> bool:
        return any(turn and turn.feed.lost for turn in (self.turn, self.behind))


@dataclass(frozen=True)
class Context:
    base: Mapping[str, Any]
    entries: tuple[Entry, ...] = ()
    session: str | None = None  # the name of the session that it was read from

    def plan_turn(
        self,
        runtime: Runtime,
        messages: tuple[Message, ...],
        given: Mapping[str, Any],
        session: str | None = None,
        background: bool = False,
    ) -> Turn:
        """A checked turn of `session` that continues this conversation. Nothing is sent yet."""
        past = Past(self.session, self.settings(runtime.defaults), self.answer_count, self.pending, self.messages)
        return Turn(runtime, past, messages, given, session, background)

    def settings(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        settings = with_settings(defaults, self.base)
        for entry in self.entries:
            if entry.settings:
                settings = with_settings(settings, entry.settings)
        return settings

    @property
    def last_turn(self) -> Turn | None:
        return next((entry.turn for entry in reversed(self.entries) if entry.turn), None)

    @property
    def pending(self) -> Turn | None:
        """The last turn, unless it has finished. It cannot finish before those ahead of it."""
        turn = self.last_turn
        return turn if turn and not turn.feed.finished else None

    @property
    def answer_count(self) -> int:
        return sum(entry.answer_count for entry in self.entries)

    def before(self, turn: int) -> "Context":
        """Without that turn and all that follows it."""
        answers = itertools.accumulate(entry.answer_count for entry in self.entries)
        kept = (entry for entry, count in zip(self.entries, answers, strict=True) if count < turn)
        return Context(self.base, tuple(kept), self.session)

    def messages(self, system: str | None) -> list[Message]:
        """Whole only when nothing is pending."""
        messages = [Message.of("system", system)] if system else []
        for entry in self.entries:
            messages += entry.messages
            if entry.turn:
                messages += entry.turn.answers
        return messages
