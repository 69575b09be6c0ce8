"""A message as a role and typed parts, and the JSON form that files and callers use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlx_notebook.protocol.errors import ChatError

ROLES = ("system", "user", "assistant")
MAX_PROMPT_CHARACTERS = 4_000_000


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """What a model thought before it answered.

    `spacing` is the white space before the reasoning, after it and before the answer. It is kept only for
    templates that show past reasoning as it was written, where one lost newline would miss the KV cache.
    """

    text: str
    spacing: tuple[str, ...] = ()


Part = Text | Reasoning


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    parts: tuple[Part, ...]

    @staticmethod
    def of(role: str, text: str, reasoning: Reasoning | None = None) -> "Message":
        return Message(role, (reasoning, Text(text)) if reasoning else (Text(text),))

    @property
    def text(self) -> str:
        """All of its text parts, without its reasoning."""
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def reasoning(self) -> Reasoning | None:
        return next((part for part in self.parts if isinstance(part, Reasoning)), None)


def to_json(message: Message) -> dict[str, Any]:
    """The form that session files and recordings hold. A recording's keys are hashes of it, so it must not change."""
    value: dict[str, Any] = {"role": message.role, "content": message.text}
    if reasoning := message.reasoning:
        if reasoning.text or not reasoning.spacing:
            value["thinking"] = reasoning.text
        if reasoning.spacing:
            value["spacing"] = list(reasoning.spacing)
    return value


def from_json(value: Any) -> Message:
    """Read a role/content mapping whose content is text. Raises ChatError for anything else."""
    if not (isinstance(value, Mapping) and "role" in value and "content" in value):
        raise ChatError('A message must have a "role" and a "content".')
    role, content = value["role"], value["content"]
    return checked_message(role.strip().lower() if isinstance(role, str) else role, content, _reasoning_in(value))


def _reasoning_in(value: Mapping[str, Any]) -> Reasoning | None:
    text, spacing = value.get("thinking") or value.get("reasoning_content"), value.get("spacing")
    if isinstance(spacing, list) and len(spacing) == 3 and all(isinstance(s, str) and not s.strip() for s in spacing):
        return Reasoning(text if isinstance(text, str) else "", tuple(spacing))
    return Reasoning(text) if isinstance(text, str) else None


def checked_message(role: Any, text: Any, reasoning: Reasoning | None = None) -> Message:
    """Make a message from a user's values. Raises ChatError if no model could be given it."""
    if role not in ROLES:
        raise ChatError(f"A message's role is {', '.join(ROLES[:-1])} or {ROLES[-1]}, not {role!r:.40}.")
    if not isinstance(text, str):
        raise ChatError(f"A message's content must be text, not {type(text).__name__}. Convert it first.")
    check_prompt_size(len(text))
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ChatError(f"Character {error.start + 1} of the message is not valid Unicode. Remove it.") from None
    return Message.of(role, text, reasoning)


def check_prompt_size(characters: int) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise ChatError(
            f"The prompt has {characters:,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}. Shorten it."
        )
