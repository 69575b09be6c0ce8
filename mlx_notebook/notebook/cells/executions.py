"""Following the shell from one execution to the next: which cell is running, and who is watching it."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from IPython.core.displaypub import CapturingDisplayPublisher

from mlx_notebook.chat.replies.feed import ONLY_THE_WAIT_ENDED
from mlx_notebook.interrupts import StateLock, brief_interrupt, uninterrupted
from mlx_notebook.notebook.cells.cell import Cell
from mlx_notebook.notebook.cells.cell_run import CellRun
from mlx_notebook.notebook.cells.cell_source import asks_about_error, split_magics
from mlx_notebook.notebook.cells.error_question import question_about
from mlx_notebook.notebook.cells.magic_place import MagicPlace
from mlx_notebook.notebook.cells.notebook import Notebook
from mlx_notebook.notebook.cells.page import Page, read_page
from mlx_notebook.protocol.errors import ChatError

Audience = Literal["live", "headless", "terminal"]


@contextmanager
def stopping_on_interrupt() -> Iterator[None]:
    """Within it, an interrupt never only ends a wait. It ends the cell, which stops the replies."""
    try:
        yield
    except KeyboardInterrupt:
        raise brief_interrupt("Stopped.") from None


@dataclass
class Wrapping:
    """The cell magics that stand above %%chat in one run of a cell, and what has happened under them."""

    names: tuple[str, ...] = ()
    repeat: Callable[[], None] | None = None  # what each loop of %%timeit does after the first
    raised: bool = False  # %%chat raised an error, which the outer magic may have swallowed

    @classmethod
    def of(cls, source: str) -> "Wrapping":
        return cls(tuple(magic.name for magic in split_magics(source)[:-1]))


@dataclass(frozen=True)
class Execution:
    id: str
    shell: Any
    place: MagicPlace
    audience: Audience
    can_update: bool  # whether the front end lets an output change after it was shown
    cell_id: str | None  # as the front end knows the cell
    wrapping: Wrapping
    is_captured: bool  # what it displays goes to a variable or nowhere, and not to the cell
    lock: StateLock  # of the log, which marks the outputs


@dataclass
class _Running:
    info: Any  # IPython's ExecutionInfo, or None for the cell that loaded the extension
    wrapping: Wrapping = field(default_factory=Wrapping)
    run: CellRun | None = None
    cell_id: str | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(4))


@dataclass
class _ThreadState(threading.local):
    """A magic that is called from a user's thread finds no running cell here, and so belongs to none."""

    running: list[_Running] = field(default_factory=list)  # more than one when a cell runs another


