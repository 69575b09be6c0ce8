"""Digests that tie each saved reply to the conversation above it.

They go in an output's metadata. A later kernel, which has run none of those cells, can then still tell whether
the saved replies follow from one another.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakKeyDictionary

from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.protocol.messages import to_json

EMPTY = ""  # the digest of a conversation with nothing in it
# Each reply's link covers every entry above it, so each digest is worked out only once.
_digests: WeakKeyDictionary[Entry | Conversation, str] = WeakKeyDictionary()


@dataclass(frozen=True)
class Link:
    source: str  # of the cell
    basis: Conversation  # the conversation that it continued
    # Whether %%chat cells alone led to that. If a command or Python did, no saved output accounts for it.
    after_cells: bool
    needs: Entry | None  # the last turn of `basis`, if a cell made it; even after a command, that cell must have it
    entry: Entry | None  # what it added to `session`
    session: str | None

    def as_metadata(self) -> dict[str, Any]:
        """Call this only once the cell's turn has ended. It is empty if that turn was lost."""
        if any(turn and turn.lost for turn in (self.basis.last_turn, self.entry and self.entry.turn)):
            return {}
        link: dict[str, Any] = {"source": source_digest(self.source), "reads": self.basis.session}
        if self.entry:
            link |= {"writes": self.session, "adds": entry_digest(self.entry)}
        # A written message is shown at once, when the turns above it may still be pending.
        if self.entry is None or self.entry.turn:
            link["follows"] = conversation_digest(self.basis)
            link |= {"needs": entry_digest(self.needs)} if self.needs else {}
        return link | {"after_cells": self.after_cells}


def source_digest(source: str) -> str:
    return _hash(source.strip())


def extended(conversation: str, entry: str) -> str:
    """The digest of a conversation with one more entry."""
    return _hash(conversation + entry)


def conversation_digest(conversation: Conversation) -> str:
    """Saved outputs hold these, so the method must never change."""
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
        digest = _digests[entry] = _hash(json.dumps(content, sort_keys=True, default=_tool_json))
    return digest


def _tool_json(tool: Any) -> Any:
    return tool.spec.to_json()


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]
