"""The log that a notebook's sessions share: its cells' calls, in the order on screen."""

import itertools
import threading
from collections.abc import Iterator
from typing import cast

from mlx_notebook.chat.log.fold import Fold
from mlx_notebook.chat.log.log import History, Log, can_be_forgotten
from mlx_notebook.chat.log.operations import Call, Cut, Item, Load, Moved, Read, Removed, Saved
from mlx_notebook.chat.log.state import State
from mlx_notebook.chat.pending import Work
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.turn import Turn
from mlx_notebook.notebook.cells import marks
from mlx_notebook.notebook.cells.cell import Cell, MagicCall
from mlx_notebook.notebook.cells.inputs.tracker import Tracker
from mlx_notebook.notebook.cells.order import CellOrder
from mlx_notebook.notebook.cells.page import Page
from mlx_notebook.notebook.cells.saved_outputs import take_saved_replies


class _ThisThread(threading.local):
    cell: Cell | None = None  # a user's own thread has none


class Notebook(Log):
    """The log of a notebook's sessions. It also marks the replies that are stale or dropped."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.history_lock)
        self._pending = runtime.pending
        self.order = CellOrder()
        self.inputs = Tracker(runtime, self.order, self.judge_again)
        self.running = _ThisThread()
        self._has_marks = False
        self._histories: list[History] = []
        self._ends: dict[tuple[History, Cell | None], tuple[Cell, bool]] = {}  # `_end_of`, until `update`

    @property
    def running_cell(self) -> Cell | None:
        return self.running.cell

    def calls(self) -> Iterator[Call]:
        """Those of deleted cells too."""
        return itertools.chain.from_iterable([cell.all_calls for cell in self.order])

    def state(self) -> State:
        return self._current_fold().state()

    def refold(self) -> None:
        super().refold()
        for cell in self.order:
            cell.clear_cache()

    def state_above(self, cell: Cell) -> State:
        """The state after the calls that a running cell has made so far."""
        fold = self._current_fold()
        return fold.state(fold.items.index(cell.items[0]) + 1 + len(cell.calls))

    def items_with_states(self) -> list[tuple[Item, State]]:
        return list(self._current_fold().items_with_states())

    def saved_replies(self) -> list[tuple[Saved, State]]:
        return self._current_fold().to_mark(Saved)

    def adopt(self, history: History, is_new: bool = False) -> None:
        """Move a session into this log. Unless a cell is just making it, what it holds goes above the first cell."""
        if history.log is not self:
            if not is_new:
                self._insert_first(Call(history, Load(history.conversation())))
            history.log = self
            self._set_sessions([*self._histories, history])

    def release_unused(self) -> None:
        """Let go of the sessions that no cell uses any more, and of Python's calls that no longer matter."""
        calls = list(self.calls())
        used: set[object] = {call.session for call in calls if not call.by_python}
        if not used.issuperset(self._histories):
            used |= {branch.follows for call in calls for branch in call.branches}
            self.release([history for history in self._histories if history not in used])
        if spent := {call for call in calls if call.by_python and can_be_forgotten(call)}:
            self._drop_calls(spent)

    def release(self, histories: list[History] | None = None) -> None:
        """Give these sessions, or all, logs of their own again."""
        histories = self._histories if histories is None else histories
        if histories:
            for history, conversation in [(each, each.conversation()) for each in histories]:
                history.log = Log.of(history, conversation)
            self._drop_calls({call for call in self.calls() if call.session in histories})
            self._set_sessions([history for history in self._histories if history not in histories])

    def follow(self, page: Page) -> None:
        """Take the order and the sources that a page reports."""
        deleted = [cell for cell in self.order if cell.deleted]
        shown_empty = {shown.id for shown in page.cells if not shown.outputs} if deleted else set()
        for cell in deleted:
            if cell.id in shown_empty and any(call.view for call in cell.magic_calls):
                # It is back without its reply, as when it was made a Markdown cell and then a code cell again.
                # So the model must not see that reply.
                withdrawn = [call.work for call in cell.magic_calls if call.work]
                cell.remove(lambda call: not call.by_python)
                cell.ran_source = None
                for work in withdrawn:
                    work.cancel("its cell was deleted")
        self.order.follow(page)
        self.inputs.watch(take_saved_replies(self.order, page))
        if deleted != [cell for cell in self.order if cell.deleted]:
            self.refold()
            self._has_marks = True  # A cell that is back may still have the mark that it had.
        self.update()

    def update(self) -> None:
        """Bring every mark up to date, and refuse the pending work that follows a failure."""
        with self.lock:
            self._ends, refused = {}, []
            # Usually no call has or needs a mark, and then a cell's run need not visit them all.
            fold = self._current_fold()
            droppers = {(call.session, entry): call for call, state in fold.to_mark(Call) for entry in state.dropped}
            calls = fold.items_with_states() if droppers or self._has_marks else fold.to_mark(Call)
            self._has_marks = False
            for call, state in calls:
                if not isinstance(call, MagicCall) or call.by_python:
                    continue
                if state.gaps and call.work and not call.work.done and (error := marks.refusal_for(state.gaps)):
                    refused.append((call, error))
                    continue
                dropper = droppers.get((call.session, call.entry)) if droppers and call.entry else None
                if (mark := marks.mark_of(call, state, dropper)) != call.mark:
                    call.mark = mark
                    if call.view:
                        call.view.set_mark(mark)
                self._has_marks |= mark is not None
            for call, error in refused:
                call.refusal = error
            # The last goes first. Otherwise a turn would be cancelled with the one before it, and not refused.
            for call, error in reversed(refused):
                cast(Work, call.work).fail(error)

    def judge_again(self) -> None:
        """A reply or a sweep that others read has ended, which may take their marks away."""
        if self._has_marks or self._fold.has_stale:
            self.judge_all_again()

    def judge_all_again(self) -> None:
        """Only when a sweep has ended is it known which columns it used, of its table or of an earlier sweep's."""
        with self.lock:
            self._fold.forget_from(0)
            self.update()

    def update_when_ended(self, turn: Turn) -> None:
        turn.on_failure = self.update
        turn.when_done(lambda: self._turn_ended(turn))

    def cut_what_is_stale(self, history: History) -> None:
        """After a cell has changed a session, end the stale work below it. Python's stale turns go for good."""
        unusual = self._current_fold().to_mark(Call)
        stale = [call for call, state in unusual if state.is_stale and call.session is history]
        if first := next((call for call in stale if not isinstance(call.operation, Cut)), None):
            for call, _ in itertools.dropwhile(lambda step: step[0] is not first, self.items_with_states()):
                if isinstance(call, Call) and call.session is history and call.by_python and call.entry:
                    call.operation = Cut(call.entry)
                    self.refold_from(call)
            self.update()
        for call in stale:
            if call.work:
                call.work.cancel("a cell before it was changed")

    def remove_python_calls_below(self, cell: Cell, history: History) -> None:
        """A reset or load that runs again takes Python's turns below it along, or each Run All would repeat them."""
        cells = list(self.order)
        for later in cells[cells.index(cell) :]:
            for call in later.python_calls_after if later is cell else later:
                if call.session is history and call.by_python:
                    self._remove(call)
                    self.refold_from(call)

    def forget_missing_python_turns(self, cell: Cell) -> None:
        """The cell is about to run again, so what its Python calls lost last time no longer counts as a gap."""
        own = [call for call in self.calls() if call.cell is cell and call.by_python]
        if missing := {call for call in own if isinstance(call.operation, Cut) or (call.entry and call.entry.lost)}:
            self._drop_calls(missing)

    def excuse_failures(self, history: History | None = None) -> None:
        """Let later cells go on as if the failed turns of this session, or of all, had never been asked."""
        for call in self.calls():
            if history in (None, call.session) and call.entry and call.turn and call.turn.feed.error:
                self._remove(call, None, call.fork)
                self.refold_from(call)

    def pending_work(self, only_deleted: bool = False) -> list[Work]:
        """What the cells' magics have started and has yet to end, from the top."""
        cells = [cell for cell in self.order if cell.deleted or not only_deleted]
        calls = (call for cell in cells for call in cell.magic_calls)
        return [call.work for call in calls if call.work and not call.work.done]

    def work_below(self, cell: Cell) -> set[Work]:
        cells = list(self.order)
        return {call.work for later in cells[cells.index(cell) + 1 :] for call in later if call.work}

    def _current_fold(self) -> Fold:
        self._fold.follow(list(itertools.chain.from_iterable([cell.items for cell in self.order])))
        return self._fold

    def _set_sessions(self, histories: list[History]) -> None:
        self._histories, self._fold = histories, Fold(histories)

    def _drop_calls(self, calls: set[Call]) -> None:
        for cell in self.order:
            cell.remove(calls.__contains__)

    def _insert_first(self, call: Call) -> None:
        self.order.top.calls = call, *self.order.top.calls

    def _insert_last(self, call: Call) -> None:
        """Python adds to the end of a session: in the running cell, unless the session goes on below that."""
        history, running = cast(History, call.session), self.running.cell
        # Finding the end reads the whole notebook, and a loop may call this thousands of times.
        if (history, running) not in self._ends:
            self._ends = {(history, running): self._end_of(history, running)}
        last, is_in_place = self._ends[history, running]
        if is_in_place:
            last.calls += (call,)
        else:
            last.python_calls_after += (call,)
        is_moved = running is not None and running.document is not None and last is not running
        if running and is_moved and not any(each.by_python and each.session is history for each in running.calls):
            running.calls += (Call(history, Moved(call), cell=running),)
        if call.turn:
            self.update_when_ended(call.turn)

    def _calls_changed(self) -> None:
        self.update()

    def _end_of(self, history: History, running: Cell | None) -> tuple[Cell, bool]:
        """The cell where a session ends, and whether that is the running cell with nothing of the session to come."""
        in_effect = {
            call
            for call, state in self.items_with_states()
            if isinstance(call, Call) and call.session is history and not (state.is_stale or call.lost)
            if not isinstance(call.operation, Read | Removed | Moved)
        }
        last = self.order.top
        for cell in self.order:
            if cell is running or not in_effect.isdisjoint(cell):
                last = cell
        return last, last is running and in_effect.isdisjoint(last.not_yet_replaced + last.python_calls_after)

    def _turn_ended(self, turn: Turn) -> None:
        with self.lock:
            if not turn.lost:
                # If it came out as on its last run, the stale replies below follow from it again.
                is_due = self._fold.has_stale
            else:
                # A whole chain of turns may be going. Updating for its first and its last is enough, and is quick.
                is_first = not (turn.past.pending and turn.past.pending.lost)
                is_due = is_first or not any(isinstance(work, Turn) and work.lost for work in self._pending)
            if is_due:
                self.update()
