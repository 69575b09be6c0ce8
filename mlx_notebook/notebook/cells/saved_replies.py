"""Judging the replies that an earlier kernel left in the notebook, by the links in their metadata."""

from collections.abc import Iterator, Mapping
from typing import Any

from mlx_notebook.notebook.cells import cell_source, links, marks
from mlx_notebook.notebook.cells.conversation import Conversation
from mlx_notebook.notebook.cells.marks import Mark
from mlx_notebook.notebook.cells.notebook import Notebook
from mlx_notebook.notebook.cells.page import Page

Link = Mapping[str, Any]
# A session so far is this kernel's own, or a digest, or None if it cannot be known.
SoFar = Conversation | str | None


def judge(notebook: Notebook, page: Page) -> Iterator[tuple[str, Link, Mark | None]]:
    """For each saved reply whose mark should change: its cell's id, its link and its new mark.

    A reply is left alone wherever what is above it cannot be known, since a false mark would fail in CI.
    """
    shown, reading = {each.id: each for each in page.cells}, notebook.new_reading()
    sessions: dict[str | None, SoFar] = {}
    for cell in notebook.order:
        reading.read_cell(cell)
        if cell.id in shown and all(call.by_python for call in cell):
            saved = [place for place in shown[cell.id].outputs if "reads" in place]
            for intent in cell_source.intents(cell.source or "") if not saved else ():
                sessions |= dict.fromkeys([intent.session] if intent.session else list(sessions))
            for link in saved:
                yield from ((cell.id, link, mark) for mark in _follow(link, cell.source or "", sessions))
        for call in cell:
            if call in reading.standings and not call.reads:
                sessions[call.history.name] = reading.conversations[call.history]


def _follow(link: Link, source: str, sessions: dict[str | None, SoFar]) -> Iterator[Mark | None]:
    """Move `sessions` past one saved output, and yield its new mark if that is not the one it has."""
    above = _digest(sessions.get(link["reads"], links.EMPTY)) if link["after_cells"] else None
    mark = None
    if cell_source.is_chat_cell(source) and link["source"] != links.source_digest(source):
        mark = marks.EDITED
    elif above is not None and link.get("follows", above) != above:
        mark = marks.STALE
    if "writes" in link:
        basis = above if above is not None else link.get("follows")
        # A stale turn is left out, as it would be in this kernel, so the replies that followed it are stale too.
        sessions[link["writes"]] = basis if mark or basis is None else links.extended(basis, link["adds"])
    shown = link.get("mark") or {}
    is_restored = mark is None and above is not None and "follows" in link and shown.get("kind") == "stale"
    if is_restored or (mark and mark.text != shown.get("text")):
        yield mark


def _digest(so_far: SoFar) -> str | None:
    if not isinstance(so_far, Conversation):
        return so_far
    context = so_far.context()
    return None if context.pending else links.context_digest(context)
