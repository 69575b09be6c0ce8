"""Digests of conversations. Saved outputs hold these, so the method must never change."""

import hashlib
import json
from typing import Any, cast
from weakref import WeakKeyDictionary

from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.protocol.messages import to_json

EMPTY = ""  # the digest of a conversation with nothing in it
# A conversation's digest covers every entry in it, so each is worked out only once.
_digests: WeakKeyDictionary[Entry | Conversation, str] = WeakKeyDictionary()


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def extended(conversation: str, entry: str) -> str:
    """The digest of a conversation with one more entry."""
    return short_hash(conversation + entry)


def conversation_digest(conversation: Conversation) -> str:
    newer, rest = [], conversation
    while rest.earlier and rest not in _digests:
        newer.append(rest)
        rest = rest.earlier
    digest = _digests.get(rest, EMPTY)
    for each in reversed(newer):
        digest = _digests[each] = extended(digest, entry_digest(cast(Entry, each.last)))
    return digest


def entry_digest(entry: Entry) -> str:
    if (digest := _digests.get(entry)) is None:
        content = [dict(entry.settings), list(map(to_json, entry.all_messages))]
        digest = _digests[entry] = short_hash(json.dumps(content, sort_keys=True, default=_tool_json))
    return digest


def _tool_json(tool: Any) -> Any:
    return tool.spec.to_json()
