"""Judging the replies that an earlier kernel left in the notebook, by the links in their metadata."""

from collections.abc import Iterator, Mapping
from typing import Any

from mlx_notebook.chat.log.conversation import Conversation
from mlx_notebook.chat.log.operations import Call, Read
from mlx_notebook.notebook.cells import cell_source, links, marks
from mlx_notebook.notebook.cells.marks import Mark
from mlx_notebook.notebook.cells.notebook import Notebook
from mlx_notebook.notebook.cells.page import Page

SavedLink = Mapping[str, Any]
# A session so far is this kernel's own, or a digest, or unknown.
SoFar = Conversation | str | None
UNKNOWN = None


def judge(notebook: Notebook, page: Page) -> Iterator[tuple[str, SavedLink, Mark | None]]:
    """For each saved reply whose mark should change: its cell's id, its link and its new mark.

    A reply is left alone wherever what is above it cannot be known, since a false mark would fail in CI.
    """
    shown = {each.id: each for each in page.cells}
    states = {item: state for item, state in notebook.items_with_states() if isinstance(item, Call)}
    sessions: dict[str | None, SoFar] = {}
    turns: set[str | None] = set()  # digests of the turns above that are not stale, with UNKNOWN for any in doubt
    for cell in notebook.order:
        if cell.id in shown and all(call.by_python for call in cell):
            saved = [place for place in shown[cell.id].outputs if "reads" in place]
            for intent in cell_source.intents(cell.source or "") if not saved else ():
                sessions |= dict.fromkeys([intent.session] if intent.session else list(sessions), UNKNOWN)
                turns |= {UNKNOWN} if intent.is_turn else set()
            for link in saved:
                above = _digest(sessions.get(link["reads"], links.EMPTY)) if link["after_cells"] else UNKNOWN
                mark = _mark_for(link, cell.source or "", above, turns)
                turns |= {link["adds"]} if "adds" in link and not mark else set()
                if "writes" in link:
                    sessions[link["writes"]] = _session_after(link, above, is_stale=mark is not None)
                if _must_change(link, mark, above):
                    yield cell.id, link, mark
        for call in cell:
            if call in states and not isinstance(call.operation, Read):
                sessions[call.session.name] = states[call].conversation(call.session)
                if call.turn and call.entry and not (states[call].is_stale or call.lost):
                    turns.add(links.entry_digest(call.entry) if call.turn.done else UNKNOWN)


def _mark_for(link: SavedLink, source: str, above: str | None, turns: set[str | None]) -> Mark | None:
    if cell_source.is_chat_cell(source) and link["source"] != links.source_digest(source):
        return marks.EDITED
    if "needs" in link and not turns & {link["needs"], UNKNOWN}:
        return marks.STALE
    return marks.STALE if above is not UNKNOWN and link.get("follows", above) != above else None


def _session_after(link: SavedLink, above: str | None, is_stale: bool) -> str | None:
    """A stale turn is left out, as it would be in this kernel, so the replies that followed it are stale too."""
    basis = link.get("follows") if above is UNKNOWN else above
    return basis if is_stale or basis is None else links.extended(basis, link["adds"])


def _must_change(link: SavedLink, mark: Mark | None, above: str | None) -> bool:
    shown = link.get("mark") or {}
    if mark:
        return mark.text != shown.get("text")
    # A stale mark comes off only where the reply is known to follow again.
    return shown.get("kind") == "stale" and above is not UNKNOWN and "follows" in link


def _digest(so_far: SoFar) -> str | None:
    if not isinstance(so_far, Conversation):
        return so_far
    return None if so_far.pending else links.conversation_digest(so_far)
