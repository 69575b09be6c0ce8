"""Asking, adding, undoing and resetting at one place in a log."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from mlx_notebook.chat.log.conversation import Conversation, Entry, Settings
from mlx_notebook.chat.log.log import History
from mlx_notebook.chat.log.operations import Add, Branch, Call, Load, Operation, Read, Reset, Undo
from mlx_notebook.chat.pending import Work
from mlx_notebook.chat.turn import Turn
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message
from mlx_notebook.store.store import Store

Messages = tuple[Message, ...]
C = TypeVar("C", bound=Call)


class Place(ABC, Generic[C]):
    """The end of each session, unless a subclass stands somewhere else."""

    def conversation(self, history: History) -> Conversation:
        """The conversation that a question asked here would continue."""
        return history.conversation()

    def ask(self, history: History, messages: Messages, given: Settings, fork: Branch | None = None) -> tuple[C, Turn]:
        with history.runtime.history_lock:
            basis = self._basis(history, fork)
            turn = basis.plan_turn(history.runtime, messages, given, history.name, self.memory())
            return self._record(history, Add(Entry.of_turn(turn), basis, fork), turn), turn

    def ask_once(self, history: History, messages: Messages, given: Settings, branch: Branch) -> tuple[C, Turn]:
        with history.runtime.history_lock:
            turn = branch.conversation.plan_turn(history.runtime, messages, given, history.name, self.memory())
            return self._record(history, Read((branch,)), turn), turn

    def add(self, history: History, message: Message, settings: Settings, fork: Branch | None = None) -> C:
        with history.runtime.history_lock:
            depends_on = self._turn_depended_on(self._basis(history, fork))
            return self._record(history, Add(Entry.written(message, settings, depends_on), None, fork))

    def sweep(self, history: History, branches: tuple[Branch, ...], run: Work) -> C:
        with history.runtime.history_lock:
            return self._record(history, Read(branches), run)

    def apply(self, history: History, operation: Undo | Reset | Load) -> None:
        with history.runtime.history_lock:
            self._record(history, operation)

    def memory(self) -> Store | None:
        """The replies of earlier runs that a turn may reuse here."""
        return None

    @abstractmethod
    def _new_call(self, history: History, operation: Operation, work: Work | None) -> C: ...

    def _record(self, history: History, operation: Operation, work: Work | None = None) -> C:
        """Start the work, and put the operation in the log."""
        if work:
            history.start(work)
        history.log.append(history, call := self._new_call(history, operation, work))
        return call

    def _turn_depended_on(self, basis: Conversation) -> Turn | None:
        """The turn whose loss takes a written message along."""
        return basis.pending

    def _basis(self, history: History, fork: Branch | None) -> Conversation:
        """What a new entry continues. Raises ChatError if a fork would drop the session's own turns."""
        conversation, name = self.conversation(history), history.name
        if fork and conversation.turn_count:
            raise ChatError(
                f"{name} already has turns, which --from would drop. "
                f"Name a new session, or run `%chat reset {name}` first."
            )
        return fork.conversation if fork else conversation


class _End(Place[Call]):
    def _new_call(self, history: History, operation: Operation, work: Work | None) -> Call:
        return Call(history, operation, work, history.log.running_cell)


END = _End()  # where Python's calls act
