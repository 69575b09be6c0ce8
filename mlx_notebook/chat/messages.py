"""Messages that users hand us, checked."""

from collections.abc import Mapping
from typing import Any

from mlx_notebook.chat.reply import Reply
from mlx_notebook.chat.turn import check_size
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.request import ROLES, Message


def make_message(role: Any, content: Any) -> Message:
    if isinstance(content, Reply):
        content = content.text
    if role not in ROLES:
        raise ChatError(f"A message's role is {', '.join(ROLES[:-1])} or {ROLES[-1]}, not {role!r:.40}.")
    if not isinstance(content, str):
        raise ChatError(f"A message's content must be text, not {type(content).__name__}. Convert it first.")
    check_size(len(content))
    try:
        content.encode()
    except UnicodeEncodeError as error:
        raise ChatError(f"Character {error.start + 1} of the message is not valid Unicode. Remove it.") from None
    return {"role": role, "content": content}


def question(text: Any) -> tuple[Message]:
    message = make_message("user", text)
    if not message["content"].strip():
        raise ChatError("The message is empty. Write what the model should answer.")
    return (message,)


def read_message(value: Any) -> Message:
    """From a role/content mapping, as chat APIs and our own files write it."""
    if not (isinstance(value, Mapping) and "role" in value and "content" in value):
        raise ChatError('A message must have a "role" and a "content".')
    role, content = value["role"], value["content"]
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    message = make_message(role.strip().lower() if isinstance(role, str) else role, content)
    if isinstance(thinking := value.get("thinking") or value.get("reasoning_content"), str):
        message["thinking"] = thinking
    spacing = value.get("spacing")
    if isinstance(spacing, list) and len(spacing) == 3 and all(isinstance(s, str) and not s.strip() for s in spacing):
        message["spacing"] = list(spacing)
    return message
