"""Every session's history as a function of the notebook: its cells in order, and their results.

Nothing here changes a cell or a session, so the same order and results always give the same histories.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from mlx_notebook.chat.log.context import Context, Entry
from mlx_notebook.chat.log.history import History
from mlx_notebook.notebook.cells import cell_source, marks
from mlx_notebook.notebook.cells.cell import Branch, Call, Cell
from mlx_notebook.notebook.cells.conversation import Conversation, Gap, Reason


@dataclass
class Standing:
    """How a call stands with the conversation above it."""

    gaps: tuple[Gap, ...] = ()
    stale: bool = False
    dropped_by: tuple[Cell, Call] | None = None  # the command further down that takes it out of its session


class Reading:
    """The state of every session after some of the notebook's cells, read from the top."""

    def __init__(self, histories: Iterable[History]) -> None:
        self.conversations = {history: Conversation(history.name) for history in histories}
        self.standings: dict[Call, Standing] = {}
        self._makers: dict[tuple[History, Entry], Call] = {}
        self._gaps_until: dict[Cell | Call, list[tuple[Conversation, Gap]]] = {}

    def read_cell(self, cell: Cell) -> None:
        if cell.source and not cell.deleted:
            self._read_what_has_not_run(cell)
        self.read_calls(cell, cell)

    def read_calls(self, cell: Cell, calls: Iterable[Call]) -> None:
        self._close_gaps(cell)
        for skipped in cell.skipped:
            for call in (call for call in skipped if call.entry and not call.discarded):
                gap = Gap(skipped.name, Reason.SKIPPED, False, _sets_system(call.entry))
                self._open_gap(call.history, gap, until=skipped)
        for call in calls:
            self._close_gaps(call)
            # Python's calls are never undone, so they outlast their cell.
            if call.by_python or not cell.deleted:
                self.standings[call] = self._read_call(cell, call)

    def branch(self, history: History, before: int | None) -> Context:
        context = self.conversations[history].context()
        return context if before is None else context.before(before)

    def last_cell_turn(self, context: Context) -> Entry | None:
        """The conversation's last turn, if a cell's magic made it."""
        last = next((entry for entry in reversed(context.entries) if entry.turn), None)
        makers = (self._makers.get((history, last)) for history in self.conversations) if last else ()
        return last if any(call and not call.by_python for call in makers) else None

    def mark(self, cell: Cell, call: Call) -> marks.Mark | None:
        """What the output of a call that has been read should say."""
        standing = self.standings[call]
        if call.lost or call.refusal:
            return None  # Its output already says that it is not in the history.
        if standing.stale:
            return marks.STALE
        if cell.has_changed:
            return marks.EDITED
        if call.discarded:
            return marks.dropped(call.discarded_in.name if call.discarded_in else None, (), is_newer=False)
        gaps = standing.gaps if call.work else ()
        if standing.dropped_by:
            by_cell, by_call = standing.dropped_by
            return marks.dropped(by_cell.name, gaps, is_newer=call.serial > by_call.serial)
        return marks.mark_for(gaps)

    def _read_what_has_not_run(self, cell: Cell) -> None:
        """Leave a gap in each session that the cell's source would change, but that none of its calls has."""
        written = {call.history.name for call in cell if not (call.by_python or call.reads)}
        if written and not cell.has_changed:
            return
        has_run = cell.ran_source is not None and not cell.has_changed and cell.ran_source == cell.source
        reason = Reason.RAISED if cell.last_run_failed else Reason.RUN_AGAIN if has_run else Reason.NOT_RUN
        for intent in cell_source.intents(cell.source or ""):
            for conversation in self.conversations.values():
                # A reset that found no session made no call, which matters only once there is something to drop.
                is_moot = has_run and not conversation.context().entries
                if intent.session in (None, conversation.name) and conversation.name not in written and not is_moot:
                    conversation.add(
                        Gap(cell.name, reason, intent.is_turn, intent.sets_system, None, intent.gives_tools)
                    )

    def _read_call(self, cell: Cell, call: Call) -> Standing:
        conversation = self.conversations[call.history]
        conversation.exists = True
        if call.stands_for:
            return self._read_note(cell, call.stands_for)
        if call.entry and not (call.by_python or call.discarded) and self._cannot_stand(call):
            conversation.add(
                Gap(cell.name, Reason.STALE, True, _sets_system(call.entry), None, _gives_tools(call.entry))
            )
            return Standing(stale=True)
        if call.undoes or call.resets:
            self._drop(cell, call, conversation.undo(call.undoes) if call.undoes else conversation.reset())
        if call.start:
            self._start(cell, call, call.start)
        if call.restarts:
            conversation.restarted_at = call.serial
        if call.discarded:
            return self._read_discarded(cell, call)
        conversation.latest = call.turn or conversation.latest
        if call.reads:
            gaps = dict.fromkeys(gap for branch in call.reads for gap in self.gaps_in(branch))
            return Standing(tuple(gaps), stale=not all(map(self._still_holds, call.reads)))
        standing = self._read_entry(cell, call, call.entry) if call.entry else Standing()
        if not (call.by_python or call.lost or standing.stale) and cell.has_changed:
            conversation.add(Gap(cell.name, Reason.EDITED, is_turn=False))
        return standing

    def _cannot_stand(self, call: Call) -> bool:
        """Whether a reset or load above has run since the call, or it is a fork that is now below its own turns."""
        conversation = self.conversations[call.history]
        is_fork = call.start is not None and call.start.history is not None
        return call.serial < conversation.restarted_at or (is_fork and conversation.context().turn_count > 0)

    def _read_note(self, cell: Cell, call: Call) -> Standing:
        if not (cell.deleted or call.discarded or call.is_cut):
            gap = Gap(f"Python's call in {cell.name}", Reason.WENT_TO_END, False, _sets_system(call.entry))
            self._open_gap(call.history, gap, until=call)
        return Standing()

    def _start(self, cell: Cell, call: Call, start: Branch) -> None:
        conversation = self.conversations[call.history]
        self._drop(cell, call, conversation.context().entries)
        context = self.branch(start.history, start.before) if start.history else start.context
        conversation.restart(context, self.gaps_in(start))
        conversation.ends_in_cell = call.by_python and not (context.entries or context.base)

    def _read_discarded(self, cell: Cell, call: Call) -> Standing:
        conversation = self.conversations[call.history]
        conversation.ends_in_cell = False
        if call.entry:
            conversation.add(call.entry)
        # The cells between this one and the one that removed its turn would have seen that turn in a Run All.
        if cell.document and call.discarded_in and call.discarded_in is not cell and call.link and call.link.entry:
            lost_system = _sets_system(call.link.entry) and not _sets_system(call.entry)
            self._open_gap(call.history, Gap(cell.name, _why_missing(call), False, lost_system), call.discarded_in)
        return Standing()

    def _read_entry(self, cell: Cell, call: Call, entry: Entry) -> Standing:
        conversation = self.conversations[call.history]
        sources = conversation.first_cell_from.items() if cell.document else ()
        outside = (Gap(name, Reason.OUTSIDE) for document, name in sources if document != cell.document)
        is_stale = call.is_cut or bool(call.basis and not conversation.continues(call.basis))
        standing = Standing((*conversation.gaps, *outside), is_stale)
        if not (entry.lost or is_stale):
            conversation.add(entry)
            conversation.ends_in_cell = not call.by_python
            self._makers[call.history, entry] = call
            if not call.by_python and cell.document not in conversation.first_cell_from:
                conversation.first_cell_from[cell.document] = cell.name
        elif not call.by_python:
            conversation.add(
                Gap(cell.name, _why_missing(call), True, _sets_system(entry), entry.turn, _gives_tools(entry))
            )
        elif call.made_in and not call.made_in.deleted:
            name = f"Python's turn in {call.made_in.name}"
            conversation.add(Gap(name, _why_missing(call), False, _sets_system(entry), is_deliberate=True))
        return standing

    def _open_gap(self, history: History, gap: Gap, until: Cell | Call) -> None:
        self.conversations[history].add(gap)
        self._gaps_until.setdefault(until, []).append((self.conversations[history], gap))

    def _close_gaps(self, reached: Cell | Call) -> None:
        for conversation, gap in self._gaps_until.pop(reached, ()):
            conversation.close(gap)

    def _drop(self, cell: Cell, call: Call, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if maker := self._makers.get((call.history, entry)):
                self.standings[maker].dropped_by = cell, call

    def gaps_in(self, branch: Branch) -> tuple[Gap, ...]:
        return self.conversations[branch.history].gaps_before(branch.before) if branch.history else ()

    def _still_holds(self, branch: Branch) -> bool:
        if branch.history is None:
            return True
        conversation = self.conversations[branch.history]
        if branch.before is not None:
            conversation = Conversation(None)
            conversation.restart(self.branch(branch.history, branch.before))
        return conversation.continues(branch.context)


def _gives_tools(entry: Entry | None) -> bool:
    return entry is not None and "tools" in entry.settings


def _sets_system(entry: Entry | None) -> bool:
    return entry is not None and "system" in entry.settings


def _why_missing(call: Call) -> Reason:
    if call.refusal:
        return Reason.REFUSED
    if call.turn and call.turn.feed.error:
        return Reason.FAILED
    return Reason.STOPPED if call.lost else Reason.STALE
