"""Reading files as people save them, and writing so that a crash leaves the old file whole."""

import codecs
import os
import secrets
import shutil
from pathlib import Path

from mlx_notebook.protocol.errors import ChatError


def read_text(path: Path, error_type: type[ChatError] = ChatError) -> str:
    """A file's text, as `decode_text` gives it."""
    return decode_text(path.read_bytes(), path, error_type)


def decode_text(data: bytes, path: Path, error_type: type[ChatError]) -> str:
    """Decode UTF-8, or UTF-16 that has a byte order mark, and make every line end a newline."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise error_type(f"{path}, line {line}: this is not UTF-8 text. Restore it, or save it as UTF-8.") from None


def write_atomically(path: Path, text: str) -> None:
    """Replace a file, keeping its permissions. It waits for the disk, so keep it off threads that must not stall."""
    path = path.resolve()  # Writing to a link's target keeps the link.
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        # A lone surrogate is written as its escape, which within JSON reads back as the same character.
        with partial.open("x", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
