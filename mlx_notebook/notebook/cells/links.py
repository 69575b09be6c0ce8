"""Digests that tie each saved reply to the conversation above it.

They go in an output's metadata. A later kernel, which has run none of those cells, can then still tell whether
the saved replies follow from one another.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from mlx_notebook.chat.log.context import Context, Entry
from mlx_notebook.protocol.messages import to_json

EMPTY = ""  # the digest of a conversation with nothing in it


@dataclass(frozen=True)
class Link:
    source: str  # of the cell
    basis: Context  # the conversation that it continued
    # Whether %%chat cells alone led to that. If a command or Python did, no saved output accounts for it.
    after_cells: bool
    last_turn: Entry | None  # of `basis`, if a cell made it; even after a command, that cell must still have it
    entry: Entry | None  # what it added to `session`
    session: str | None

    def as_metadata(self) -> dict[str, Any]:
        """Call this only once the cell's turn has ended. It is empty if that turn was lost."""
        if any(entry.lost for entry in (*self.basis.entries, self.entry) if entry and entry.turn):
            return {}
        link: dict[str, Any] = {"source": source_digest(self.source), "reads": self.basis.session}
        if self.entry:
            link |= {"writes": self.session, "adds": entry_digest(self.entry)}
        # A written message is shown at once, when the turns above it may still be pending.
        if self.entry is None or self.entry.turn:
            link["follows"] = context_digest(self.basis)
            link |= {"needs": entry_digest(self.last_turn)} if self.last_turn and not self.after_cells else {}
        return link | {"after_cells": self.after_cells}


def source_digest(source: str) -> str:
    return _hash(source.strip())


def extended(conversation: str, entry: str) -> str:
    """The digest of a conversation with one more entry."""
    return _hash(conversation + entry)


def context_digest(context: Context) -> str:
    digest = EMPTY
    for entry in context.entries:
        digest = extended(digest, entry_digest(entry))
    return digest


# Each reply's link covers every entry above it, so an entry's own digest is worked out only once.
_entry_digests: WeakKeyDictionary[Entry, str] = WeakKeyDictionary()


def entry_digest(entry: Entry) -> str:
    if (digest := _entry_digests.get(entry)) is None:
        content = [dict(entry.settings), list(map(to_json, entry.all_messages))]
        digest = _entry_digests[entry] = _hash(json.dumps(content, sort_keys=True, default=_tool_json))
    return digest


def _tool_json(tool: Any) -> Any:
    return tool.spec.to_json()


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]
