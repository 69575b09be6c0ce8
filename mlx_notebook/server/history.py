"""The messages that a client sends, and the ids of the calls that it is given."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mlx_notebook.chat.files.foreign_messages import read_foreign
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message, Part, Reasoning, Text, ToolCall, ToolResult, check_prompt_size
from mlx_notebook.protocol.tools import call_id

_OUR_ID = "call_mn"


def id_for_client(reply_name: str, index: int) -> str:
    """The id of one of a reply's calls. The engine's own would be the same in every conversation."""
    return _OUR_ID + hashlib.sha256(f"{reply_name} {index}".encode()).hexdigest()[:22]


def read_messages(listed: Any) -> tuple[Message, ...]:
    def refuse(note: str) -> None:
        raise ChatError(f"The model would not see all of them. {note}")

    if not (isinstance(listed, list) and listed):
        raise ChatError("Give a list of at least one message.")
    names = [each.get("name") if isinstance(each, Mapping) else None for each in listed]
    unnamed = ({**each, "name": None} if name else each for each, name in zip(listed, names, strict=True))
    messages = _with_speakers([read_foreign(each, refuse) for each in unnamed], names)
    check_prompt_size(sum(len(message.text) for message in messages))
    return _with_engines_ids(messages)


def _with_speakers(messages: list[Message], names: list[Any]) -> list[Message]:
    """Chat templates show only roles. Where several speakers share one, each message begins with its speaker's name."""
    speakers = defaultdict(set)
    for message, name in zip(messages, names, strict=True):
        if name and not message.result:
            speakers[message.role].add(str(name))

    def named(message: Message, name: Any) -> Message:
        thoughts = [part for part in message.parts if isinstance(part, Reasoning)]
        rest = [part for part in message.parts if not isinstance(part, Reasoning)]
        return Message(message.role, (*thoughts, Text(f"{name}: "), *rest))

    pairs = zip(messages, names, strict=True)
    return [named(each, name) if name and len(speakers[each.role]) > 1 else each for each, name in pairs]


def _with_engines_ids(messages: list[Message]) -> tuple[Message, ...]:
    """The model wrote its calls under these ids, so its cached prompt and a recording's keys have them too."""
    calls = enumerate((call for message in messages for call in message.calls), 1)
    ids = {call.id: call_id(number) for number, call in calls if call.id.startswith(_OUR_ID)}

    def renumbered(part: Part) -> Part:
        if isinstance(part, ToolCall):
            return replace(part, id=ids.get(part.id, part.id))
        return replace(part, call_id=ids.get(part.call_id, part.call_id)) if isinstance(part, ToolResult) else part

    return tuple(Message(each.role, tuple(map(renumbered, each.parts))) if ids else each for each in messages)
