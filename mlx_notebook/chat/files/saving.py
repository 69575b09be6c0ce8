"""Saving a session or a sweep without destroying a file of another kind."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from mlx_notebook.filesystem.files import read_text, write_atomically
from mlx_notebook.protocol.errors import ChatError

T = TypeVar("T")
_BLANK_BYTES = 1000  # An editor may leave a byte order mark or blank lines in a file that is meant to be empty.


def has_content(path: str | os.PathLike[str]) -> bool:
    """Whether saving there would replace something."""
    file = Path(path).expanduser()
    try:
        return file.is_file() and (file.stat().st_size > _BLANK_BYTES or bool(read_text(file).strip()))
    except (OSError, ChatError):
        return True


def save_text(path: str | os.PathLike[str], text: str, kind: str, load: Callable[[Path], T]) -> T | None:
    """Write atomically, and return what `load` read from the file before. It must accept any that is not empty."""
    file = Path(path).expanduser()
    refusal = ChatError(
        f"{path} is not a {kind} that this package can load whole, so it was left alone. Choose another name."
    )
    try:
        if file.is_dir():
            raise ChatError(f"{path} is a folder, so it was left alone. Name a file to save to.")
        if file.exists() and not file.is_file():
            raise refusal
        try:
            replaced = load(file) if has_content(file) else None
        except ChatError:
            raise refusal from None
        write_atomically(file, text)
    except OSError as error:
        raise ChatError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    return replaced
