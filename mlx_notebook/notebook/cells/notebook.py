"""Keeping each session's history, and each reply's mark, equal to what the notebook's cells give."""

import threading
from collections.abc import Iterator

from mlx_notebook.chat.context import Drop, Entry
from mlx_notebook.chat.history import History
from mlx_notebook.chat.pending import Work
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.turn import Turn
from mlx_notebook.notebook.cells import marks
from mlx_notebook.notebook.cells.cell import Branch, Call, Cell
from mlx_notebook.notebook.cells.order import CellOrder
from mlx_notebook.notebook.cells.reading import Reading


class _Running(threading.local):
    cell: Cell | None = None  # a user's own thread has none


class Notebook:
    """The cells that this kernel knows of. Hold `lock` to use it.

    It observes the sessions that cells use, so that Python's calls on them have a place among the cells too.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.lock = runtime.history_lock
        self._pending = runtime.pending
        self.order = CellOrder()
        self.running = _Running()
        self._histories: dict[History, None] = {}

    def calls(self) -> Iterator[tuple[Cell, Call]]:
        return ((cell, call) for cell in self.order for call in cell)

    def adopt(self, history: History, is_new: bool = False) -> None:
        """Begin to keep a session's history. Unless a cell is just making it, it counts as above every cell."""
        if history not in self._histories:
            self._histories[history], history.observer = None, self
            if not is_new:
                self._start_at_top(history, None)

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
            reading = self.read()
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
        """Have the notebook read again if this turn is stopped or fails.

        Call this before any turn is queued behind it, so that such a turn is refused before it can be cancelled.
        """
        turn.when_done(lambda: self._turn_ended(turn))

    def cut_what_is_stale(self, history: History, reading: Reading) -> None:
        """After a cell has changed a session, end the stale work below it. Python's stale turns go for good."""
        calls = [call for _, call in self.calls() if call.history is history and call in reading.standings]
        stale = [call for call in calls if reading.standings[call].stale]
        cut = {call for call in calls[calls.index(stale[0]) :] if call.by_python} if stale else set()
        if cut:
            for cell in self.order:
                cell.remove(cut.__contains__)
            self.update()
        for call in stale:
            if call.work:
                call.work.cancel("a cell before it was changed")

    def drop_below(self, cell: Cell, history: History) -> None:
        """Empty a session of what the cells below this one added, as it would be when Run All reached it."""
        cells = list(self.order)
        for later in cells[cells.index(cell) :]:
            for call in later.followers if later is cell else later:
                if call.history is history:
                    self._drop_whole(call, None)

    def excuse_failures(self, history: History | None = None) -> None:
        """Let later cells go on as if the failed turns of this session, or of all, had never been asked."""
        for _, call in self.calls():
            if history in (None, call.history) and call.entry and call.turn and call.turn.feed.error:
                self._drop(call, None)

    def pending_work(self, only_deleted: bool = False) -> list[Work]:
        """What the cells' magics have started and has yet to end, from the top."""
        calls = (call for cell, call in self.calls() if not call.by_python and (cell.deleted or not only_deleted))
        return [call.work for call in calls if call.work and not call.work.done]

    def work_below(self, cell: Cell) -> set[Work]:
        cells = list(self.order)
        return {call.work for later in cells[cells.index(cell) + 1 :] for call in later if call.work}

    def forget_unused(self) -> None:
        """Let go of the sessions that no cell uses any more, and of Python's calls that were dropped."""
        calls = [call for _, call in self.calls() if not call.by_python]
        used = {call.history for call in calls} | {branch.history for call in calls for branch in call.branches}
        for history in self._histories.keys() - used:
            del self._histories[history]
            history.observer = None
        for cell in self.order:
            cell.remove(lambda call: call.by_python and (call.history not in used or (call.dropped and not call.entry)))

    def appended(self, history: History, entry: Entry) -> None:
        """Python adds to the end of a session: in the running cell, unless the session goes on below that."""
        context = history.context()
        basis = context.without({entry: None}) if entry.turn else None
        call = Call(history, basis=basis, entry=entry, work=entry.turn, by_python=True)
        standings = self.read().standings

        def stands(each: Call) -> bool:
            is_in_effect = each in standings and not (standings[each].stale or each.dropped or each.lost)
            return is_in_effect and each.history is history and not each.reads

        running, last = self.running.cell, self.order.top
        for cell in self.order:
            if cell is running or any(map(stands, cell)):
                last = cell
        if last is running and not any(map(stands, (*last.replaced, *last.followers))):
            last.calls.append(call)
        else:
            last.followers.append(call)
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
                self._drop(call, drop[call.entry])
        self.update()

    def restarted(self, history: History, drop: Drop) -> None:
        self._detach_readers(history, None)
        kept = None
        for _, call in self.calls():
            if call.history is history and not call.reads:
                # The model that a reset keeps stays with the cell that named it, and goes if that cell changes.
                stays = drop.get(call.entry) if call.entry else None
                kept = kept or stays
                self._drop_whole(call, stays)
        self._start_at_top(history, kept)
        self.update()

    def _turn_ended(self, turn: Turn) -> None:
        if not turn.lost:
            return
        # A whole chain of turns may be going. Reading for its first and its last is enough, and keeps it quick.
        is_first = not (turn.past.pending and turn.past.pending.lost)
        if is_first or not any(isinstance(work, Turn) and work.lost and not work.done for work in self._pending):
            self.update()

    def _start_at_top(self, history: History, without: Entry | None) -> None:
        context = history.context().without({without: None} if without else {})
        self.order.top.followers.append(Call(history, start=Branch(context), by_python=True))

    def _detach_readers(self, history: History, drop: Drop | None) -> None:
        """A fork, a --once turn or a sweep keeps what it read when Python drops that from the session."""
        for _, call in self.calls():
            for branch in call.branches:
                entries = branch.context.entries
                if branch.history is history and (drop is None or any(entry in drop for entry in entries)):
                    branch.history = None

    def _drop(self, call: Call, stays: Entry | None) -> None:
        call.dropped_in = call.dropped_in if call.dropped else self.running.cell
        call.dropped, call.entry = True, stays

    def _drop_whole(self, call: Call, stays: Entry | None) -> None:
        self._drop(call, stays)
        call.start, call.undoes, call.resets = None, 0, False