class Executions:
    def __init__(self, shell: Any, notebook: Notebook, on_page: Callable[[Page, bool], None]) -> None:
        """`on_page` is called when the page has reported a change and no cell is running, with whether it is new."""
        self.notebook = notebook
        self.error_question = ""  # what `%chat explain` asks, once a cell has failed
        self._shell, self._on_page = shell, on_page
        self._thread = _ThreadState()
        self._last_request: dict[str, Any] | None = None  # the request that began the latest cell
        self._metadata: dict[str, Any] = {}  # of the latest request, silent or not
        self._page: Page | None = None  # what it reported
        self._visits: set[str | None] = set()

    def attach(self) -> None:
        self.notebook.inputs.attach(self._shell.user_ns)
        for event, callback in self._callbacks().items():
            self._shell.events.register(event, callback)
        content = self._request().get("content", {})
        if "code" in content and not content.get("silent"):
            # The cell that loads the extension began before there was anything to hear of it.
            self._before_execute()
            self._thread.running.append(self._begin(None, content["code"], None))

    def detach(self) -> None:
        for event, callback in self._callbacks().items():
            self._shell.events.unregister(event, callback)
        while self._thread.running:
            self._end(self._thread.running.pop(), succeeded=False)

    def current(self, live: bool | None) -> Execution:
        """Where a magic that is called now acts. `live` overrides what the front end seems to be."""
        running = self._thread.running or [_Running(None)]
        outer = running[0]
        # nbval, nbclient and papermill send no cell id, and accept no input.
        is_watched = bool(outer.cell_id and self._request().get("content", {}).get("allow_stdin"))
        if live is None:
            # Colab is reported not to deliver what a background thread sends to a widget (colabtools#3373).
            live = is_watched and not type(self._shell).__module__.startswith("google.colab")
        is_terminal = any(kind.__name__ == "TerminalInteractiveShell" for kind in type(self._shell).__mro__)
        is_captured = isinstance(self._shell.display_pub, CapturingDisplayPublisher)
        audience: Audience = "terminal" if is_terminal else "live" if live and not is_captured else "headless"
        wrapping = next((each.wrapping for each in running if each.wrapping.names), Wrapping())
        place, lock = outer.run or MagicPlace(), self.notebook.lock
        can_update = audience == "live" or (is_watched and not is_captured)
        return Execution(outer.id, self._shell, place, audience, can_update, outer.cell_id, wrapping, is_captured, lock)

    def stop_streaming(self) -> None:
        """Cancel all that the cells' magics have started, as the kernel's interrupt should."""
        with self.notebook.lock:
            for work in self.notebook.pending_work():
                work.cancel("the kernel was interrupted")

    def _callbacks(self) -> dict[str, Callable[..., None]]:
        return {
            "pre_execute": self._before_execute,
            "pre_run_cell": self._before_cell,
            "post_run_cell": self._after_cell,
        }

    def _before_execute(self) -> None:
        """Unlike the other two events, this one also comes for the silent requests that report an edit."""
        request = self._request()
        if self._thread.running:
            return
        metadata = request.get("metadata", {})
        if metadata is not self._metadata:
            # An output keeps its request, to send updates under it. The report of every cell must not stay too.
            self._metadata.pop("mlx_notebook", None)
        self._metadata, self._page = metadata, (page := read_page(metadata))
        self.notebook.inputs.look_between_cells()
        if page is None:
            return
        with self.notebook.lock:
            self.notebook.follow(page)
            if request["content"].get("silent"):
                self._on_page(page, page.visit not in self._visits)
            self._visits.add(page.visit)

    @uninterrupted()
    def _before_cell(self, info: Any) -> None:
        running = self._thread.running
        # A user's thread or callback may call `run_cell`, as %%capture does. It then finds another cell's request.
        is_new = threading.current_thread() is threading.main_thread() and self._request() is not self._last_request
        if running or not (info.cell_id or is_new):
            running.append(_Running(info, Wrapping.of(info.raw_cell)))
        else:
            running.append(self._begin(info, info.raw_cell, info.cell_id))

    @uninterrupted()
    def _after_cell(self, result: Any) -> None:
        running = self._thread.running
        # IPython also reports the end of a blank cell, whose start it did not report.
        if not running or not (result is None or running[-1].info in (None, result.info)):
            return
        self._end(running.pop(), succeeded=result is not None and result.success)
        error = result and result.error_in_exec
        if isinstance(error, KeyboardInterrupt) and error.args != (ONLY_THE_WAIT_ENDED,):
            self.stop_streaming()
        if result:
            self._note_error(result.error_before_exec or error, result.info.raw_cell)

    def _note_error(self, error: BaseException | None, source: str) -> None:
        """Store the text for `%chat explain`, and not the exception, whose frames hold memory."""
        # If `%chat explain` itself fails, the user still wants to ask about the error before that.
        is_own = isinstance(error, ChatError) and asks_about_error(source)
        if error is not None and not (is_own or isinstance(error, KeyboardInterrupt)):
            self.error_question = question_about(error, source)

    def _begin(self, info: Any, source: str, cell_id: str | None) -> _Running:
        request, notebook = self._request(), self.notebook
        self._last_request = request
        wrapping, metadata = Wrapping.of(source), request.get("metadata", {})
        cell_id = cell_id or metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
        on_screen = self._page is not None and cell_id in [each.id for each in self._page.cells]
        with notebook.lock:
            if (cell := self._find_cell(request, cell_id, on_screen)) is None:
                return _Running(info, wrapping)
            # A deleted cell's reply has no Stop button any more, and by now the deletion is not about to be undone.
            for work in notebook.pending_work(only_deleted=True):
                work.cancel("its cell was deleted")
            notebook.running.cell = cell
            run = CellRun(notebook, cell, source, on_screen or cell_id is None, is_headless=cell_id is None)
            return _Running(info, wrapping, run, cell_id)

    def _find_cell(self, request: dict[str, Any], cell_id: str | None, on_screen: bool) -> Cell | None:
        order = self.notebook.order
        if cell_id is None:
            # A headless run goes down the notebook once. In a console, every input simply adds to the end.
            is_headless = request.get("content", {}).get("allow_stdin") is False
            return order.append(secrets.token_hex(8)) if is_headless else None
        if on_screen:
            return order.get(cell_id)
        for deleted in filter(None, map(order.get, request.get("metadata", {}).get("deletedCells") or ())):
            deleted.deleted = True
            self.notebook.refold()
        cell = order.infer(cell_id)
        self.notebook.update()
        return cell

    def _end(self, running: _Running, succeeded: bool) -> None:
        if run := running.run:
            succeeded = succeeded and not running.wrapping.raised
            try:
                self.notebook.inputs.look_after(run.cell, run.source, succeeded, run.used_by_tools)
            finally:
                with self.notebook.lock:
                    self.notebook.running.cell = None
                    run.end(succeeded)
                    self.notebook.order.ended()
                    if running.cell_id is None and not (run.cell.all_calls or run.cell.source or run.cell.left):
                        self.notebook.order.forget(run.cell)

    def _request(self) -> dict[str, Any]:
        kernel = getattr(self._shell, "kernel", None)
        return kernel.get_parent() if kernel else {}
