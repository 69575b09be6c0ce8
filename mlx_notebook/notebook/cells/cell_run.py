"""One run of a cell, whose magics act at that cell's place in the notebook."""

from collections import deque

from mlx_notebook.chat.log.context import Context, Entry
from mlx_notebook.chat.log.history import History
from mlx_notebook.chat.pending import PendingWork, Work
from mlx_notebook.chat.turn import Turn
from mlx_notebook.formatting import plural
from mlx_notebook.notebook.cells.cell import Branch, Call, Cell
from mlx_notebook.notebook.cells.conversation import Conversation, Gap
from mlx_notebook.notebook.cells.links import Link
from mlx_notebook.notebook.cells.marks import refusal_for
from mlx_notebook.notebook.cells.notebook import Notebook
from mlx_notebook.notebook.cells.place import Given, Messages, Place, basis_of
from mlx_notebook.notebook.cells.reading import Reading
from mlx_notebook.protocol.errors import ChatError, as_chat_error
from mlx_notebook.protocol.messages import Message
from mlx_notebook.sweeps.running.run import SweepRun


class CellRun(Place):
    """One run of a cell. Its n-th call replaces the n-th call of its last run, unless it raises.

    Where the order of cells is only inferred, commands act on the whole session as Python's calls do, since
    people there run them from a scratch cell that could be anywhere.
    """

    def __init__(self, notebook: Notebook, cell: Cell, source: str, order_is_known: bool) -> None:
        """The order is known where a page reports it, and in a headless run."""
        self.cell, self.source = cell, source
        self._notebook, self._order_is_known = notebook, order_is_known
        self._has_called = False
        if cell.document is None:
            cell.source = None
        notebook.forget_missing_python_turns(cell)
        old = [*cell.calls, *cell.not_yet_replaced]
        cell.calls = [call for call in old if call.by_python]
        cell.not_yet_replaced = deque(call for call in old if not call.by_python)
        for call in cell.not_yet_replaced:
            if call.view:
                call.view.cleared()
            call.view = None

    def end(self, succeeded: bool) -> None:
        """Withdraw the calls that this run no longer made. A run that failed before its first call loses nothing."""
        cell = self.cell
        with self._notebook.lock:
            if succeeded or self._has_called:
                cell.ran_source, cell.last_run_failed = self.source, False
                withdrawn, cell.not_yet_replaced = cell.not_yet_replaced, deque()
                for call in withdrawn:
                    self._withdraw(call)
            else:
                cell.last_run_failed = True
                # No page reports this cell's source, and the cells below need it to say what they lack.
                if cell.document is None and not cell.not_yet_replaced:
                    cell.source = self.source
            self._notebook.update()
            self._notebook.forget_unused()

    def context(self, history: History) -> Context:
        return self._above(history).context()

    def shown(self, history: History) -> Context:
        return self.context(history) if self._knows_its_place else history.context()

    def gaps(self, history: History) -> list[Gap]:
        return self._above(history).gaps

    def latest(self, history: History) -> Turn | None:
        with self._notebook.lock:
            # A --once turn that Python sent has no place among the cells.
            has_place = any(call.work is history.latest for _, call in self._notebook.calls())
        if self._knows_its_place and (has_place or history.latest is None):
            return self._above(history).latest
        return super().latest(history)

    def has(self, history: History) -> bool:
        above = self._above(history)
        return not self._knows_its_place or above.exists or bool(above.gaps)

    def will_make(self, history: History) -> None:
        with self._notebook.lock:
            self._notebook.adopt(history, is_new=True)

    def work_above(self, pending: PendingWork) -> list[Work]:
        with self._notebook.lock:
            below = self._notebook.work_below(self.cell) if self._knows_its_place else set()
        return [work for work in pending if work not in below]

    def ask(self, history: History, fork: Branch | None, messages: Messages, given: Given) -> tuple[Call, Turn]:
        with self._notebook.lock:
            above = self._read_above(history)
            basis = basis_of(above.conversations[history].context(), fork)
            gaps = above.gaps_in(fork or Branch(basis, history))
            turn = self._renewed(history, basis.plan_turn(history.runtime, messages, given, history.name), gaps)
            call = self._put(Call(history, start=fork, basis=basis, entry=Entry.of_turn(turn), work=turn), above)
            self._notebook.update_if_lost(turn)
            self._start(call, turn)
        return call, turn

    def add(self, history: History, fork: Branch | None, message: Message, settings: Given) -> Call:
        with self._notebook.lock:
            above = self._read_above(history)
            basis_of(above.conversations[history].context(), fork)
            return self._put(Call(history, start=fork, entry=Entry.written(message, settings)), above)

    def ask_once(self, history: History, branch: Branch, messages: Messages, given: Given) -> tuple[Call, Turn]:
        with self._notebook.lock:
            turn = branch.context.plan_turn(history.runtime, messages, given, history.name)
            if old := self._old:
                _take_over(turn, old)
            call = self._put(Call(history, reads=(branch,), work=turn))
            self._start(call, turn)
        return call, turn

    def sweep(self, history: History, branches: tuple[Branch, ...], run: SweepRun) -> Call:
        with self._notebook.lock:
            if self._old and isinstance(self._old.work, SweepRun):
                run.memory = self._old.work.memory
            call = self._put(Call(history, reads=branches, work=run))
            run.start(history)
        return call

    def undo(self, history: History, count: int) -> None:
        if not self._order_is_known:
            return history.undo(count)
        with self._notebook.lock:
            if count > (turns := len(self._above(history).undoable())):
                where = " above this cell" if history.context().turn_count > turns else ""
                raise ChatError(f"Cannot undo {plural(count, 'turn')}: the session has {turns}{where}.")
            self._put(Call(history, undoes=count))
        return None

    def reset(self, history: History) -> None:
        if self._order_is_known:
            self._restart(Call(history, resets=True))
        else:
            history.reset()

    def load(self, history: History, context: Context) -> None:
        if self._order_is_known:
            self._restart(Call(history, start=Branch(context)))
        else:
            history.replace(context)

    @property
    def _knows_its_place(self) -> bool:
        return self._order_is_known or self._notebook.order.in_run_all

    @property
    def _old(self) -> Call | None:
        """The call of the last run that the next call replaces."""
        return self.cell.not_yet_replaced[0] if self.cell.not_yet_replaced else None

    def _above(self, history: History) -> Conversation:
        return self._read_above(history).conversations[history]

    def _read_above(self, history: History) -> Reading:
        with self._notebook.lock:
            self._notebook.adopt(history)
            return self._notebook.read(until=self.cell)

    def _renewed(self, history: History, turn: Turn, gaps: tuple[Gap, ...]) -> Turn:
        """The last run's own turn if this one repeats it, so that the replies below it still follow."""
        if not (old := self._old):
            return turn
        finished = old.last_finished
        if finished and old.history is history and turn.repeats(finished) and turn.sticky == finished.sticky:
            return turn if refusal_for(gaps) else finished
        _take_over(turn, old)
        return turn

    def _restart(self, call: Call) -> None:
        with self._notebook.lock:
            self._notebook.excuse_failures(call.history)
            self._notebook.discard_python_calls_below(self.cell, call.history)
            self._put(call)

    def _put(self, call: Call, above: Reading | None = None) -> Call:
        cell, notebook = self.cell, self._notebook
        call.link = self._link(call, above or self._read_above(call.history))
        old = cell.not_yet_replaced.popleft() if cell.not_yet_replaced else None
        call.finished_before = old.last_finished if old else None
        cell.calls.append(call)
        cell.ran_source, cell.last_run_failed, self._has_called = self.source, False, True
        reading = notebook.update()
        call.mark_when_sent = call.mark
        if call.entry:
            notebook.cut_what_is_stale(call.history, reading)
        if old:
            self._withdraw(old)
        return call

    def _link(self, call: Call, above: Reading) -> Link | None:
        branches = call.branches or (Branch(above.branch(call.history, None), call.history),)
        if len(branches) > 1 or not (call.entry or call.reads) or not (parent := branches[0].history):
            return None
        after_cells = above.conversations[parent].ends_in_cell and branches[0].before is None
        basis = branches[0].context
        return Link(self.source, basis, after_cells, above.last_cell_turn(basis), call.entry, call.history.name)

    def _start(self, call: Call, turn: Turn) -> None:
        try:
            call.history.start(turn)
        except Exception as error:
            turn.fail(as_chat_error(error, "Sending the request"))

    def _withdraw(self, call: Call) -> None:
        if call.work:
            call.work.cancel("its cell was run again")


def _take_over(turn: Turn, old: Call) -> None:
    if old.turn:
        turn.succeed(old.turn, old.last_finished)
