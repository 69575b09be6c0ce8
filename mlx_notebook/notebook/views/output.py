"""One place in a cell's output: a live view first, if anyone is watching, then the saved bundle."""

import contextvars
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlx_notebook.notebook.cells.cell import MagicCall
from mlx_notebook.notebook.cells.executions import Execution
from mlx_notebook.notebook.cells.marks import Mark
from mlx_notebook.notebook.views.html import Bundle
from mlx_notebook.notebook.views.live_view import LiveView, Stream
from mlx_notebook.notebook.views.marking import marked
from mlx_notebook.notebook.views.pump import pump


class Output:
    """It follows its call's mark. In a live front end it is sent again whenever that changes."""

    def __init__(self, execution: Execution, call: MagicCall, make_bundle: Callable[[], Bundle]) -> None:
        self.lock = threading.RLock()
        self._publisher, self._cell_id = execution.shell.display_pub, execution.cell_id
        self._make_bundle, self._link = make_bundle, None if execution.is_captured else call.link
        # The page tells from the first part which outputs belong to one run of a cell.
        self.id = f"{execution.id}-{secrets.token_hex(4)}" if execution.can_update else None
        # ipykernel finds the cell that a message belongs to in a context variable.
        self._context = contextvars.copy_context()
        self._view: LiveView | None = None
        self._placeholder: Bundle | None = None
        self._saved: Bundle | None = None
        self._page_has_had_it = False
        with execution.lock:
            # A captured output is in no cell, and may later be shown in any, so it has no link and follows no mark.
            self._mark, call.view = call.mark, None if execution.is_captured else self

    def show(self) -> None:
        """Display the finished output."""
        with self.lock:
            self._saved = self._make_bundle()
            self._publish(update=False)

    def stream(self, stream: Stream) -> None:
        """Display a live view, which the finished output replaces."""
        with self.lock:
            view = self._view = LiveView(self, stream)
            text = f"{stream.heading}\n[This was saved before it finished. Run the cell again.]"
            metadata = {"mlx_notebook": {"place": {"id": self.id, "unfinished": True}}}
            self._placeholder = Bundle({"text/plain": text, **view.open()}, metadata)
            self._publish(update=False)
        stream.watch(lambda: pump.wake(view))
        pump.wake(view)

    def finish(self) -> None:
        """Send the finished output now, while the cell that blocked for it is still running."""
        if view := self._view:
            view.flush()

    def replace_live_view(self) -> None:
        self._view, self._placeholder, self._saved = None, None, self._make_bundle()
        self._publish(update=True)

    def set_mark(self, mark: Mark | None) -> None:
        with self.lock:
            self._mark = mark
            if self.id and self._saved:
                self._publish(update=True)

    def reconcile(self, shown: Sequence[Mapping[str, Any]], is_new_page: bool) -> None:
        with self.lock:
            if not (self.id and (self._saved or self._placeholder)):
                return
            place = next((each for each in shown if each.get("id") == self.id), None)
            if place is None:
                # If the page once had the finished output, then the user has cleared it.
                is_wrong = not self._page_has_had_it
            elif place.get("unfinished"):
                is_wrong = self._saved is not None
            else:
                self._page_has_had_it = True
                is_wrong = (place.get("mark") or {}).get("text") != (self._mark and self._mark.text)
            if is_new_page and self._view and self._placeholder:
                # A page that was reloaded may fail to restore a widget, but it always hears of a new one.
                self._placeholder = replace(self._placeholder, data={**self._placeholder.data, **self._view.open()})
                is_wrong = True
            if is_wrong:
                # A report that queued behind a busy cell is out of date. Under the output's own display id, JupyterLab
                # would draw it again and lose a sweep's live table. The extension changes only what differs.
                self._publish(update=True, display_id="mlx_notebook")

    def cleared(self) -> None:
        with self.lock:
            self._page_has_had_it = True

    def in_cell(self, function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Call a function so that the messages that it sends belong to this output's cell."""
        self._context.copy().run(function, *args, **kwargs)

    def _publish(self, update: bool, display_id: str | None = None) -> None:
        bundle = self._placeholder or self._finished()
        if self.id is None:
            self._publisher.publish(bundle.data, bundle.metadata)
            return
        # JupyterLab forgets display ids when a page is reloaded or a cell is moved. The extension goes by the cell.
        whereabouts = {"cell": self._cell_id, "insert": not self._page_has_had_it}
        transient = {"display_id": display_id or self.id, "mlx_notebook": whereabouts}
        self.in_cell(self._publisher.publish, bundle.data, bundle.metadata, transient=transient, update=update)

    def _finished(self) -> Bundle:
        place = ({"id": self.id} if self.id else {}) | (self._link.as_metadata() if self._link else {})
        return marked(self._saved or self._make_bundle(), self._mark, place)
