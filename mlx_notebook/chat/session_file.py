"""Sessions on disk: our own versioned JSON, and plain lists of messages."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlx_notebook.chat.context import Context, Entry
from mlx_notebook.chat.located_json import Located, parse_values
from mlx_notebook.chat.messages import read_message
from mlx_notebook.chat.options.declarations import STICKY
from mlx_notebook.chat.options.resolution import checked
from mlx_notebook.formatting import size
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message, to_json
from mlx_notebook.storage.files import read_text, write_atomically

FORMAT = "mlx_notebook.session"
VERSION = 1
MAX_BYTES = 64_000_000


def save(context: Context, defaults: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    settings = {key: value for key, value in context.settings(defaults).items() if key in STICKY}
    if "model" not in settings and context.last_turn:
        settings["model"] = context.last_turn.model.name  # the default differs between machines
    turns = [
        {"messages": list(map(to_json, Context({}, (entry,)).messages(None)))}
        for entry in context.entries
        if entry.messages
    ]
    document = {"format": FORMAT, "version": VERSION, "settings": settings, "turns": turns}
    try:
        write_atomically(Path(path).expanduser(), json.dumps(document, ensure_ascii=False, indent=1) + "\n")
    except OSError as error:
        raise ChatError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def load(path: str | os.PathLike[str]) -> Context:
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ChatError(f"{path} is over the limit of {size(MAX_BYTES)} for a session. Split it.")
        values = parse_values(read_text(file))
    except OSError as error:
        raise ChatError(f"Cannot read {path}: {error.strerror}. Check the name.") from None
    except json.JSONDecodeError as error:
        problem = re.sub(r"( starting)? at$", "", error.msg)
        raise ChatError(f"{path}, line {error.lineno}: not valid JSON ({problem}). Repair that line.") from None
    except RecursionError:
        raise ChatError(f"{path} is nested too deeply to be a session. Check the name.") from None
    if not values:
        raise ChatError(f"{path} is empty. Give a saved session or a list of messages.")
    first = values[0] if len(values) == 1 else None
    if isinstance(first, Located) and first.get("format") == FORMAT:
        return _read_own(first, path)
    if isinstance(first, Located) and "messages" in first:
        first = first["messages"]
    return _read_plain(first if isinstance(first, list) else values, path)


@contextmanager
def _blaming(value: Any, path: object, fallback: str = "line 1") -> Iterator[None]:
    try:
        yield
    except ChatError as error:
        place = f"line {value.line}" if isinstance(value, Located) else fallback
        raise ChatError(f"{path}, {place}: {error}") from None


def _read_own(document: Located, path: object) -> Context:
    settings, turns = document.get("settings"), document.get("turns")
    with _blaming(document, path):
        if document.get("version") != VERSION:
            raise ChatError(
                f"this is session format {document.get('version')!r}, and this release reads {VERSION}. "
                "Upgrade mlx_notebook."
            )
        if not (isinstance(settings, dict) and settings.keys() <= set(STICKY) and isinstance(turns, list)):
            raise ChatError('its "settings" or "turns" are damaged. Restore the file.')
    with _blaming(settings, path):
        entries = [Entry(None, settings=checked(settings))]
    for turn in turns:
        with _blaming(turn, path):
            if not (isinstance(turn, dict) and isinstance(turn.get("messages"), list)):
                raise ChatError('a turn must have a list of "messages". Restore the file.')
        entries.append(Entry(None, tuple(_read_messages(turn["messages"], path))))
    return Context({}, tuple(entries))


def _read_messages(values: list[Any], path: object) -> Iterator[Message]:
    for number, value in enumerate(values, 1):
        with _blaming(value, path, f"message {number}"):
            message = read_message(value)
        yield message


def _read_plain(values: list[Any], path: object) -> Context:
    entries: list[Entry] = []
    for value, message in zip(values, _read_messages(values, path), strict=True):
        if message.role == "system":
            with _blaming(value, path):
                if entries:
                    raise ChatError("a session has one system message, at its start. Move or merge this one.")
            entries.append(Entry(None, settings={"system": message.text}))
        elif message.role == "assistant" and entries and [m.role for m in entries[-1].messages] == ["user"]:
            entries[-1].messages += (message,)
        else:
            entries.append(Entry(None, (message,)))
    return Context({}, tuple(entries))
