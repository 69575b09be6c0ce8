"""A conversation at one moment: what a new turn continues. It never changes, so turns and forks share it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_notebook.chat.options.resolution import with_settings
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.turn import Past, Turn
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message
from mlx_notebook.store.store import Store

Settings = Mapping[str, Any]
_OF_THE_MODEL = ("model", "revision", "adapter_path", "base_url", "api_key_env", "was_remote")


@dataclass(frozen=True, eq=False)
class Entry:
    """One item of a conversation: a generated turn, a written message or only settings."""

    messages: tuple[Message, ...] = ()
    settings: Settings = field(default_factory=dict)  # sticky options, which hold from here on
    turn: Turn | None = None  # generates the answer to `messages`
    depends_on: Turn | None = None  # the turn that was pending when Python wrote this, and that it is lost with

    @staticmethod
    def of_turn(turn: Turn) -> "Entry":
        return Entry(turn.messages, turn.sticky, turn)

    @staticmethod
    def written(message: Message, settings: Settings, depends_on: Turn | None = None) -> "Entry":
        """A message that nothing generates. A system message is a setting, since a session has only one."""
        if message.role == "system":
            return Entry(settings={**settings, "system": message.text})
        return Entry((message,), settings, depends_on=depends_on)

    def same_as(self, other: "Entry") -> bool:
        """Whether the model would see no difference between the two."""
        if self.turn and other.turn:
            return self.turn is other.turn or self.turn.same_as(other.turn)
        return (self.turn, self.messages, self.settings) == (other.turn, other.messages, other.settings)

    @property
    def all_messages(self) -> tuple[Message, ...]:
        """Its messages with their answers, which are whole only when its turn has finished."""
        return self.turn.all_messages if self.turn else self.messages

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
        if self.turn:
            return self.turn.lost
        # The turns behind a lost one are cancelled one by one, and the message must not outlast them meanwhile.
        turn = self.depends_on
        while turn and not turn.done:
            turn = turn.past.pending
        return turn is not None and turn.lost


# Entries that leave a conversation, each with what stays in its place.
Drop = Mapping[Entry, Entry | None]


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Conversation:
    """A linked list of entries, with running totals, so that adding one costs the same at any length."""

    base: Settings = field(default_factory=dict)  # the settings that the session was made with
    session: str | None = None  # the name of the session that it was read from
    last: Entry | None = None
    earlier: "Conversation | None" = None  # all but `last`
    last_turn: Turn | None = None
    answer_count: int = 0
    turn_count: int = 0  # how many times it can be undone
    _changes: tuple[Any, ...] = ()  # the entries' settings, as nested pairs of (the earlier ones, the latest)

    @staticmethod
    def of(base: Settings, entries: Iterable[Entry] = (), session: str | None = None) -> "Conversation":
        conversation = Conversation(base, session)
        for entry in entries:
            conversation = conversation.plus(entry)
        return conversation

    def plus(self, entry: Entry) -> "Conversation":
        return Conversation(
            self.base,
            self.session,
            entry,
            self,
            entry.turn or self.last_turn,
            self.answer_count + entry.answer_count,
            self.turn_count + bool(entry.messages),
            (self._changes, entry.settings) if entry.settings else self._changes,
        )

    def named(self, session: str | None) -> "Conversation":
        return self if session == self.session else replace(self, session=session)

    @property
    def entries(self) -> list[Entry]:
        return list(self._from_the_end())[::-1]

    def plan_turn(
        self,
        runtime: Runtime,
        messages: tuple[Message, ...],
        given: Settings,
        session: str | None = None,
        memory: Store | None = None,
        background: bool = False,
    ) -> Turn:
        """A checked turn of `session` that continues this conversation. Nothing is sent yet."""
        settings, own = self.settings(runtime.defaults), tuple(self.settings({}))
        past = Past(self.session, settings, self.answer_count, own, self.pending, self.messages)
        return Turn(runtime, past, messages, given, session, memory, background)

    def settings(self, defaults: Settings) -> dict[str, Any]:
        changes, rest = [], self._changes
        while rest:
            rest, latest = rest
            changes.append(latest)
        settings = with_settings(defaults, self.base)
        for change in reversed(changes):
            settings = with_settings(settings, change)
        return settings

    def same_as(self, other: "Conversation") -> bool:
        """Whether a turn that continued one would make the same request on the other."""
        for mine, theirs in itertools.zip_longest(self._from_the_end(), other._from_the_end()):
            if not (mine and theirs and mine.same_as(theirs)):
                return False
            if mine.turn:
                # A turn's request holds all that came before it, so the comparison can end here.
                return mine.turn is theirs.turn or self.settings({}) == other.settings({})
        return self.base == other.base

    @property
    def tool_names(self) -> list[str]:
        """The names of the tools that it has, or that it had when it was saved."""
        settings = self.settings({})
        if "tools" in settings:
            return [tool.spec.name for tool in settings["tools"]]
        return list(settings.get("unloaded_tools", []))

    @property
    def pending(self) -> Turn | None:
        """The last turn, unless it has finished. It cannot finish before those ahead of it."""
        turn = self.last_turn
        return turn if turn and not turn.feed.finished else None

    def settled(self) -> "Conversation":
        """Wait for its pending turns, and leave out those that were lost."""
        for entry in self.entries:
            if entry.turn:
                entry.turn.wait()
        return self.without_lost()

    def without_lost(self) -> "Conversation":
        return self.without({entry: None for entry in self._from_the_end() if entry.lost})

    def dropped_by_undo(self, count: int) -> Drop:
        """The last `count` turns. Raises ChatError if there are fewer."""
        if count > self.turn_count:
            raise ChatError(f"Cannot undo {plural(count, 'turn')}: the session has {self.turn_count}.")
        turns = (entry for entry in self._from_the_end() if entry.messages)
        return {entry: entry.after_undo for entry in itertools.islice(turns, count)}

    def dropped_by_reset(self) -> Drop:
        """Every entry. The model that the session started with stays, but not a later change of model."""
        drop: dict[Entry, Entry | None] = dict.fromkeys(self.entries)
        first = next((entry for entry in drop if entry.settings or entry.turn), None)
        if first and (model := {key: value for key, value in first.settings.items() if key in _OF_THE_MODEL}):
            drop[first] = Entry(settings=model)
        return drop

    def without(self, drop: Drop) -> "Conversation":
        if not drop:
            return self
        kept = filter(None, (drop.get(entry, entry) for entry in self.entries))
        return Conversation.of(self.base, kept, self.session)

    def before(self, turn: int | None) -> "Conversation":
        """The conversation without that turn and all that follows it. None leaves out nothing."""
        conversation = self
        while turn is not None and conversation.earlier and conversation.answer_count >= turn:
            conversation = conversation.earlier
        return conversation.named(self.session)

    def messages(self, system: str | None) -> list[Message]:
        """What the model sees of it, which is whole only when no turn is pending."""
        opening = [Message.of("system", system)] if system else []
        return opening + [message for entry in self.entries for message in entry.all_messages]

    def _from_the_end(self) -> Iterator[Entry]:
        conversation: Conversation | None = self
        while conversation and conversation.last:
            yield conversation.last
            conversation = conversation.earlier
