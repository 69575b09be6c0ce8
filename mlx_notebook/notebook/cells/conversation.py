"""One session as it stands part of the way down a notebook: the turns above that point, and the gaps in them."""

import itertools
from dataclasses import dataclass
from enum import Enum

from mlx_notebook.chat.log.context import Context, Entry
from mlx_notebook.chat.turn import Turn


class Reason(Enum):
    """Why a cell's turn is not what the cell shows. Each value completes a sentence about the cell."""

    NOT_RUN = "has not run in this kernel"
    RUN_AGAIN = "must run again"
    RAISED = "raised an error"
    STOPPED = "was stopped"
    FAILED = "failed"
    REFUSED = "was refused"
    STALE = "is stale"
    SKIPPED = "was skipped"
    WENT_TO_END = "went to the end of the session"
    # With these two the model sees a turn that the notebook does not show. With the others, a turn is missing.
    EDITED = "has changed or raised since its turn was made"
    OUTSIDE = "is not in this notebook"


@dataclass(frozen=True, eq=False)
class Gap:
    """A cell above whose turn is missing or out of date."""

    cell: str  # its name, as the user can find it
    reason: Reason
    is_turn: bool = True  # `%chat undo` counts it
    sets_system: bool = False
    turn: Turn | None = None  # if this failed, the cells below are refused
    gives_tools: bool = False
    is_deliberate: bool = False  # Its turn was undone, or was Python's, which may well have handled its own failure.

    @property
    def loses_work(self) -> bool:
        """Whether the conversation lacks something that a Run All would give it."""
        return not self.is_deliberate and self.reason not in (Reason.EDITED, Reason.OUTSIDE, Reason.WENT_TO_END)


class Conversation:
    def __init__(self, name: str | None) -> None:
        self.name = name
        self.latest: Turn | None = None  # the last turn that was asked, committed or not
        # This is true if the last change was a %%chat cell's, so that saved outputs alone can account for it.
        self.ends_in_cell = True
        self.gaps: list[Gap] = []
        self.exists = False  # whether anything so far has made the session
        self.restarted_at = -1  # the serial number of the last reset or load
        self.first_cell_from: dict[str | None, str] = {}  # for each notebook or console that has added to it
        self._start = Context({})
        self._items: list[Entry | Gap] = []

    def context(self) -> Context:
        return Context(self._start.base, tuple(item for item in self._items if isinstance(item, Entry)), self.name)

    def continues(self, basis: Context) -> bool:
        """Whether a turn that was made from `basis` would be made from the same here."""
        theirs = reversed(basis.entries)
        for item in reversed(self._items):
            if isinstance(item, Entry):
                if not item.same_as(next(theirs, None)):
                    return False
                if item.turn:
                    # That turn passed this same test on its way in, so all that is before it matches too.
                    break
        else:
            if next(theirs, None):
                return False
        return self._start.base == basis.base

    def gaps_before(self, turn: int | None) -> tuple[Gap, ...]:
        """The gaps that a branch has if it leaves out that turn and those after it. None leaves out nothing."""
        if turn is None or not self.gaps:
            return tuple(self.gaps)
        answers = itertools.accumulate(item.answer_count if isinstance(item, Entry) else 0 for item in self._items)
        # A gap that is a turn would have had the next number, so it counts as one more answer.
        counted = zip(self._items, answers, strict=True)
        return tuple(item for item, count in counted if isinstance(item, Gap) and count + item.is_turn < turn)

    def add(self, item: Entry | Gap) -> None:
        self._items.append(item)
        if isinstance(item, Gap):
            self.gaps.append(item)

    def close(self, gap: Gap) -> None:
        self._items = [item for item in self._items if item is not gap]
        self.gaps = [each for each in self.gaps if each is not gap]

    def restart(self, context: Context, gaps: tuple[Gap, ...] = ()) -> None:
        self._start, self._items, self.gaps = context, [*gaps, *context.entries], list(gaps)
        self.latest, self.ends_in_cell, self.first_cell_from = context.last_turn, False, {}

    def undoable(self) -> list[Entry | Gap]:
        """What `%chat undo` counts. It counts a cell with no turn too, so that it never drops the one above instead."""
        return [item for item in self._items if (item.messages if isinstance(item, Entry) else item.is_turn)]

    def undo(self, count: int) -> list[Entry]:
        """Drop the last `count` turns, or as many as there are. Returns the entries that went."""
        turns = self.undoable()
        undone = turns[max(len(turns) - count, 0) :]
        kept = (_after_undo(item) if item in undone else item for item in self._items)
        self._items = [item for item in kept if item]
        self.gaps = [item for item in self._items if isinstance(item, Gap)]
        self.latest, self.ends_in_cell = self.context().last_turn, False
        return [item for item in undone if isinstance(item, Entry)]

    def reset(self) -> list[Entry]:
        """Drop every turn. Returns the entries that went."""
        context = self.context()
        self.restart(context.without(context.dropped_by_reset()))
        return list(context.entries)


def _after_undo(item: Entry | Gap) -> Entry | Gap | None:
    if isinstance(item, Entry):
        return item.after_undo
    # Had the cell run, its system prompt would have outlasted the undo, so that is still missing.
    left = Gap(item.cell, item.reason, is_turn=False, sets_system=True, is_deliberate=True)
    return left if item.sets_system else None
