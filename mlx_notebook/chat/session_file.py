"""Sessions on disk: our own versioned JSON, and plain lists of messages."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import json_source_map

from mlx_notebook.chat.context import Context, Entry
from mlx_notebook.chat.options.declarations import STICKY
from mlx_notebook.chat.options.resolution import checked
from mlx_notebook.formatting import size
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message, from_json, to_json
from mlx_notebook.storage.files import read_text, write_atomically

FORMAT = "mlx_notebook.session"
VERSION = 1
MAX_BYTES = 64_000_000
_NOT_SPACE = re.compile(r"\S")


def save(context: Context, defaults: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write a conversation, once its pending turns have ended."""
    context = context.settled()
    settings = {key: value for key, value in context.settings(defaults).items() if key in STICKY}
    if "model" not in settings and context.last_turn:
        # The default model differs between machines, so the file names the one that was used.
        settings["model"] = context.last_turn.model.name
    turns = [{"messages": list(map(to_json, entry.all_messages))} for entry in context.entries if entry.messages]
    document = {"format": FORMAT, "version": VERSION, "settings": settings, "turns": turns}
    try:
        write_atomically(Path(path).expanduser(), json.dumps(document, ensure_ascii=False, indent=1) + "\n")
    except OSError as error:
        raise ChatError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def load(path: str | os.PathLike[str]) -> Context:
    """Read a saved session or a list of messages. Raises ChatError, with the line, if the file is damaged."""
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ChatError(f"{path} is over the limit of {size(MAX_BYTES)} for a session. Split it.")
        values = list(_parse(read_text(file), path))
    except OSError as error:
        raise ChatError(f"Cannot read {path}: {error.strerror}. Check the name.") from None
    except RecursionError:
        raise ChatError(f"{path} is nested too deeply to be a session. Check the name.") from None
    if not values:
        raise ChatError(f"{path} is empty. Give a saved session or a list of messages.")
    if len(values) > 1:
        return _read_plain(values)
    (whole,) = values
    if isinstance(whole.value, dict) and whole.value.get("format") == FORMAT:
        return _read_own(whole)
    listed = whole.child("messages") if isinstance(whole.value, dict) and "messages" in whole.value else whole
    return _read_plain(listed.items() if isinstance(listed.value, list) else values)


@dataclass(frozen=True)
class _Value:
    """A JSON value, with enough of its whereabouts to name its line in an error."""

    value: Any
    path: object
    first_line: int  # of the top-level value that it is in
    text: str  # of that top-level value
    pointer: str = ""  # its JSON Pointer from there

    def child(self, key: str | int) -> "_Value":
        return replace(self, value=self.value[key], pointer=f"{self.pointer}/{key}")

    def items(self) -> list["_Value"]:
        return [self.child(index) for index in range(len(self.value))]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put its file and line before any ChatError."""
        try:
            yield
        except ChatError as error:
            line = self.first_line + json_source_map.calculate(self.text)[self.pointer].value_start.line
            raise ChatError(f"{self.path}, line {line}: {error}") from None


def _parse(text: str, path: object) -> Iterator[_Value]:
    """Each top-level value: one in JSON, and many in JSON Lines."""
    decoder, end, line = json.JSONDecoder(), 0, 1
    while found := _NOT_SPACE.search(text, end):
        start = found.start()
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # In JSON Lines, the parser notices that a line was cut short only when the next one begins.
            is_json_lines = text[start] == "{" and text.startswith("\n{", error.pos - 1)
            line = line if is_json_lines else error.lineno
            problem = re.sub(r"( starting)? at$", "", error.msg)
            raise ChatError(f"{path}, line {line}: not valid JSON ({problem}). Repair that line.") from None
        yield _Value(value, path, line, text[start:end])
        line += text.count("\n", start, end)


def _read_own(document: _Value) -> Context:
    version, settings, turns = (document.value.get(key) for key in ("version", "settings", "turns"))
    with document.blamed():
        if version != VERSION:
            raise ChatError(
                f"this is session format {version!r}, and this release reads {VERSION}. Upgrade mlx_notebook."
            )
        if not (isinstance(settings, dict) and settings.keys() <= set(STICKY) and isinstance(turns, list)):
            raise ChatError('its "settings" or "turns" are damaged. Restore the file.')
    with document.child("settings").blamed():
        entries = [Entry(settings=checked(settings))]
    for turn in document.child("turns").items():
        with turn.blamed():
            if not (isinstance(turn.value, dict) and isinstance(turn.value.get("messages"), list)):
                raise ChatError('a turn must have a list of "messages". Restore the file.')
        entries.append(Entry(tuple(map(_read_message, turn.child("messages").items()))))
    return Context({}, tuple(entries))


def _read_message(item: _Value) -> Message:
    with item.blamed():
        return from_json(item.value)


def _read_plain(items: list[_Value]) -> Context:
    """Make a turn of each user's message and the answer after it, so that one undo drops both."""
    entries: list[Entry] = []
    for item in items:
        message = _read_message(item)
        if message.role == "system" and entries:
            with item.blamed():
                raise ChatError("a session has one system message, at its start. Move or merge this one.")
        if message.role == "assistant" and entries and [each.role for each in entries[-1].messages] == ["user"]:
            entries[-1] = Entry((*entries[-1].messages, message))
        else:
            entries.append(Entry.written(message, {}))
    return Context({}, tuple(entries))
