"""Messages as OpenAI's, Anthropic's and mlx-lm's tools write them.

What a model would have seen is kept, or refused, or else reported to `notify`. Only keys that no model sees, such as
ids and timestamps, are passed over.
"""

from collections.abc import Callable, Mapping
from typing import Any

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.images import Image, from_url
from mlx_notebook.protocol.messages import Message, Text, ToolCall, ToolResult, checked_call, from_json

Notify = Callable[[str], None]

_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "summary_text", "reasoning.text", "reasoning.summary")
_ENCRYPTED_PARTS = ("redacted_thinking", "reasoning.encrypted")
# A part of reasoning holds its words under one of these keys, as text or as more parts.
_WORDS = ("text", "thinking", "content", "summary")
_REASONING_KEYS = ("thinking", "reasoning_content", "reasoning", "reasoning_details")
_UNSUPPORTED_KEYS = {
    "function_call": 'a tool call under "function_call"',
    "images": 'an image under "images"',
    "audio": "audio",
    "attachments": "an attachment",
}


def unsupported(what: str) -> ChatError:
    return ChatError(f"The conversation has {what}, which cannot be loaded yet. Remove that, or write it as text.")


def read_foreign(value: Any, notify: Notify) -> Message:
    """Read one message. Raises ChatError if it is none, or holds tools or images in another shape than OpenAI's."""
    if not isinstance(value, Mapping):
        return from_json(value)
    role = value.get("role")
    role = role.strip().lower() if isinstance(role, str) else role
    if role == "function":
        raise unsupported('a tool\'s result with the role "function"')
    if role == "tool":
        return _tool_result(value, notify)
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
    parts: list[Text | Image] = []
    thoughts: list[str] = []
    if isinstance(content := value.get("content"), list):
        parts, thoughts = _split(content, notify)
        plain["content"] = Message("", tuple(parts)).text
    calls = _tool_calls(value.get("tool_calls") or [])
    # A server may give the same reasoning under several keys.
    beside = next(filter(None, (reasoning_text(value.get(key), notify) for key in _REASONING_KEYS)), "")
    thinking = "\n\n".join(filter(None, thoughts if beside in thoughts else [beside, *thoughts]))
    if thinking or value.get("reasoning_content") == "":
        # Reasoning that is empty is kept too, since a recording's key tells it from none.
        plain["reasoning_content"] = thinking
    refusal = value.get("refusal") if isinstance(value.get("refusal"), str) else ""
    if plain.get("content") is None and (refusal or thinking or calls):
        plain["content"] = ""
    if refusal and isinstance(plain["content"], str):
        plain["content"] += refusal
    message = from_json(plain)
    has_images = any(isinstance(part, Image) for part in parts)
    if (has_images and message.role != "user") or (calls and message.role != "assistant"):
        raise ChatError("Only a user's message can have an image, and only an assistant's a tool call. Move it.")
    return Message(message.role, tuple(parts) if has_images else (*message.parts, *calls))


def _tool_calls(listed: Any) -> list[ToolCall]:
    calls = []
    for call in listed if isinstance(listed, list) else [None]:
        call = call if isinstance(call, Mapping) else {}
        function = call["function"] if isinstance(call.get("function"), Mapping) else call
        name, arguments = function.get("name"), function.get("arguments", {})
        calls.append(checked_call(call.get("id") or "", name, arguments, call.get("attached")))
    return calls


def _tool_result(value: Mapping[str, Any], notify: Notify) -> Message:
    read = read_foreign({"role": "user", "content": value.get("content")}, notify)
    if read.images:
        raise unsupported("an image in a tool's result")
    return Message("tool", (ToolResult(str(value.get("tool_call_id") or "")), Text(read.text)))


def reasoning_text(value: Any, notify: Notify) -> str:
    """The words of reasoning that is text, a part, or a list of parts."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, (reasoning_text(part, notify) for part in value)))
    if not isinstance(value, Mapping):
        return value if isinstance(value, str) else ""
    if value.get("type") in _ENCRYPTED_PARTS or value.get("encrypted_content"):
        notify("Encrypted reasoning was left out, since only the service that wrote it can read it.")
    return next(filter(None, (reasoning_text(value.get(key), notify) for key in _WORDS)), "")


def _split(parts: list[Any], notify: Notify) -> tuple[list[Text | Image], list[str]]:
    """The texts and images in a list of parts, and each piece of reasoning among them."""
    shown: list[Text | Image] = []
    thoughts = []
    for part in parts:
        if isinstance(part, str):
            shown.append(Text(part))
        elif not isinstance(part, Mapping):
            raise ChatError(f"A part of a message must be text or an object, not {type(part).__name__}. Convert it.")
        elif (kind := part.get("type")) in (*_REASONING_PARTS, *_ENCRYPTED_PARTS):
            thoughts.append(reasoning_text(part, notify))
        elif "image" not in str(kind) and isinstance(text := part.get("text", part.get("refusal")), str):
            shown.append(Text(text))
        elif kind == "image_url":
            url = part.get("image_url")
            shown.append(from_url(url.get("url") if isinstance(url, Mapping) else url))
        elif kind in _TEXT_PARTS:
            raise ChatError('A part of the message has no "text". Repair it, or remove it.')
        else:
            raise unsupported(_described(str(kind)))
    return shown, thoughts


def _described(kind: str) -> str:
    is_tool = "tool" in kind or "_call" in kind
    return f"{'an image' if 'image' in kind else 'a tool call or result' if is_tool else 'a part'} of type {kind!r:.40}"
