"""A message as a role and typed parts, and the JSON form that files and callers use."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.images import Image

ROLES = ("system", "user", "assistant")  # A tool's result has the role "tool", which users do not write.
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


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object, as text
    # What a server gave with the call and needs back, as JSON text. It may be random, so it is no part of any key.
    attached: str = field(default="", compare=False)

    def to_json(self) -> dict[str, str]:
        return {"id": self.id, "name": self.name, "arguments": self.arguments} | _attached(self)


def _attached(call: ToolCall) -> dict[str, str]:
    return {"attached": call.attached} if call.attached else {}


@dataclass(frozen=True, slots=True)
class ToolResult:
    """Says which call a message answers. The result itself is that message's text."""

    call_id: str
    name: str = ""


Part = Text | Reasoning | Image | ToolCall | ToolResult


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    text: str = field(init=False, repr=False, compare=False)  # all of its text parts, without its reasoning
    _digest: str = field(default="", init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", "".join([part.text for part in self.parts if isinstance(part, Text)]))

    @staticmethod
    def of(role: str, text: str, reasoning: Reasoning | None = None) -> "Message":
        return Message(role, (reasoning, Text(text)) if reasoning else (Text(text),))

    @staticmethod
    def answer(text: str, thinking: str, spacing: tuple[str, ...]) -> "Message":
        """A reply as the history holds it."""
        return Message.of("assistant", text, Reasoning(thinking, spacing) if thinking or spacing else None)

    @property
    def reasoning(self) -> Reasoning | None:
        return next((part for part in self.parts if isinstance(part, Reasoning)), None)

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def result(self) -> ToolResult | None:
        return next((part for part in self.parts if isinstance(part, ToolResult)), None)

    @property
    def digest(self) -> str:
        """A hash of all that a model sees of it."""
        if not self._digest:
            object.__setattr__(self, "_digest", hashlib.sha256(json.dumps(to_json(self)).encode()).hexdigest()[:32])
        return self._digest

    @property
    def shown(self) -> str:
        """Its text, with a few words in the place of each image."""
        parts = (part for part in self.parts if isinstance(part, Text | Image))
        return "".join(part.text if isinstance(part, Text) else str(part) for part in parts)


def to_json(message: Message) -> dict[str, Any]:
    """The form that recordings hold, with a hash for an image. Their keys are hashes of it, so it must not change."""
    value: dict[str, Any] = {"role": message.role, "content": message.text}
    if reasoning := message.reasoning:
        if reasoning.text or not reasoning.spacing:
            value["thinking"] = reasoning.text
        if reasoning.spacing:
            value["spacing"] = list(reasoning.spacing)
    at = 0
    for part in message.parts:
        if isinstance(part, Text):
            at += len(part.text)
        elif isinstance(part, Image):
            value.setdefault("images", []).append({"at": at, "size": [part.width, part.height], "sha256": part.digest})
        elif isinstance(part, ToolCall):
            value.setdefault("tool_calls", []).append(call_to_json(part))
        elif isinstance(part, ToolResult):
            value["tool_call_id"] = part.call_id
    return value


def to_openai(message: Message) -> dict[str, Any]:
    """The form that users get and saved sessions hold. Unlike `to_json`, it has whole images and attachments."""
    value = to_json(message)
    for written, call in zip(value.get("tool_calls", ()), message.calls, strict=True):
        written |= _attached(call)
    if value.pop("images", None):
        value["content"] = [
            {"type": "text", "text": part.text}
            if isinstance(part, Text)
            else {"type": "image_url", "image_url": {"url": part.data_url()}}
            for part in message.parts
            if isinstance(part, Text | Image)
        ]
    return value


def call_to_json(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def checked_call(id: Any, name: Any, arguments: Any, attached: Any = "") -> ToolCall:
    """A call from a user's values, where the arguments are a dict or its JSON. Raises ChatError if it is none."""
    try:
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        text = arguments if arguments and isinstance(arguments, str) else json.dumps(parsed, ensure_ascii=False)
    except (TypeError, ValueError):
        parsed = None
    if not (isinstance(id, str) and name and isinstance(name, str) and isinstance(parsed, dict)):
        raise ChatError('A tool call must have a "name", and "arguments" that are a JSON object. Repair or remove it.')
    check_prompt_size(len(text))
    return ToolCall(id, name, text, attached if isinstance(attached, str) else "")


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
