"""Making messages from what users pass, which may be text or another Reply."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlx_notebook.chat.files.foreign_messages import read_foreign
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.chat.templating.pictured import Pictured, check_count
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.images import Image
from mlx_notebook.protocol.messages import Message, Text, checked_message


def make_message(role: Any, content: Any, images: Sequence[Image] = ()) -> Message:
    """`images` go before the content, which may be a rendered template with images of its own."""
    message = checked_message(role, content.text if isinstance(content, Reply) else content)
    if isinstance(content, Pictured):
        message = Message(role, content.parts())
    return with_images_first(message, images)


def with_images_first(message: Message, images: Sequence[Image]) -> Message:
    if images:
        message = Message(message.role, (*images, *(part for part in message.parts if part != Text(""))))
    if message.images and message.role != "user":
        raise ChatError(f"Only a user's message can have an image, and this one's role is {message.role}. Move it.")
    check_count(len(message.images))
    return message


def question(text: Any, options: Mapping[str, Any]) -> tuple[Message]:
    """The user's side of a turn, with the images among its checked options. Raises ChatError if it is blank."""
    message = make_message("user", text, options.get("images", ()))
    if not message.shown.strip():
        raise ChatError("The message is empty. Write what the model should answer.")
    return (message,)


def read_message(value: Any) -> Message:
    """Read a role/content mapping, in any shape that a transcript may have."""
    if isinstance(value, Mapping) and isinstance(value.get("content"), Reply):
        value = {**value, "content": value["content"].text}
    return read_foreign(value, default_runtime.notify)
