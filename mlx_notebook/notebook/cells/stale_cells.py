"""The kernel's part in Run stale cells: which cell is next, and whether it can run."""

from dataclasses import replace

from mlx_notebook.chat.log.gaps import Reason
from mlx_notebook.chat.log.inputs import UNSET, Held, Reading
from mlx_notebook.chat.log.operations import Saved
from mlx_notebook.chat.log.state import State
from mlx_notebook.notebook.cells.cell import Cell, MagicCall
from mlx_notebook.notebook.cells.cell_source import is_chat_cell
from mlx_notebook.notebook.cells.marks import mark_of
from mlx_notebook.notebook.cells.notebook import Notebook
from mlx_notebook.notebook.cells.page import Page


def next_stale(notebook: Notebook, page: Page) -> dict[str, str]:
    """The next stale `cell`, with the `obstacle` to running it if it has one. Empty if there is no such cell."""
    below = {shown.id for shown in page.cells if shown.number > (page.asks_for_stale_after or 0)}
    for reply, state in notebook.items_with_states():
        cell = state.cell and state.cell.cell
        if not (isinstance(cell, Cell) and cell.id in below and isinstance(reply, MagicCall | Saved)):
            continue
        if _is_stale(reply, state):
            obstacle = _obstacle(notebook, cell, reply, state)
            return {"cell": cell.id} | ({"obstacle": f"Stopped at {cell.name}. {obstacle}"} if obstacle else {})
    return {}


def _is_stale(reply: MagicCall | Saved, state: State) -> bool:
    if isinstance(reply, Saved):
        return bool(mark_of(reply, state)) or (reply.link.get("mark") or {}).get("kind") == "stale"
    # A turn that was still streaming when a cell above it ran again was stopped for being stale.
    return state.is_stale or (reply.mark is not None and reply.mark.kind == "stale")


def _obstacle(notebook: Notebook, cell: Cell, reply: MagicCall | Saved, state: State) -> str:
    if not is_chat_cell(cell.source or ""):
        return "It is not a %%chat cell, so run it yourself."
    for reading in reply.readings:
        if obstacle := _wrong_value(reading, notebook.inputs.peek(reading.source), state.held.get(reading.source)):
            return obstacle
    if isinstance(reply, Saved):
        # What a saved reply continued is on the page, but may not be in this kernel.
        if reply.link["reads"] in notebook.state_above(cell).on_page.digests:
            return "The cells of its session above it have not all run in this kernel. Run those first."
    elif gap := next((gap for gap in state.gaps if gap.reason in (Reason.NOT_RUN, Reason.RAISED)), None):
        return f"It continues {gap.name}, which {gap.reason.value}. Run that cell first."
    return ""


def _wrong_value(then: Reading, now: Reading, held: Held | None) -> str:
    """Why the value that the kernel holds now is not the one that the cells above give."""
    source = now.source
    if held and held.not_yet_run and held.not_yet_run.cell:
        return f"It reads {source} from {held.not_yet_run.cell.name}, which has not run in this kernel. Run that first."
    if now.digest is UNSET and then.digest != UNSET and source.kind != "default" and not (held and held.cell):
        return f"It reads {source}, which is missing. Run the cell that makes it first."
    change = replace(now, columns=then.columns).change(held)
    if not change or change.is_passed_on or (source.kind == "file" and not change.nearest):
        return ""
    remedy = f"Run {change.nearest.name} first" if change.nearest else "Set it in a cell above first"
    holder = change.read_from.name if change.read_from else "elsewhere"
    return f"The kernel holds {change.what} from {holder}. {remedy}."
