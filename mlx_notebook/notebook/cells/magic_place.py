"""Where a magic acts: at the end of its session, unless a `CellRun` gives it a place among the cells."""

from mlx_notebook.chat.log.conversation import Conversation
from mlx_notebook.chat.log.gaps import Gap
from mlx_notebook.chat.log.log import History
from mlx_notebook.chat.log.operations import Operation
from mlx_notebook.chat.log.place import Place
from mlx_notebook.chat.pending import PendingWork, Work
from mlx_notebook.chat.turn import Turn
from mlx_notebook.notebook.cells.cell import MagicCall
from mlx_notebook.notebook.cells.inputs.reads import Reads
from mlx_notebook.store.memory import Memory


class MagicPlace(Place[MagicCall]):
    """A magic in a terminal or in a user's thread acts here, as Python does."""

    def reading(self) -> Reads:
        """Begin to collect what the next call reads."""
        return Reads()

    def cell_memory(self) -> Memory:
        """What a sweep here remembers of its last runs."""
        return Memory()

    def forget_replies(self) -> None:
        """Reuse nothing of the cell's earlier runs."""

    def shown(self, history: History) -> Conversation:
        """The conversation that commands such as `history` and `save` report."""
        return history.conversation()

    def gaps(self, history: History) -> tuple[Gap, ...]:
        """The cells above whose turns are missing or out of date."""
        return ()

    def latest(self, history: History) -> Turn | None:
        """The last turn that was asked, committed or not."""
        return history.latest or history.conversation().last_turn

    @property
    def holds_commands(self) -> bool:
        """Whether an undo, reset or load acts here, and only for as long as its cell stays."""
        return False

    def has(self, history: History) -> bool:
        """Whether the session has been made by the time that the notebook gets here."""
        return True

    def will_make(self, history: History) -> None:
        """Note that a session is new, and is about to get its first call here."""

    def work_above(self, pending: PendingWork) -> list[Work]:
        return list(pending)

    def _new_call(self, history: History, operation: Operation, work: Work | None) -> MagicCall:
        return MagicCall(history, operation, work, history.log.running_cell)
