"""A conversation at one moment: what a new turn continues."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mlx_notebook.protocol.request import Message

if TYPE_CHECKING:
    from mlx_notebook.chat.turn import Turn


@dataclass(eq=False)
class Entry:
    """What one call added to a history. Forks share entries."""

    owner: object
    messages: tuple[Message, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # sticky options
    turn: "Turn | None" = None  # generates the message that follows `messages`
    behind: "Turn | None" = None  # was pending when this was added
    slot: object = field(default_factory=object)  # its cell's place, which outlives a re-run
    left_by: object = None  # the slot of the undone turn whose settings these are
    on_stale: Callable[[], None] | None = None

    @property
    def answer_count(self) -> int:
        return (self.turn is not None) + sum(message["role"] == "assistant" for message in self.messages)

    @property
    def lost(self) -> bool:
        return any(turn and turn.feed.lost for turn in (self.turn, self.behind))


def with_settings(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    if "model" in changes and changes["model"] != settings.get("model", changes["model"]):
        # A revision and an adapter belong to the model that they were given for.
        settings = {key: value for key, value in settings.items() if key not in ("revision", "adapter_path")}
    return {**settings, **changes}


@dataclass(frozen=True)
class Context:
    base: Mapping[str, Any]
    entries: tuple[Entry, ...] = ()

    def settings(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        settings = with_settings(defaults, self.base)
        for entry in self.entries:
            if entry.settings:
                settings = with_settings(settings, entry.settings)
        return settings

    @property
    def last_turn(self) -> "Turn | None":
        return next((entry.turn for entry in reversed(self.entries) if entry.turn), None)

    @property
    def pending(self) -> "Turn | None":
        """The last turn, unless it has finished. It cannot finish before those ahead of it."""
        turn = self.last_turn
        return turn if turn and not turn.feed.finished else None

    @property
    def answer_count(self) -> int:
        return sum(entry.answer_count for entry in self.entries)

    def before(self, turn: int) -> "Context":
        """Without that turn and all that follows it."""
        answers = itertools.accumulate(entry.answer_count for entry in self.entries)
        return Context(self.base, tuple(e for e, count in zip(self.entries, answers, strict=True) if count < turn))

    def messages(self, system: str | None) -> list[Message]:
        """Whole only when nothing is pending."""
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        for entry in self.entries:
            messages += entry.messages
            if entry.turn:
                messages.append(entry.turn.answer)
        return messages
