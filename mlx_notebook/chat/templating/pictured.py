"""Carrying images through a template, which knows only text. Each goes through as a placeholder."""

import re
import secrets
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from mlx_notebook.chat.values.pictures import read_picture
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.images import MAX_IMAGES, Image
from mlx_notebook.protocol.messages import Text

_SECRET = secrets.token_hex(8)  # No text of a user's or a model's has this, so none can pass for an image.
_PLACEHOLDER = re.compile(f"image{_SECRET}([0-9a-f]{{64}})")
_placed: ContextVar[dict[str, Image] | None] = ContextVar("placed", default=None)


class Pictured(str):
    """Rendered text that has placeholders, with the image of each by its digest."""

    images: dict[str, Image]

    def parts(self) -> tuple[Text | Image, ...]:
        pieces = enumerate(_PLACEHOLDER.split(self))
        return tuple(self.images[piece] if at % 2 else Text(piece) for at, piece in pieces if piece)

    def shown(self) -> str:
        return _PLACEHOLDER.sub(lambda found: str(self.images[found[1]]), self)


def with_images(render: Callable[[], str]) -> str:
    """Render a text that may have images. The result is `Pictured` if it has any."""
    images: dict[str, Image] = {}
    marker = _placed.set(images)
    try:
        text = render()
    finally:
        _placed.reset(marker)
    found = _PLACEHOLDER.findall(text)
    if set(found) != images.keys():
        raise ChatError("The template treats an image as text, and so loses it. Write the image alone in {{ }}.")
    check_count(len(found))
    if not images:
        return text
    pictured = Pictured(text)
    pictured.images = images
    return pictured


def placeholder(value: Any) -> str | None:
    """The text that stands for a picture, or for a `Pictured` text. It is None where no image may go."""
    if (images := _placed.get()) is None:
        return None
    if isinstance(value, Pictured):
        images |= value.images
        return str(value)
    image = read_picture(value)
    images[image.digest] = image
    check_count(len(images))
    return f"image{_SECRET}{image.digest}"


def check_count(images: int) -> None:
    if images > MAX_IMAGES:
        raise ChatError(f"The message has more than {MAX_IMAGES} images, which is the limit. Sweep over them instead.")
