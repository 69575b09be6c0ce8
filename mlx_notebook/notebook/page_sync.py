"""Correcting the outputs that a page shows, after it was reloaded, its cells were moved, or its kernel is new."""

from typing import Any

from mlx_notebook.notebook.cells.marks import mark_of
from mlx_notebook.notebook.cells.notebook import Notebook
from mlx_notebook.notebook.cells.page import Page
from mlx_notebook.notebook.cells.stale_cells import next_stale
from mlx_notebook.notebook.views.marking import markup_of


def correct_page(shell: Any, notebook: Notebook, page: Page, is_new: bool) -> None:
    """Send the page whatever makes its outputs right. js/extension/output-updates.js applies it."""
    for shown in page.cells:
        for call in cell.magic_calls if (cell := notebook.order.get(shown.id)) else ():
            if call.view:
                call.view.reconcile(shown.outputs, is_new)
    for saved, state in notebook.saved_replies():
        mark, had = mark_of(saved, state), saved.link.get("mark") or {}
        # A stale mark comes off only where the reply is known to follow again.
        is_wrong = mark.text != had.get("text") if mark else had.get("kind") == "stale" and state.is_certain
        if is_wrong and state.cell:
            # This kernel never had these outputs, so it can only ask the page to mark them.
            _send(shell, {"cell": state.cell.cell.id, "marks": saved.link, "markup": mark and markup_of(mark)})
    if page.asks_for_stale_after is not None:
        _send(shell, {"next_stale": next_stale(notebook, page)})


def _send(shell: Any, message: dict[str, Any]) -> None:
    shell.display_pub.publish({}, transient={"display_id": "mlx_notebook", "mlx_notebook": message}, update=True)
