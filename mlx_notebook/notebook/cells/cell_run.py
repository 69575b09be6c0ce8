"""One run of a cell, whose magics act at that cell's place in the notebook."""

from collections.abc import Sequence
from dataclasses import replace

from mlx_notebook.chat.log.conversation import Conversation
from mlx_notebook.chat.log.gaps import Gap
from mlx_notebook.chat.log.inputs import Held, Reading
from mlx_notebook.chat.log.log import History
from mlx_notebook.chat.log.operations import Add, Branch, Call, Load, Operation, Read, Reset, Undo
from mlx_notebook.chat.log.session_state import SessionState
from mlx_notebook.chat.log.state import State
from mlx_notebook.chat.pending import PendingWork, Work
from mlx_notebook.chat.turn import Turn
from mlx_notebook.formatting import plural
from mlx_notebook.notebook.cells.cell import Cell, MagicCall
from mlx_notebook.notebook.cells.inputs.reads import Reads
from mlx_notebook.notebook.cells.links import Link
from mlx_notebook.notebook.cells.magic_place import MagicPlace
from mlx_notebook.notebook.cells.marks import mark_for, refusal_for
from mlx_notebook.notebook.cells.notebook import Notebook
from mlx_notebook.protocol.errors import ChatError, as_chat_error
from mlx_notebook.store.memory import Memory, TurnMemory
from mlx_notebook.store.store import Store


