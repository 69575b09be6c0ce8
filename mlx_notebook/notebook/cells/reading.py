"""Every session's history as a function of the notebook: its cells in order, and their results.

Nothing here changes a cell or a session, so the same order and results always give the same histories.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from mlx_notebook.chat.context import Context, Entry
from mlx_notebook.chat.history import History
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
        self._gaps_until: dict[Cell, list[tuple[Conversation, Gap]]] = {}

    def read_cell(self, cell: Cell) -> None:
        if cell.awaits_run:
            self._read_unrun(cell)
        self.read_calls(cell, cell)

    def read_calls(self, cell: Cell, calls: Iterable[Call]) -> None:
        for conversation, gap in self._gaps_until.pop(cell, ()):
            conversation.close(gap)
        for call in calls:
            # Python's calls are never undone, so they outlast their cell.
            if call.by_python or not cell.deleted:
                self.standings[call] = self._read_call(cell, call)

    def branch(self, history: History, before: int | None) -> Context:
        context = self.conversations[history].context()
        return context if before is None else context.before(before)

    def mark(self, cell: Cell, call: Call) -> marks.Mark | None:
        """What the output of a call that has been read should say."""
        standing = self.standings[call]
        if call.lost or call.refusal:
            return None  # Its output already says that it is not in the history.
        if standing.stale:
            return marks.STALE
        if cell.has_changed:
            return marks.EDITED
        if call.dropped:
            return marks.dropped(call.dropped_in.name if call.dropped_in else None, (), is_newer=False)
        gaps = standing.gaps if call.work else ()
        if standing.dropped_by:
            by_cell, by_call = standing.dropped_by
            return marks.dropped(by_cell.name, gaps, is_newer=call.serial > by_call.serial)
        return marks.mark_for(gaps)

    def _read_unrun(self, cell: Cell) -> None:
        for intent in cell_source.intents(cell.source or ""):
            gap = Gap(cell.name, Reason.NOT_RUN, intent.is_turn, intent.sets_system)
            for conversation in self.conversations.values():
                if intent.session in (None, conversation.name):
                    conversation.add(gap)

    def _read_call(self, cell: Cell, call: Call) -> Standing:
        conversation = self.conversations[call.history]
        conversation.exists = True
        if call.undoes or call.resets:
            self._drop(cell, call, conversation.undo(call.undoes) if call.undoes else conversation.reset())
        if call.start and call.start.history and conversation.context().turn_count and call.entry:
            # This fork has been moved below turns of its own session, so it could not run where it is.
            conversation.add(Gap(cell.name, Reason.STALE))
            return Standing(stale=True)
        if call.start:
            self._start(cell, call, call.start)
        if call.dropped:
            return self._read_dropped(cell, call)
        conversation.latest = call.turn or conversation.latest
        if call.entry:
            return self._read_entry(cell, call, call.entry)
        gaps = dict.fromkeys(gap for branch in call.reads for gap in self.gaps_in(branch))
        return Standing(tuple(gaps), stale=not all(map(self._still_holds, call.reads)))

    def _start(self, cell: Cell, call: Call, start: Branch) -> None:
        conversation = self.conversations[call.history]
        self._drop(cell, call, conversation.context().entries)
        context = self.branch(start.history, start.before) if start.history else start.context
        conversation.restart(context, self.gaps_in(start))
        conversation.ends_in_cell = call.by_python and not (context.entries or context.base)

    def _read_dropped(self, cell: Cell, call: Call) -> Standing:
        conversation = self.conversations[call.history]
        conversation.ends_in_cell = False
        if call.entry:
            conversation.add(call.entry)
        # From the cell that dropped it on, it is rightly missing. A cell before that one expects it.
        if cell.document and call.dropped_in not in (None, cell) and call.link and call.link.entry:
            missing = call.link.entry.settings.keys() - (call.entry.settings if call.entry else {})
            gap = Gap(cell.name, _why_missing(call), is_turn=False, sets_system="system" in missing)
            conversation.add(gap)
            self._gaps_until.setdefault(call.dropped_in or cell, []).append((conversation, gap))
        return Standing()

    def _read_entry(self, cell: Cell, call: Call, entry: Entry) -> Standing:
        conversation = self.conversations[call.history]
        standing = Standing(tuple(conversation.gaps), stale=bool(call.basis and not conversation.continues(call.basis)))
        if entry.lost or standing.stale:
            if not call.by_python:
                conversation.add(Gap(cell.name, _why_missing(call), True, "system" in entry.settings, entry.turn))
            return standing
        conversation.add(entry)
        conversation.ends_in_cell = not call.by_python
        self._makers[call.history, entry] = call
        if cell.has_changed and not call.by_python:
            conversation.add(Gap(cell.name, Reason.EDITED, is_turn=False))
        return standing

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


def _why_missing(call: Call) -> Reason:
    if call.refusal:
        return Reason.REFUSED
    if call.turn and call.turn.feed.error:
        return Reason.FAILED
    return Reason.STOPPED if call.lost else Reason.STALE
