"""Keeping each session's history, and each reply's mark, equal to what the notebook's cells give."""

import threading
from collections.abc import Iterator

from mlx_notebook.chat.log.context import Drop, Entry
from mlx_notebook.chat.log.history import History
from mlx_notebook.chat.pending import Work
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.turn import Turn
from mlx_notebook.notebook.cells import marks
from mlx_notebook.notebook.cells.cell import Branch, Call, Cell
from mlx_notebook.notebook.cells.order import CellOrder
from mlx_notebook.notebook.cells.page import Page
from mlx_notebook.notebook.cells.reading import Reading


class _ThisThread(threading.local):
    cell: Cell | None = None  # a user's own thread has none


class Notebook:
    """The cells that this kernel knows of. Hold `lock` to use it.

    It observes the sessions that cells use, so that Python's calls on them have a place among the cells too.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.lock = runtime.history_lock
        self._pending = runtime.pending
        self.order = CellOrder()
        self.running = _ThisThread()
        self._histories: dict[History, None] = {}
        self._ends: dict[tuple[History, Cell | None], tuple[Cell, bool]] = {}

    def calls(self) -> Iterator[tuple[Cell, Call]]:
        return ((cell, call) for cell in self.order for call in cell)

    def adopt(self, history: History, is_new: bool = False) -> None:
        """Start tracking a history. Unless a cell is just making it, what it holds is placed above the first cell."""
        if history not in self._histories:
            self._histories[history], history.observer = None, self
            if not is_new:
                self._start_at_top(history, None)

    def follow(self, page: Page) -> None:
        """Take the order and the sources that a page reports."""
        for shown in page.cells:
            cell = self.order.get(shown.id)
            if cell and cell.deleted and not shown.outputs and any(call.view for call in cell):
                # It is back without its reply, as after a spell as Markdown, so the model must not see that reply.
                withdrawn = [call.work for call in cell if call.work and not call.by_python]
                cell.remove(lambda call: not call.by_python)
                cell.ran_source = None
                for work in withdrawn:
                    work.cancel("its cell was deleted")
        self.order.follow(page)
        self.update()

    def new_reading(self) -> Reading:
        return Reading(self._histories)

    def read(self, until: Cell | None = None) -> Reading:
        """Read the whole notebook, or only as far as the calls that a running cell has made so far."""
        reading = self.new_reading()
        for cell in self.order:
            if cell is until:
                reading.read_calls(cell, cell.calls)
                break
            reading.read_cell(cell)
        return reading

    def update(self) -> Reading:
        """Bring every history and mark up to date, and refuse the pending work that follows a failure."""
        with self.lock:
            reading, self._ends = self.read(), {}
            for history, conversation in reading.conversations.items():
                history.mirror(conversation.context())
            refused = []
            for cell, call in self.calls():
                if call.by_python or cell.deleted:
                    continue
                if call.work and not call.work.done and (error := marks.refusal_for(reading.standings[call].gaps)):
                    call.refusal = error
                    refused.append((call.work, error))
                elif (mark := reading.mark(cell, call)) != call.mark:
                    call.mark = mark
                    if call.view:
                        call.view.set_mark(mark)
            # The last goes first. Otherwise a turn would be cancelled with the one before it, and not refused.
            for work, error in reversed(refused):
                work.fail(error)
            return reading

    def update_if_lost(self, turn: Turn) -> None:
        """Have the notebook read again if this turn is stopped or fails, and so refuse what follows a failure."""
        turn.on_failure = self.update
        turn.when_done(lambda: self._turn_ended(turn))

    def cut_what_is_stale(self, history: History, reading: Reading) -> None:
        """After a cell has changed a session, end the stale work below it. Python's stale turns go for good."""
        calls = [call for _, call in self.calls() if call.history is history and call in reading.standings]
        stale = dict.fromkeys(call for call in calls if reading.standings[call].stale)
        newly_stale = next((index for index, call in enumerate(calls) if call in stale and not call.is_cut), len(calls))
        if cut := [call for call in calls[newly_stale:] if call.by_python and call.entry]:
            for call in cut:
                call.is_cut = True
            self.update()
        for call in stale:
            if call.work:
                call.work.cancel("a cell before it was changed")

    def discard_python_calls_below(self, cell: Cell, history: History) -> None:
        """A reset or load that runs again takes Python's turns below it along, or each Run All would repeat them."""
        cells = list(self.order)
        for later in cells[cells.index(cell) :]:
            for call in later.python_calls_after if later is cell else later:
                if call.history is history and call.by_python:
                    self._discard_whole(call, None)

    def forget_missing_python_turns(self, cell: Cell) -> None:
        """The cell is about to run again, so what its Python calls lost last time no longer counts as a gap."""
        for each in self.order:
            each.remove(lambda call: call.made_in is cell and (call.is_cut or bool(call.entry and call.entry.lost)))

    def excuse_failures(self, history: History | None = None) -> None:
        """Let later cells go on as if the failed turns of this session, or of all, had never been asked."""
        for _, call in self.calls():
            if history in (None, call.history) and call.entry and call.turn and call.turn.feed.error:
                self._discard(call, None)

    def pending_work(self, only_deleted: bool = False) -> list[Work]:
        """What the cells' magics have started and has yet to end, from the top."""
        calls = (call for cell, call in self.calls() if not call.by_python and (cell.deleted or not only_deleted))
        return [call.work for call in calls if call.work and not call.work.done]

    def work_below(self, cell: Cell) -> set[Work]:
        cells = list(self.order)
        return {call.work for later in cells[cells.index(cell) + 1 :] for call in later if call.work}

    def stop_observing(self) -> None:
        """Let Python's calls change the sessions without reading the cells again or marking any output."""
        for history in self._histories:
            history.observer = None

    def forget_unused(self) -> None:
        """Let go of the sessions that no cell uses any more, and of Python's calls that no longer matter."""
        calls = [call for _, call in self.calls() if not call.by_python]
        used = {call.history for call in calls} | {branch.history for call in calls for branch in call.branches}
        for history in self._histories.keys() - used:
            del self._histories[history]
            history.observer = None
        for cell in self.order:
            cell.remove(lambda call: call.by_python and (call.history not in used or _is_spent(call)))

    def appended(self, history: History, entry: Entry) -> None:
        """Python adds to the end of a session: in the running cell, unless the session goes on below that."""
        context = history.context()
        basis = context.without({entry: None}) if entry.turn else None
        running = self.running.cell
        call = Call(history, basis=basis, entry=entry, work=entry.turn, by_python=True, made_in=running)
        # Finding the end reads the whole notebook, and a loop may call this thousands of times.
        if (history, running) not in self._ends:
            self._ends = {(history, running): self._end_of(history, running)}
        last, is_in_place = self._ends[history, running]
        (last.calls if is_in_place else last.python_calls_after).append(call)
        has_its_place = running is None or any(each.by_python and each.history is history for each in running.calls)
        if running and running.document and last is not running and not has_its_place:
            running.calls.append(Call(history, by_python=True, stands_for=call))
        if entry.turn:
            self.update_if_lost(entry.turn)

    def undone(self, history: History, drop: Drop) -> None:
        self._detach_readers(history, drop)
        for _, call in self.calls():
            if call.history is not history:
                continue
            if call.start and any(entry in drop for entry in call.start.context.entries):
                call.start = Branch(call.start.context.without(drop))
            if call.entry and call.entry in drop:
                self._discard(call, drop[call.entry])
        self.update()

    def restarted(self, history: History, drop: Drop) -> None:
        self._detach_readers(history, None)
        kept = None
        for _, call in self.calls():
            if call.history is history and not call.reads:
                # The model that a reset keeps stays with the cell that named it, and goes if that cell changes.
                stays = drop.get(call.entry) if call.entry else None
                kept = kept or stays
                self._discard_whole(call, stays)
        self._start_at_top(history, kept)
        self.update()

    def _end_of(self, history: History, running: Cell | None) -> tuple[Cell, bool]:
        """The cell where a session ends, and whether that is the running cell with nothing of the session to come."""
        standings = self.read().standings

        def stands(call: Call) -> bool:
            is_in_effect = call in standings and not (standings[call].stale or call.discarded or call.lost)
            return is_in_effect and call.history is history and not (call.reads or call.stands_for)

        last = self.order.top
        for cell in self.order:
            if cell is running or any(map(stands, cell)):
                last = cell
        return last, last is running and not any(map(stands, (*last.not_yet_replaced, *last.python_calls_after)))

    def _turn_ended(self, turn: Turn) -> None:
        if not turn.lost:
            if turn.runs_tools:
                self.update()  # If it came out as on its last run, the replies below follow from it again.
            return
        # A whole chain of turns may be going. Reading for its first and its last is enough, and keeps it quick.
        is_first = not (turn.past.pending and turn.past.pending.lost)
        if is_first or not any(isinstance(work, Turn) and work.lost and not work.done for work in self._pending):
            self.update()

    def _start_at_top(self, history: History, without: Entry | None) -> None:
        context = history.context().without({without: None} if without else {})
        self.order.top.python_calls_after.append(Call(history, start=Branch(context), by_python=True))

    def _detach_readers(self, history: History, drop: Drop | None) -> None:
        """A fork, a --once turn or a sweep keeps what it read when Python drops that from the session."""
        for _, call in self.calls():
            for branch in call.branches:
                entries = branch.context.entries
                if branch.history is history and (drop is None or any(entry in drop for entry in entries)):
                    branch.history = None

    def _discard(self, call: Call, stays: Entry | None) -> None:
        call.discarded_in = call.discarded_in if call.discarded else self.running.cell
        call.discarded, call.entry = True, stays

    def _discard_whole(self, call: Call, stays: Entry | None) -> None:
        self._discard(call, stays)
        call.start, call.undoes, call.resets, call.stands_for = None, 0, False, None


def _is_spent(call: Call) -> bool:
    """Whether a Python call has left its session, and there is nothing more to say of it."""
    if call.stands_for:
        return call.stands_for.discarded or call.stands_for.is_cut or call.stands_for.lost
    return (call.discarded and not call.entry) or (call.is_cut and not call.made_in)