class CellRun(MagicPlace):
    """Its n-th call replaces the n-th call of the cell's last run, unless it raises.

    Where the order of cells is only inferred, commands act on the whole session as Python's calls do, since
    people there run them from a scratch cell that could be anywhere.
    """

    def __init__(self, notebook: Notebook, cell: Cell, source: str, order_is_known: bool, is_headless: bool) -> None:
        """The order is known where a page reports it, and in a headless run."""
        self.cell, self.source = cell, source
        self._notebook, self._order_is_known = notebook, order_is_known
        self._is_headless = is_headless
        self._has_called = False
        self._reads: Reads | None = None  # of the call that is being made
        self.used_by_tools: set[str] = set()
        self._memory: TurnMemory | None = None
        if cell.document is None:
            cell.source = None
        notebook.forget_missing_python_turns(cell)
        cell.not_yet_replaced = tuple(cell.magic_calls)
        cell.calls = tuple(call for call in cell.calls if call.by_python)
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
                withdrawn, cell.not_yet_replaced = cell.not_yet_replaced, ()
                for call in withdrawn:
                    _withdraw(call)
                if not self._has_called:
                    cell.memory = Memory()
            else:
                cell.last_run_failed = True
                # No page reports this cell's source, and the cells below need it to say what they lack.
                if cell.document is None and not cell.not_yet_replaced:
                    cell.source = self.source
            self._notebook.update()
            self._notebook.release_unused()

    def reading(self) -> Reads:
        self._reads = Reads(self._notebook.inputs, self.source)
        return self._reads

    @property
    def holds_commands(self) -> bool:
        return self._order_is_known

    def conversation(self, history: History) -> Conversation:
        return self._state_above(history).conversation(history)

    def memory(self) -> Store:
        # A cell may call the magic many times, and they are all one run.
        self._memory = self._memory or self.cell.memory.for_turns()
        return self._memory

    def cell_memory(self) -> Memory:
        return self.cell.memory

    def forget_replies(self) -> None:
        self.cell.memory, self._memory = Memory(), None

    def shown(self, history: History) -> Conversation:
        return self.conversation(history) if self._order_is_known_or_inferred else history.conversation()

    def gaps(self, history: History) -> tuple[Gap, ...]:
        return self._above(history).gaps

    def latest(self, history: History) -> Turn | None:
        with self._notebook.lock:
            # A --once turn that Python sent has no place among the cells.
            has_place = any(call.work is history.latest for call in self._notebook.calls())
        if self._order_is_known_or_inferred and (has_place or history.latest is None):
            return self._above(history).latest
        return super().latest(history)

    def has(self, history: History) -> bool:
        above = self._above(history)
        return not self._order_is_known_or_inferred or above.exists or bool(above.gaps)

    def will_make(self, history: History) -> None:
        with self._notebook.lock:
            self._notebook.adopt(history, is_new=True)

    def work_above(self, pending: PendingWork) -> list[Work]:
        with self._notebook.lock:
            below = self._notebook.work_below(self.cell) if self._order_is_known_or_inferred else set()
        return [work for work in pending if work not in below]

    def _turn_depended_on(self, basis: Conversation) -> None:
        """None, since a message that a cell writes stays as long as the cell does."""

    def _record(self, history: History, operation: Operation, work: Work | None = None) -> MagicCall:
        cell, notebook = self.cell, self._notebook
        if isinstance(operation, Undo | Reset | Load):
            if not self._order_is_known:
                return super()._record(history, operation)
            self._prepare_command(history, operation)
        readings = self._readings(work) if isinstance(operation, Add | Read) else ()
        above, call = self._state_above(history), MagicCall(history, operation, work, cell, by_python=False)
        # A headless run goes from the top once, so what it shows is by definition not stale.
        call.link, call.readings = self._link(call, above, readings), () if self._is_headless else readings
        old = cell.not_yet_replaced[0] if cell.not_yet_replaced else None
        if old and old.turn and call.turn:
            call.turn.replace_previous(old.turn)
        cell.calls, cell.not_yet_replaced = (*cell.calls, call), cell.not_yet_replaced[1:]
        cell.ran_source, cell.last_run_failed, self._has_called = self.source, False, True
        # This comes before any reply below is marked, since a reply that is reused at once leaves them as they are.
        if work:
            self._start(history, call, work, above.after(call).gaps)
        notebook.update()
        if call.entry:
            notebook.cut_what_is_stale(history)
        if old:
            _withdraw(old)
        if call.turn and call.entry:
            notebook.update_when_ended(call.turn)
        elif work and not call.turn:
            work.when_done(notebook.judge_all_again)
        return call

    @property
    def _order_is_known_or_inferred(self) -> bool:
        return self._order_is_known or self._notebook.order.in_run_all

    def _above(self, history: History) -> SessionState:
        return self._state_above(history).sessions[history]

    def _state_above(self, history: History) -> State:
        with self._notebook.lock:
            self._notebook.adopt(history)
            return self._notebook.state_above(self.cell)

    def _prepare_command(self, history: History, command: Undo | Reset | Load) -> None:
        if not isinstance(command, Undo):
            self._notebook.excuse_failures(history)
            self._notebook.remove_python_calls_below(self.cell, history)
        elif command.count > (turns := len(self._above(history).undoable())):
            where = " above this cell" if history.conversation().turn_count > turns else ""
            raise ChatError(f"Cannot undo {plural(command.count, 'turn')}: the session has {turns}{where}.")

    def _readings(self, work: Work | None) -> Sequence[Reading]:
        if (reads := self._reads) is None:
            return ()
        if isinstance(work, Turn):
            reads.turn(work)
        self._reads, readings = None, reads.close(files_go_on=not isinstance(work, Turn | None))
        self.used_by_tools |= reads.used_by_tools
        held = self._notebook.state_above(self.cell).held
        readings[:] = [self._placed(each, held.get(each.source)) for each in readings]
        return readings

    def _placed(self, reading: Reading, held: Held | None) -> Reading:
        """The reading, given what the cells above have left in its source."""
        if not isinstance(origin := reading.origin, Cell):
            return reading
        if held and held.cell:
            return replace(reading, was_nearest=origin is held.cell)
        if reading.source.kind == "file":
            self._notebook.inputs.take_as_given(reading.source)
            return replace(reading, origin=None)
        if not (self._order_is_known or origin.all_calls):
            self._notebook.order.put_above(origin, self.cell)
        return reading

    def _link(self, call: Call, above: State, readings: Sequence[Reading]) -> Link | None:
        branches = call.branches or (Branch(above.conversation(call.session), call.session),)
        if len(branches) > 1 or not (call.entry or isinstance(call.operation, Read)) or not branches[0].follows:
            return None
        basis, after_cells = branches[0].conversation, above.sessions[branches[0].follows].last_change_was_a_cell
        after_cells = after_cells and branches[0].before is None
        of_cells = () if after_cells else (each for each in self._notebook.calls() if not each.by_python)
        needs = next((each.entry for each in of_cells if each.entry and each.turn is basis.last_turn), None)
        needs = needs if basis.last_turn else None
        return Link(self.source, basis, after_cells, needs, call.entry, call.session.name, readings)

    def _start(self, history: History, call: MagicCall, work: Work, gaps: tuple[Gap, ...]) -> None:
        call.mark_when_sent = mark_for(gaps)
        if refusal := refusal_for(gaps):
            call.refusal = refusal
            work.fail(refusal)
        try:
            history.start(work)
        except Exception as error:
            work.fail(as_chat_error(error, "Sending the request"))


def _withdraw(call: Call) -> None:
    if call.work:
        call.work.cancel("its cell was run again")
