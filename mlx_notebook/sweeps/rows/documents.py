"""Reading a JSON file of this package's, and saying where it is damaged."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlx_notebook.filesystem.files import read_text
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.result import Json
from mlx_notebook.store import migrations


def read_document(path: str | os.PathLike[str], kind: migrations.Kind) -> Json:
    """Raises ChatError unless it is a file of this kind, in a version that this release reads."""
    remedy = f"Give a file that {kind.title()}.save wrote."
    try:
        document = json.loads(read_text(Path(path).expanduser()))
    except OSError as error:
        raise ChatError(f"Cannot read {path}: {error.strerror}. Check the name.") from None
    except json.JSONDecodeError as error:
        raise ChatError(f"{path}, line {error.lineno}: not valid JSON. {remedy}") from None
    except (RecursionError, ValueError):
        document = None
    if not (isinstance(document, dict) and document.get("format") == migrations.format_name(kind)):
        raise ChatError(f"{path} is not a saved {kind}. {remedy}")
    try:
        migrations.check_version(kind, document.get("version"))
    except ChatError as error:
        raise ChatError(f"{path}: {error}") from None
    return document


@contextmanager
def blamed(place: object) -> Iterator[None]:
    """Report any failure to read as damage at that place."""
    try:
        yield
    except ChatError as error:
        raise ChatError(f"{place} cannot be read. {error}") from None
    except Exception as error:
        problem = f"{error} is missing or unknown" if isinstance(error, KeyError) else one_line(error)
        raise ChatError(f"{place} is damaged ({problem}). Restore the file.") from None
