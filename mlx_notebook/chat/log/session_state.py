"""One session at one point in a log: its conversation, and the gaps in it."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.chat.log.gaps import Gap, Origin
from mlx_notebook.chat.turn import Turn


class SessionState(NamedTuple):
    """Each change gives a new state, so the fold can keep the state at every point."""

    conversation: Conversation = Conversation()
    gaps: tuple[Gap, ...] = ()
    linked: tuple[Any, ...] = ()  # its entries and gaps in order, as nested pairs of (the earlier ones, the last)
    latest: Turn | None = None  # the last turn that was asked, committed or not
    exists: bool = False  # whether anything so far has made the session
    # This is true if the last change was a %%chat cell's, so that saved outputs alone can account for it.
    last_change_was_a_cell: bool = True
    reset_at: int = -1  # the serial number of the last reset, unless a load has followed it
    first_cells: Mapping[str | None, Origin] = {}  # of each notebook or console that has added to it

    @property
    def items(self) -> list[Entry | Gap]:
        items, rest = [], self.linked
        while rest:
            rest, item = rest
            items.append(item)
        return items[::-1]

    @property
    def is_stale(self) -> bool:
        """Whether it has a turn that a Run All would not give it."""
        return any(gap.makes_stale for gap in self.gaps)

    def plus(self, item: Entry | Gap) -> "SessionState":
        if isinstance(item, Gap):
            return self._replace(gaps=(*self.gaps, item), linked=(self.linked, item))
        return self._replace(conversation=self.conversation.plus(item), linked=(self.linked, item))

    def without(self, gap: Gap) -> "SessionState":
        return self._holding((item for item in self.items if item is not gap), self.conversation)

    def restarted(self, conversation: Conversation, gaps: tuple[Gap, ...] = ()) -> "SessionState":
        state = self._holding([*gaps, *conversation.entries], conversation)
        return state._replace(latest=conversation.last_turn, last_change_was_a_cell=False, first_cells={})

    def undoable(self) -> list[Entry | Gap]:
        """What `%chat undo` counts. It counts a cell with no turn too, so that it never drops the one above instead."""
        return [item for item in self.items if (item.messages if isinstance(item, Entry) else item.is_turn)]

    def undone(self, undone: list[Entry | Gap]) -> "SessionState":
        kept = list(filter(None, (_after_undo(item) if item in undone else item for item in self.items)))
        conversation = Conversation.of(self.conversation.base, (item for item in kept if isinstance(item, Entry)))
        return self._holding(kept, conversation)._replace(latest=conversation.last_turn, last_change_was_a_cell=False)

    def gaps_before(self, turn: int | None) -> tuple[Gap, ...]:
        """The gaps that a branch has if it leaves out that turn and those after it. None leaves out nothing."""
        if turn is None or not self.gaps:
            return self.gaps
        items = self.items
        answers = itertools.accumulate(item.answer_count if isinstance(item, Entry) else 0 for item in items)
        # A gap that is a turn would have had the next number, so it counts as one more answer.
        counted = zip(items, answers, strict=True)
        return tuple(item for item, count in counted if isinstance(item, Gap) and count + item.is_turn < turn)

    def _holding(self, items: Iterable[Entry | Gap], conversation: Conversation) -> "SessionState":
        linked: tuple[Any, ...] = ()
        gaps = []
        for item in items:
            linked = linked, item
            gaps += [item] if isinstance(item, Gap) else []
        return self._replace(conversation=conversation, gaps=tuple(gaps), linked=linked)


def _after_undo(item: Entry | Gap) -> Entry | Gap | None:
    if isinstance(item, Entry):
        return item.after_undo
    # Had the cell run, its system prompt would have outlasted the undo, so that is still missing.
    return replace(item, is_turn=False, gives_tools=False, turn=None, is_undone=True) if item.sets_system else None
