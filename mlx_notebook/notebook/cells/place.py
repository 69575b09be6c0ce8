"""Where a magic acts on a conversation: at the end, unless a `CellRun` gives it a place among the cells."""

from collections.abc import Mapping
from typing import Any

from mlx_notebook.chat.log.context import Context, Entry
from mlx_notebook.chat.log.history import History
from mlx_notebook.chat.pending import PendingWork, Work
from mlx_notebook.chat.turn import Turn
from mlx_notebook.notebook.cells.cell import Branch, Call
from mlx_notebook.notebook.cells.conversation import Gap
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message
from mlx_notebook.sweeps.running.run import SweepRun

Messages = tuple[Message, ...]
Given = Mapping[str, Any]


class Place:
    """The end of each conversation. A magic in a terminal or in a user's thread acts here, as Python does."""

    def context(self, history: History) -> Context:
        """The conversation that a question asked here would continue."""
        return history.context()

    def shown(self, history: History) -> Context:
        """The conversation that commands such as `history` and `save` report."""
        return history.context()

    def gaps(self, history: History) -> list[Gap]:
        """The cells above whose turns are missing or out of date."""
        return []

    def latest(self, history: History) -> Turn | None:
        """The last turn that was asked, committed or not."""
        return history.latest or history.context().last_turn

    def has(self, history: History) -> bool:
        """Whether the session has been made by the time that the notebook gets here."""
        return True

    def will_make(self, history: History) -> None:
        """Note that a session is new, and is about to get its first call here."""

    def work_above(self, pending: PendingWork) -> list[Work]:
        return list(pending)

    def ask(self, history: History, fork: Branch | None, messages: Messages, given: Given) -> tuple[Call, Turn]:
        with history.runtime.history_lock:
            turn = basis_of(history.context(), fork).plan_turn(history.runtime, messages, given, history.name)
            history.start(turn)
            if fork:
                history.replace(fork.context)
            history.append(Entry.of_turn(turn))
        return Call(history, work=turn), turn

    def add(self, history: History, fork: Branch | None, message: Message, settings: Given) -> Call:
        with history.runtime.history_lock:
            if fork:
                history.replace(basis_of(history.context(), fork))
            history.add(message, settings)
        return Call(history)

    def ask_once(self, history: History, branch: Branch, messages: Messages, given: Given) -> tuple[Call, Turn]:
        turn = branch.context.plan_turn(history.runtime, messages, given, history.name)
        history.start(turn)
        return Call(history, work=turn), turn

    def sweep(self, history: History, branches: tuple[Branch, ...], run: SweepRun) -> Call:
        run.start(history)
        return Call(history, work=run)

    def undo(self, history: History, count: int) -> None:
        history.undo(count)

    def reset(self, history: History) -> None:
        history.reset()

    def load(self, history: History, context: Context) -> None:
        history.replace(context)


def basis_of(context: Context, fork: Branch | None) -> Context:
    """What a cell continues, given its session so far. Raises ChatError if --from would drop that session's turns."""
    if fork and context.turn_count:
        name = context.session
        raise ChatError(
            f"{name} already has turns, which --from would drop. Name a new session, or run `%chat reset {name}` first."
        )
    return Context(fork.context.base, fork.context.entries, context.session) if fork else context
