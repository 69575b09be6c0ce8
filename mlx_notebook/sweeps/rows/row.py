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
from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.scores import softmax
from mlx_notebook.sweeps.inputs.grid import Combination

RESULT_COLUMNS = ("reply", "value", "passed", "error", "seed", "finish_reason")


@dataclass(eq=False)
class SweepRow:
    index: int  # its place in the sweep
    inputs: Combination
    reply: Reply
    feed: Feed
    turn: Turn | None = None  # None if it could not be made, or was read from a store or a file
    question: Message | None = None  # None if it could not be made
    conversation: Conversation = field(default_factory=Conversation)  # what it continued, then its own turn
    asked_with: dict[str, Any] = field(default_factory=dict)  # its model and system prompt, which may be defaults
    examples: list[str] = field(default_factory=list)  # each one's message and then its answer, in the order sent
    has_nearest: bool = False  # whether those were chosen for it
    copied_answer: str | None = None  # the commonest answer of its nearest examples
    weight: float = 1  # about how much memory it takes, as a multiple of a small row's
    # The rest is filled in when the row is graded.
    passed: bool | None = None  # stays None if it was not run, or with no check
    passed_uncalibrated: bool | None = None  # None unless it is calibrated
    reason: str | None = None  # what the check said of its verdict
    scores: dict[str, float | None] = field(default_factory=dict)
    value: Any = None  # the reply's, if it has one
    error: ChatError | None = None
    rejected: bool = False  # whether its error is only that the schema rejected its reply
    grading_stopped: bool = False  # whether its check or a score needed a reply that was stopped
    checked_columns: set[Any] = field(default_factory=set)  # those that its check read
    _validated: Feed | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._validated = None if options_of(self.reply).schema is None else Feed()

    @property
    def raw_feed(self) -> Feed:
        """What the back end says of it. That is `feed` itself, unless it is calibrated."""
        return self.turn.raw_feed if self.turn else self.feed

    @property
    def prompt(self) -> str:
        """The message as it was sent."""
        return self.question.shown if self.question else ""

    @property
    def result(self) -> str:
        """One of the ledger's `RESULTS`, once it has been graded."""
        if self.error:
            return "not run" if self.met_fault else "error"
        if self.stopped:
            return "stopped"
        if self.passed is not None:
            return "pass" if self.passed else "fail"
        return "cut short" if self.cut_short else "done"

    @property
    def example_pairs(self) -> list[tuple[str, str]]:
        return list(zip(self.examples[::2], self.examples[1::2], strict=False))

    @property
    def confidence(self) -> float | None:
        """With `among`, its answer's share of the probability."""
        ending = self.feed.ending
        return max(softmax(ending.scores)) if isinstance(ending, Finished) and ending.scores else None

    @property
    def images(self) -> list[Image]:
        """Those of its own message."""
        return self.question.images if self.question else []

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
    def outcome(self) -> Feed:
        """What a later sweep's row waits for. It ends as `feed` does, but fails if the schema rejects the reply."""
        return self._validated or self.feed

    def end_validation(self) -> None:
        """Let the rows that follow it go on, once its reply has ended and `rejected` is known."""
        if self._validated:
            self._validated.push(Failed(self.error) if self.rejected and self.error else self.feed.wait())

    @property
    def cut_short(self) -> bool:
        """Whether a limit ended the reply. A stop string counts only where it interrupts a constraint."""
        ending = self.feed.ending
        if not isinstance(ending, Finished) or ending.cause in ("end", "calls"):
            return False
        return ending.cause != "stop" or options_of(self.reply).constrained


def model_and_system(turn: Turn) -> dict[str, Any]:
    """A row's `asked_with`."""
    model = turn.model
    return {
        "model": model.name,
        "revision": model.revision,
        "adapter_path": model.adapter_path,
        "system": turn.system or "",
        "base_url": model.base_url,
        "api_key_env": model.api_key_env,
    }
