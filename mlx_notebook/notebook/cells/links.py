"""What a saved output records of all that its reply read, and reading that back as an item of the log.

With it a later kernel, which has run none of those cells, can still tell whether a saved reply is stale.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.chat.log.digests import conversation_digest, entry_digest, short_hash
from mlx_notebook.chat.log.inputs import UNSET, Digest, Input, Reading
from mlx_notebook.chat.log.operations import Saved

# A function's digest is of its bytecode, which differs between versions of Python.
SCHEME = f"1 {sys.implementation.cache_tag}"
MOST_SAVED = 200  # A sweep may have read a file for each row.
BEFORE_ANY_CELL = ""


@dataclass(frozen=True)
class Link:
    source: str  # of the cell
    basis: Conversation  # the conversation that it continued
    # Whether %%chat cells alone led to that. If a command or Python did, no saved output accounts for it.
    after_cells: bool
    needs: Entry | None  # the last turn of `basis`, if a cell made it; even after a command, that cell must have it
    entry: Entry | None  # what it added to `session`
    session: str | None
    readings: Sequence[Reading]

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
        return link | {"after_cells": self.after_cells, "inputs": _inputs_text(self.readings)}


def source_digest(source: str) -> str:
    return short_hash(source.strip())


def _inputs_text(readings: Sequence[Reading]) -> str:
    """It is one text, so that it takes one line of the notebook's file. Most defaults are unset, and share an item."""
    unset = [each for each in readings if each.source.kind == "default" and each.digest is UNSET and not each.origin]
    items: list[Any] = [SCHEME, " ".join(each.source.name for each in unset)]
    for each in readings[:MOST_SAVED]:
        is_of_this_machine = each.source.kind == "file" and os.path.isabs(each.source.name)
        if each not in unset and each.digest.holds_in_any_kernel and not is_of_this_machine:
            used = each.columns()
            columns = {name: digest for name, digest in each.digest.columns.items() if used is None or name in used}
            # A cell's id lasts from one kernel to the next only if a page reported it.
            origin = (each.origin.id if each.origin.document else None) if each.origin else BEFORE_ANY_CELL
            items.append([*each.source, each.digest.without_columns, origin, *[columns, used is None] * bool(columns)])
    return json.dumps(items, separators=(",", ":"))


def read_link(place: Mapping[str, Any]) -> Saved:
    """A saved output's place in the log."""
    try:
        inputs = _read_inputs(place["inputs"])
    except Exception:  # It is from an earlier release, or a merge has damaged it.
        inputs = {}
    return Saved(place, tuple(inputs), {reading.source: origin for reading, origin in inputs.items()})


def _read_inputs(text: str) -> dict[Reading, str | None]:
    scheme, unset, *items = json.loads(text)
    if scheme != SCHEME:
        return {}
    defaults = (Reading(Input("default", name), UNSET) for name in unset.split())
    inputs: dict[Reading, str | None] = dict.fromkeys(defaults, BEFORE_ANY_CELL)
    for kind, name, content, origin, *table in items:
        columns, is_whole = table or ({}, True)
        digest = Digest(content, dict(columns))
        inputs[Reading(Input(kind, str(name)), digest, columns=_used(columns, is_whole))] = origin
    return inputs


def _used(columns: Mapping[str, str], is_whole: bool) -> Callable[[], list[str] | None]:
    return lambda: None if is_whole else list(columns)
