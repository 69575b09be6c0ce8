"""Making messages from what users pass, which may be text or another Reply."""

from collections.abc import Mapping
from typing import Any

from mlx_notebook.chat.foreign_messages import read_foreign
from mlx_notebook.chat.reply import Reply
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message, checked_message


def make_message(role: Any, content: Any) -> Message:
    return checked_message(role, content.text if isinstance(content, Reply) else content)


def question(text: Any) -> tuple[Message]:
    """The user's side of a turn. Raises ChatError if it is blank."""
    message = make_message("user", text)
    if not message.text.strip():
        raise ChatError("The message is empty. Write what the model should answer.")
    return (message,)


def read_message(value: Any) -> Message:
    """Read a role/content mapping, in any shape that a transcript may have."""
    if isinstance(value, Mapping) and isinstance(value.get("content"), Reply):
        value = {**value, "content": value["content"].text}
    return read_foreign(value, default_runtime.notify)
