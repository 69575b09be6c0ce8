"""Correcting the outputs that a page shows, after it was reloaded, its cells were moved, or its kernel is new."""

from typing import Any

from mlx_notebook.notebook.cells import saved_replies
from mlx_notebook.notebook.cells.notebook import Notebook
from mlx_notebook.notebook.cells.page import Page
from mlx_notebook.notebook.views.marking import markup_of


def correct_page(shell: Any, notebook: Notebook, page: Page) -> None:
    """Send the page whatever makes its outputs right. js/extension/output-updates.js applies it."""
    for shown in page.cells:
        for call in cell.magic_calls if (cell := notebook.order.get(shown.id)) else ():
            if call.view:
                call.view.reconcile(shown.outputs)
    for cell_id, link, mark in saved_replies.judge(notebook, page):
        # This kernel never had these outputs, so it can only ask the page to mark them.
        change = {"cell": cell_id, "marks": link, "markup": mark and markup_of(mark)}
        shell.display_pub.publish({}, transient={"display_id": "mlx_notebook", "mlx_notebook": change}, update=True)
