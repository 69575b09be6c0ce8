"""The cap on a template's output, which is enforced as it renders."""

from collections.abc import Iterable

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import MAX_PROMPT_CHARACTERS


def check_length(characters: int) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise ChatError(
            f"The template makes too much text for a prompt, where the limit is {MAX_PROMPT_CHARACTERS:,} characters. "
            "Shorten it."
        )


def joined(pieces: Iterable[str]) -> str:
    """As `"".join(pieces)`, but it stops reading once the text is too long."""
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        check_length(length := length + len(piece))
    return "".join(kept)
