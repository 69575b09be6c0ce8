"""Sessions on disk: our own versioned JSON, and other tools' transcripts."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlx_notebook.chat.files.foreign_messages import Notify, read_foreign
from mlx_notebook.chat.files.located_json import Located, parse
from mlx_notebook.chat.files.saving import save_text
from mlx_notebook.chat.files.transcripts import read_transcript
from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.chat.options.declarations import SAVED
from mlx_notebook.chat.options.resolution import checked, is_remote
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.filesystem.files import decode_text
from mlx_notebook.formatting import size
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message, to_openai
from mlx_notebook.store import migrations

FORMAT = migrations.format_name("session")
MAX_BYTES = 64_000_000
MAX_OWN_BYTES = 512_000_000  # A file that says it is ours may be larger, since it holds its images.


def save(conversation: Conversation, defaults: Mapping[str, Any], path: str | os.PathLike[str]) -> int:
    """Write a conversation, once its pending turns have ended. Returns how many turns the file had before.

    It replaces only a session that this package saved.
    """
    conversation = conversation.settled()
    in_force = conversation.settings(defaults)
    settings = {key: value for key, value in in_force.items() if key in SAVED}
    if "model" not in settings and conversation.last_turn:
        # The default model differs between machines, so the file names the one that was used.
        settings["model"] = conversation.last_turn.model.name
    turns = [{"messages": list(map(to_openai, entry.all_messages))} for entry in conversation.entries if entry.messages]
    added: dict[str, Any] = {"tools": names} if (names := conversation.tool_names) else {}
    added |= {"remote": True} if is_remote(in_force) else {}
    document = {**migrations.header("session"), "settings": settings, **added, "turns": turns}
    text = json.dumps(document, ensure_ascii=False, indent=1) + "\n"
    if len(text.encode(errors="backslashreplace")) > MAX_OWN_BYTES:
        raise ChatError(f"The session is over the limit of {size(MAX_OWN_BYTES)} for a file. Undo some of its images.")
    replaced = save_text(path, text, "saved session", lambda file: load(file, _refuse, only_own=True))
    return replaced.turn_count if replaced else 0


def _refuse(note: str) -> None:
    raise ChatError(note)


def load(path: str | os.PathLike[str], notify: Notify | None = None, only_own: bool = False) -> Conversation:
    """Read a saved session or a transcript. Raises ChatError, with the line, if the file is damaged.

    `notify`, or else the runtime's own, is told once of each kind of thing that had to be left out.
    """
    notes: list[str] = []
    try:
        values = list(parse(_read_text(path), path))
        if not values:
            raise ChatError(f"{path} is empty. Give a saved session or a list of messages.")
        is_own = len(values) == 1 and values[0].get("format") == FORMAT
        if only_own and not is_own:
            raise ChatError(f"{path} is another tool's transcript.")
        conversation = _read_own(values[0], notes.append) if is_own else read_transcript(values, notes.append)
    except RecursionError:
        raise ChatError(f"{path} is nested too deeply to be a session. Check the name.") from None
    for note in dict.fromkeys(notes):
        (notify or default_runtime.notify)(note)
    return conversation


def _read_text(path: str | os.PathLike[str]) -> str:
    file = Path(path).expanduser()
    try:
        with file.open("rb") as opened:
            start = opened.read(100)
            limit = MAX_OWN_BYTES if FORMAT.encode() in start else MAX_BYTES
            data = start + opened.read(limit)
    except OSError as error:
        raise ChatError(f"Cannot read {path}: {error.strerror}. Check the name.") from None
    if len(data) > limit:
        raise ChatError(f"{path} is over the limit of {size(limit)} for a session. Split it.")
    return decode_text(data, file, ChatError)


def _read_own(document: Located, notify: Notify) -> Conversation:
    version, settings, turns = (document.value.get(key) for key in ("version", "settings", "turns"))
    with document.errors_with_location():
        migrations.check_version("session", version)
        if not (isinstance(settings, dict) and settings.keys() <= set(SAVED) and isinstance(turns, list)):
            raise ChatError('its "settings" or "turns" are damaged. Restore the file.')
        names = document.value.get("tools", [])
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise ChatError('its "tools" are not a list of names. Restore the file.')
    with document.child("settings").errors_with_location():
        left_out = {"unloaded_tools": names, "was_remote": document.value.get("remote")}
        entries = [Entry(settings=checked(settings) | {key: value for key, value in left_out.items() if value})]
    for turn in document.child("turns").items():
        with turn.errors_with_location():
            if not (isinstance(turn.value, dict) and isinstance(turn.value.get("messages"), list)):
                raise ChatError('a turn must have a list of "messages". Restore the file.')
        entries.append(Entry(tuple(_read_message(item, notify) for item in turn.child("messages").items())))
    return Conversation.of({}, tuple(entries))


def _read_message(item: Located, notify: Notify) -> Message:
    with item.errors_with_location():
        return read_foreign(item.value, notify)
