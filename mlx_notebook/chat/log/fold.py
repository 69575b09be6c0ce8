"""The state after each item of a log, computed again only from the first item that has changed."""

import itertools
import operator
from collections.abc import Iterable
from typing import TypeVar

from mlx_notebook.chat.log.operations import Call, Item, Load, Named, Saved
from mlx_notebook.chat.log.session_state import SessionState
from mlx_notebook.chat.log.state import State
from mlx_notebook.chat.turn import Turn

T = TypeVar("T", Call, Saved)


class Fold:
    def __init__(self, sessions: Iterable[Named]) -> None:
        self.items: list[Item] = []
        self._states = [State(dict.fromkeys(sessions, SessionState()))]  # before each item, as far as is known
        # A turn may end at any moment, on another thread. These are the turns that had not ended when an item was
        # applied, each with that item's index and whether it was already lost.
        self._unended: list[tuple[int, Turn, bool]] = []
        self._to_mark: list[int] = []  # the indexes of the items whose states are `may_need_mark`

    @property
    def has_stale(self) -> bool:
        """Whether a call is stale, or may be."""
        return len(self._states) <= len(self.items) or self._has_stale_below(-1)

    def follow(self, items: list[Item]) -> None:
        """Take a new list of items."""
        differences = itertools.compress(itertools.count(), map(operator.ne, self.items, items))
        self.forget_from(next(differences, min(len(items), len(self.items))))
        self.items = items

    def forget_from(self, index: int) -> None:
        """Call it when the item at this index has changed."""
        if index < len(self._states) - 1:
            del self._states[index + 1 :]
            self._unended = [each for each in self._unended if each[0] < index]
            self._to_mark = [each for each in self._to_mark if each < index]

    def state(self, count: int | None = None) -> State:
        """The state after the first `count` items, or after all."""
        count = len(self.items) if count is None else count
        self._notice_ended_turns()
        for index in range(len(self._states) - 1, count):
            item = self.items[index]
            for turn in _turns_of(item) if isinstance(item, Call) else ():
                if not turn.done:
                    self._unended.append((index, turn, turn.lost))
            self._states.append(state := self._states[index].after(item))
            self._to_mark += [index] if state.may_need_mark(item) else []
        return self._states[count]

    def items_with_states(self) -> Iterable[tuple[Item, State]]:
        """Each item, with the state after it."""
        self.state()
        return zip(self.items, self._states[1:], strict=True)

    def to_mark(self, kind: type[T]) -> list[tuple[T, State]]:
        """The saved replies, or those of the calls that are not simply the next turn of their session."""
        self.state()
        return [(item, self._states[at + 1]) for at in self._to_mark if isinstance(item := self.items[at], kind)]

    def _has_stale_below(self, index: int) -> bool:
        below = (each for each in self._to_mark if each > index)
        return any(self._states[each + 1].is_stale or not self._states[each + 1].is_certain for each in below)

    def _notice_ended_turns(self) -> None:
        unended: list[tuple[int, Turn, bool]] = []
        for index, turn, was_lost in self._unended:
            is_done, is_lost = turn.done, turn.lost
            # If it finished as on its last run, the stale calls below follow from it again.
            if is_lost != was_lost or (is_done and (is_lost or self._has_stale_below(index))):
                self.forget_from(index)
                break
            unended += [] if is_done else [(index, turn, was_lost)]
        self._unended = [each for each in unended if each[0] < len(self._states) - 1]


def _turns_of(call: Call) -> list[Turn]:
    """The turns whose ending changes what the call does."""
    inherited = [branch.conversation for branch in call.branches if branch.follows is None]
    inherited += [call.operation.conversation] if isinstance(call.operation, Load) else []
    turns = [call.turn, call.entry.depends_on if call.entry else None, *(each.last_turn for each in inherited)]
    return list(filter(None, turns))
