"""A conversation at one moment: what a new turn continues."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_notebook.chat.options.resolution import with_settings
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.turn import Past, Turn
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.shared_sequence import shared_objects

_OF_THE_MODEL = ("model", "revision", "adapter_path", "base_url", "api_key_env", "was_remote")


@dataclass(frozen=True, eq=False)
class Entry:
    """What one call added to a history: a turn, a written message or only settings. Forks share entries."""

    messages: tuple[Message, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # sticky options, which hold from here on
    turn: Turn | None = None  # generates the answer to `messages`
    behind: Turn | None = None  # the turn that was pending when Python wrote this, and that it is lost with

    @staticmethod
    def of_turn(turn: Turn) -> "Entry":
        return Entry(turn.messages, turn.sticky, turn)

    @staticmethod
    def written(message: Message, settings: Mapping[str, Any], behind: Turn | None = None) -> "Entry":
        """A message that nothing generates. A system message is a setting, since a session has only one."""
        if message.role == "system":
            return Entry(settings={**settings, "system": message.text})
        return Entry((message,), settings, behind=behind)

    def same_as(self, other: "Entry | None") -> bool:
        """Whether the model would see no difference between the two."""
        if other is None or other is self:
            return other is self
        # A turn with tools is made anew each time that its cell runs, even if all of it then comes out the same.
        if self.turn and other.turn and all(turn.runs_tools and turn.feed.finished for turn in (self.turn, other.turn)):
            return (self.all_messages, self.settings) == (other.all_messages, other.settings) and (
                self.turn.past.messages(self.turn.system) == other.turn.past.messages(other.turn.system)
                and self.turn.past.settings == other.turn.past.settings
            )
        return (self.turn, self.messages, self.settings) == (other.turn, other.messages, other.settings)

    @property
    def all_messages(self) -> tuple[Message, ...]:
        """Its messages with their answers, which are whole only when its turn has finished."""
        return (*self.messages, *self.turn.answers) if self.turn else self.messages

    @property
    def after_undo(self) -> "Entry | None":
        """What stays when it is undone: its sticky options, since they hold for later turns."""
        return Entry(settings=self.settings) if self.settings else None

    @property
    def answer_count(self) -> int:
        """A turn's steps count once between them."""
        roles = ["", *(message.role for message in self.messages)]
        written = sum(role == "assistant" and before != "tool" for before, role in itertools.pairwise(roles))
        return (self.turn is not None) + written

    @property
    def lost(self) -> bool:
        """Whether it will never be committed, because its turn or the one before was cancelled or failed."""
        turn = self.turn or self.behind
        return turn is not None and turn.lost


# Entries that leave a history, each with what stays in its place.
Drop = Mapping[Entry, Entry | None]


@dataclass(frozen=True)
class Context:
    base: Mapping[str, Any]  # the settings that the session was made with
    entries: Sequence[Entry] = ()
    session: str | None = None  # the name of the session that it was read from

    def __post_init__(self) -> None:
        # Each turn keeps the conversation that it continued, and a copy for each would grow with the square.
        object.__setattr__(self, "entries", shared_objects(self.entries))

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
    def tool_names(self) -> list[str]:
        """The names of the tools that it has, or that it had when it was saved."""
        settings = self.settings({})
        return (
            [tool.spec.name for tool in settings["tools"]]
            if "tools" in settings
            else settings.get("unloaded_tools", [])
        )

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

    @property
    def turn_count(self) -> int:
        """How many times it can be undone."""
        return sum(bool(entry.messages) for entry in self.entries)

    def settled(self) -> "Context":
        """Wait for its pending turns, and leave out those that were lost."""
        for entry in self.entries:
            if entry.turn:
                entry.turn.wait()
        return replace(self, entries=tuple(entry for entry in self.entries if not entry.lost))

    def dropped_by_undo(self, count: int) -> Drop:
        """The last `count` turns. Raises ChatError if there are fewer."""
        turns = [entry for entry in self.entries if entry.messages]
        if count > len(turns):
            raise ChatError(f"Cannot undo {plural(count, 'turn')}: the session has {len(turns)}.")
        return {entry: entry.after_undo for entry in turns[len(turns) - count :]}

    def dropped_by_reset(self) -> Drop:
        """Every entry. The model that the session started with stays, but not a later change of model."""
        drop: dict[Entry, Entry | None] = dict.fromkeys(self.entries)
        first = next((entry for entry in self.entries if entry.settings or entry.turn), None)
        if first and (model := {key: value for key, value in first.settings.items() if key in _OF_THE_MODEL}):
            drop[first] = Entry(settings=model)
        return drop

    def without(self, drop: Drop) -> "Context":
        return replace(self, entries=tuple(filter(None, (drop.get(entry, entry) for entry in self.entries))))

    def before(self, turn: int) -> "Context":
        """The conversation without that turn and all that follows it."""
        answers = itertools.accumulate(entry.answer_count for entry in self.entries)
        kept = (entry for entry, count in zip(self.entries, answers, strict=True) if count < turn)
        return replace(self, entries=tuple(kept))

    def messages(self, system: str | None) -> list[Message]:
        """What the model sees of it, which is whole only when no turn is pending."""
        opening = [Message.of("system", system)] if system else []
        return opening + [message for entry in self.entries for message in entry.all_messages]
