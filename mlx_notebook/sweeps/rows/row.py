"""One row of a sweep: its inputs, its reply and how that was graded."""

from dataclasses import dataclass, field
from typing import Any

from mlx_notebook.chat.log.conversation import Conversation
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.reply import Reply, options_of
from mlx_notebook.chat.turn import Turn
from mlx_notebook.protocol.errors import ChatError, FaultError
from mlx_notebook.protocol.events import Cancelled, Failed, Finished
from mlx_notebook.protocol.images import Image
from mlx_notebook.sweeps.inputs.grid import Combination


@dataclass(eq=False)
class SweepRow:
    index: int  # its place in the sweep
    inputs: Combination
    reply: Reply
    feed: Feed
    turn: Turn | None  # None if it could not be planned, or was loaded from a file
    prompt: str = ""  # the message as it was sent; empty if it could not be planned
    conversation: Conversation = field(default_factory=Conversation)  # what it continued, then its own turn
    # The rest is filled in when the row is graded.
    passed: bool | None = None  # stays None if it was not run, or with no check
    reason: str | None = None  # what the check said of its verdict
    scores: dict[str, float | None] = field(default_factory=dict)
    value: Any = None  # the reply's, if it has one
    error: ChatError | None = None
    rejected: bool = False  # whether its error is only that the schema rejected its reply
    grading_stopped: bool = False  # whether its check or a score needed a reply that was stopped
    checked_columns: set[Any] = field(default_factory=set)  # those that its check read
    _validated: Feed = field(default_factory=Feed, init=False)

    @property
    def raw_feed(self) -> Feed:
        """What the back end says of it. That is `feed` itself, unless the sweep is calibrated."""
        return self.turn.raw_feed if self.turn else self.feed

    @property
    def images(self) -> list[Image]:
        """Those of its own message."""
        return self.turn.messages[0].images if self.turn else []

    @property
    def other_model(self) -> str | None:
        """What a server answered with, if it had no model of the name that was asked."""
        return self.feed.ending.other_model if isinstance(self.feed.ending, Finished) else None

    @property
    def stopped(self) -> bool:
        return self.grading_stopped or isinstance(self.feed.ending, Cancelled)

    @property
    def met_fault(self) -> bool:
        """Whether its error is one that says nothing of the prompt."""
        return isinstance(self.error, FaultError) and self.passed is None

    @property
    def ran(self) -> bool:
        """Whether it counts towards pass rates and scores, once it has been graded."""
        return not (self.stopped or self.met_fault)

    @property
    def outcome(self) -> Feed:
        """What a later sweep's row waits for. It ends as `feed` does, but fails if the schema rejects the reply."""
        return self.feed if options_of(self.reply).schema is None else self._validated

    def end_validation(self) -> None:
        """Let the rows that follow it go on, once its reply has ended and `rejected` is known."""
        self._validated.push(Failed(self.error) if self.rejected and self.error else self.feed.wait())

    @property
    def cut_short(self) -> bool:
        """Whether a limit ended the reply. A stop string counts only where it interrupts a constraint."""
        ending = self.feed.ending
        if not isinstance(ending, Finished) or ending.cause == "end":
            return False
        return ending.cause != "stop" or options_of(self.reply).constrained
