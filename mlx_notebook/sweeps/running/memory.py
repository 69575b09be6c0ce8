"""The finished rows of earlier runs, so that running a sweep again computes only what is new."""

from collections import OrderedDict
from collections.abc import Hashable

from mlx_notebook.chat.turn import Turn
from mlx_notebook.filesystem.model_folders import Signature
from mlx_notebook.interrupts import StateLock

# Rows are kept beyond those of the latest run, so that trying a few rows, or taking back an edit, loses nothing.
SPARE_ROWS = 2_000


class RowMemory:
    """Belongs to one cell, or to the sweeps that Python runs on one session. Any thread may use it."""

    def __init__(self) -> None:
        self._turns: OrderedDict[Hashable, Turn] = OrderedDict()  # least recently used first
        self._lock = StateLock()

    def copy(self) -> "RowMemory":
        copy = RowMemory()
        with self._lock:
            copy._turns = self._turns.copy()
        return copy

    def find(self, turn: Turn, files: Signature) -> Turn | None:
        """A finished turn that asked the same of the same files. `Turn.repeats` decides whether it still stands."""
        with self._lock:
            return self._turns.get(_key(turn, files)) if self._turns else None

    def keep(self, turn: Turn, files: Signature) -> None:
        key = _key(turn, files)
        with self._lock:
            self._turns[key] = turn
            self._turns.move_to_end(key)

    def trim(self, rows: int) -> None:
        """Forget all but the last run, which had this many rows, and some to spare."""
        with self._lock:
            while len(self._turns) > rows + SPARE_ROWS:
                self._turns.popitem(last=False)


def _key(turn: Turn, files: Signature) -> Hashable:
    # Options hold a dict, so they cannot be hashed as they are.
    return turn.model, files, repr(turn.options), turn.tools, *turn.past.messages(turn.system), *turn.messages
