"""Messages as OpenAI's, Anthropic's and mlx-lm's tools write them.

What a model would have seen is kept, or refused, or else reported to `notify`. Only keys that no model sees, such as
ids and timestamps, are passed over.
"""

from collections.abc import Callable, Mapping
from typing import Any

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message, from_json

Notify = Callable[[str], None]

_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "summary_text", "reasoning.text", "reasoning.summary")
_ENCRYPTED_PARTS = ("redacted_thinking", "reasoning.encrypted")
# A part of reasoning holds its words under one of these keys, as text or as more parts.
_WORDS = ("text", "thinking", "content", "summary")
_REASONING_KEYS = ("thinking", "reasoning_content", "reasoning", "reasoning_details")
_UNSUPPORTED_KEYS = {
    "tool_calls": "a tool call",
    "function_call": "a tool call",
    "images": "an image",
    "audio": "audio",
    "attachments": "an attachment",
}


def unsupported(what: str) -> ChatError:
    return ChatError(f"The conversation has {what}, which cannot be loaded yet. Remove that, or write it as text.")


def read_foreign(value: Any, notify: Notify) -> Message:
    """Read one message. Raises ChatError if it is none, or holds more than text and reasoning."""
    if not isinstance(value, Mapping):
        return from_json(value)
    role = value.get("role")
    role = role.strip().lower() if isinstance(role, str) else role
    if role in ("tool", "function"):
        raise unsupported("a tool's result")
    if role is None and isinstance(kind := value.get("type"), str) and "_call" in kind:
        raise unsupported(_described(kind))
    for key, what in _UNSUPPORTED_KEYS.items():
        if value.get(key):
            raise unsupported(what)
    if value.get("name"):
        notify("The speakers' names were left out, since a session has only roles. Write them in the text.")

    plain = {key: value[key] for key in ("role", "content", "spacing") if key in value}
    if role == "developer":
        plain["role"] = "system"
    thoughts: list[str] = []
    if isinstance(content := value.get("content"), list):
        plain["content"], thoughts = _split(content, notify)
    # A server may give the same reasoning under several keys.
    beside = next(filter(None, (reasoning_text(value.get(key), notify) for key in _REASONING_KEYS)), "")
    thinking = "\n\n".join(filter(None, thoughts if beside in thoughts else [beside, *thoughts]))
    if thinking or value.get("reasoning_content") == "":
        # Reasoning that is empty is kept too, since a recording's key tells it from none.
        plain["reasoning_content"] = thinking
    refusal = value.get("refusal") if isinstance(value.get("refusal"), str) else ""
    if plain.get("content") is None and (refusal or thinking):
        plain["content"] = ""
    if refusal and isinstance(plain["content"], str):
        plain["content"] += refusal
    return from_json(plain)


def reasoning_text(value: Any, notify: Notify) -> str:
    """The words of reasoning that is text, a part, or a list of parts."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, (reasoning_text(part, notify) for part in value)))
    if not isinstance(value, Mapping):
        return value if isinstance(value, str) else ""
    if value.get("type") in _ENCRYPTED_PARTS or value.get("encrypted_content"):
        notify("Encrypted reasoning was left out, since only the service that wrote it can read it.")
    return next(filter(None, (reasoning_text(value.get(key), notify) for key in _WORDS)), "")


def _split(parts: list[Any], notify: Notify) -> tuple[str, list[str]]:
    """The text of a list of parts, and each piece of reasoning among them."""
    texts, thoughts = [], []
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
        elif not isinstance(part, Mapping):
            raise ChatError(f"A part of a message must be text or an object, not {type(part).__name__}. Convert it.")
        elif (kind := part.get("type")) in (*_REASONING_PARTS, *_ENCRYPTED_PARTS):
            thoughts.append(reasoning_text(part, notify))
        elif "image" not in str(kind) and isinstance(text := part.get("text", part.get("refusal")), str):
            texts.append(text)
        elif kind in _TEXT_PARTS:
            raise ChatError('A part of the message has no "text". Repair it, or remove it.')
        else:
            raise unsupported(_described(str(kind)))
    return "".join(texts), thoughts


def _described(kind: str) -> str:
    is_tool = "tool" in kind or "_call" in kind
    return f"{'an image' if 'image' in kind else 'a tool call or result' if is_tool else 'a part'} of type {kind!r:.40}"
