"""What the scheduler needs of a runner. Every method is called on the engine's thread."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx

from mlx_notebook.engine.decoding.logits import Logits
from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.row_cache import Arrays, RowCache, Snapshot
from mlx_notebook.protocol.backend import ModelStatus

MAX_SPAN = 2048  # the most tokens that the scheduler puts in one span
MAX_GROUPED_TOKENS = 64  # A prompt with more tokens left than this makes good use of a pass of its own.


@dataclass(slots=True)
class Span:
    """The tokens that one pass adds to one row's cache."""

    row: Row
    tokens: list[int]
    logit_count: int = 0  # how many of its last tokens need logits
    # In place of `tokens`, one token that the device may still be choosing, which lets a pass be queued without a
    # wait. A runner that returns host logits is never given one.
    pending: mx.array | None = None

    @property
    def length(self) -> int:
        return len(self.tokens) if self.pending is None else 1


class BatchCache(Protocol):
    """The KV of rows that decode in the same passes. After any error, none of their caches can be trusted."""

    @property
    def rows(self) -> list[Row]:
        """Its rows, in the order in which they joined."""

    def suits(self, members: list[Row], row: Row) -> bool:
        """Whether `row` should decode with `members`, who are its rows and those about to join."""

    def reserved_bytes(self, members: list[Row]) -> int:
        """The most that it would hold with these rows, at their present lengths."""

    def add(self, joining: list[Row]) -> None: ...

    def remove(self, leaving: list[Row]) -> None:
        """Take rows out, after which each one's cache can be stored."""


class Runner(Protocol):
    """One loaded model. It changes rows' caches, and nothing else about a row."""

    name: str  # part of the store's key, since one runner cannot read another's KV
    status: ModelStatus
    notices: list[str]  # why replies will be slow or may be wrong, for the user
    vocabulary_size: int
    trims: bool  # whether a cache can go back to any earlier token; if not, the scheduler stores checkpoints

    def new_cache(self) -> RowCache: ...

    def from_arrays(self, arrays: Arrays) -> Snapshot:
        """Rebuild the block or state whose `to_arrays` gave these, perhaps in another process. They are read-only."""

    def cache_bytes(self, tokens: int) -> int:
        """The most that one row's cache holds at this length."""

    def uncopied_bytes(self, tokens: int) -> int:
        """How much of a stored prefix of this length a row uses where it lies, with no copy of its own."""

    def shared_bytes(self, rows: list[Row]) -> int:
        """By how much the sum of these rows' `cache_bytes` overcounts, because they hold the same memory."""

    def new_batch(self) -> BatchCache: ...

    def prefill_group(self, first: Row, others: list[Row], room: int) -> list[Row]:
        """Rows, `first` among them, whose prompts are best finished in one pass of at most `room` tokens.

        The result is empty if `first` should have a pass of its own.
        """

    def forward(self, spans: list[Span]) -> Sequence[Logits]:
        """Run one pass, and return for each span its float32 logits, shaped (logit_count, vocabulary).

        The spans are one row's, or a prefill group's, or one token for each row of a batch in the batch's order.
        A pass that returns device logits may still be running. One that needs no logits has finished, and its result
        is not read. Host logits are only read, and only before the runner is next called, so it may reuse their memory.
        """

    def forward_branches(self, row: Row, branches: list[list[int]]) -> Sequence[Logits]:
        """Run several continuations of a row that is in no batch, and leave its cache as it was.

        Returns for each branch the logits after each of its tokens, shaped (position, vocabulary), on the same
        terms as `forward`. The branches share a pass if the model allows it.
        """

    def branch_bytes(self, shared: int, own: int) -> int:
        """The most that each branch of `own` tokens holds during that pass, after a row of `shared` tokens."""
