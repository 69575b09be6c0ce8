"""Saving a session or a sweep without destroying a file of another kind."""

import os
from collections.abc import Callable
from pathlib import Path

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.storage.files import read_text, write_atomically

_BLANK_BYTES = 1000  # An editor may leave a byte order mark or blank lines in a file that is meant to be empty.


def save_text(path: str | os.PathLike[str], text: str, kind: str, load: Callable[[Path], object]) -> None:
    """Write atomically. A file that is already there must be empty, or be one that `load` accepts."""
    file = Path(path).expanduser()
    try:
        if file.is_dir():
            raise ChatError(f"{path} is a folder, so it was left alone. Name a file to save to.")
        if file.exists() and not (file.is_file() and _may_replace(file, load)):
            raise ChatError(
                f"{path} is not a {kind} that this release can load whole, so it was left alone. Choose another name."
            )
        write_atomically(file, text)
    except OSError as error:
        raise ChatError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def _may_replace(file: Path, load: Callable[[Path], object]) -> bool:
    try:
        if file.stat().st_size > _BLANK_BYTES or read_text(file).strip():
            load(file)
    except ChatError:
        return False
    return True
