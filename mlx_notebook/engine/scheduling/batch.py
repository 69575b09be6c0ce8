"""Rows of one model that are decoded together, one pass for each token."""

from collections.abc import Callable

import mlx.core as mx

from mlx_notebook.engine.decoding.logits import to_host
from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.runners.protocol import Span
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel


class Batch:
    def __init__(self, model: LoadedModel, clock: Callable[[], float]) -> None:
        self.model = model
        self.cache = model.runner.new_batch()
        self.is_in_flight = False  # whether the device may still be running its last pass
        self._clock = clock
        self._joining: list[Row] = []

    @property
    def rows(self) -> list[Row]:
        """The rows that are decoding."""
        return self.cache.rows

    @property
    def members(self) -> list[Row]:
        """The rows that are decoding, and those that are about to."""
        return self.rows + self._joining

    def reserved_bytes(self, *newcomers: Row) -> int:
        return self.cache.reserved_bytes([*self.members, *newcomers])

    def suits(self, row: Row) -> bool:
        return row.can_share_a_pass(self.members[0]) and self.cache.suits(self.members, row)

    def add(self, row: Row) -> None:
        """The row starts decoding after the next `seat_newcomers`."""
        self._joining.append(row)

    def seat_newcomers(self) -> None:
        """Hand the runner all of a step's new rows at once, since changing a batch may be costly."""
        if self._joining:
            self.cache.add(self._joining)
            self._joining = []

    def remove(self, leaving: list[Row]) -> None:
        self.cache.remove(leaving)

    def decode(self, drafts: bool) -> None:
        """Run one pass: a token for each row, or a draft of several for a row that is alone."""
        rows, runner = self.rows, self.model.runner
        if drafts and runner.trims and len(rows) == 1 and self._decode_draft(rows[0]):
            return
        if rows[0].ending:
            return
        began, generated = self._clock(), rows[0].generated
        results = runner.forward([_next_span(row) for row in rows])
        self.is_in_flight = isinstance(results[0], mx.array)
        # The device works on this pass while the previous pass's tokens are read and reported.
        for row in rows:
            row.settle()
        Row.draw(rows, [logits[0] for logits in results])
        for row in rows:
            # A reply's first token should not wait for another pass, and its last one needs no other pass.
            if row.generated + 1 in (1, row.prepared.limit):
                row.settle()
        # A pass that gave no token was only queued, so its time says nothing.
        if len(rows) == 1 and rows[0].generated > generated:
            self.model.draft_credit.count_plain_pass(self._clock() - began)

    def _decode_draft(self, row: Row) -> bool:
        """Check several guessed tokens in one pass. Returns False if there is no guess that is worth a pass."""
        drafter, reply_start = row.drafter, len(row.prepared.prompt)
        drafter.follow(row.tokens[reply_start + drafter.followed :])
        # Settling gives up running a pass ahead, so it waits until a draft is likely.
        if not (drafter.confident and self.model.draft_credit.allows_a_draft):
            return False
        row.settle()
        drafter.follow(row.tokens[reply_start + drafter.followed :])
        draft = drafter.propose(row.prepared.limit - row.generated - 1)
        if row.ending or not draft or row.cache is None:
            return False
        began = self._clock()
        (logits,) = self.model.runner.forward([Span(row, [row.tokens[-1], *draft], logit_count=len(draft) + 1)])
        # Each token depends on the one before it, so choosing them on the device would mean a wait for each.
        vectors, accepted = to_host(logits), 0
        while True:
            Row.draw([row], [vectors[accepted]])
            if row.ending or accepted == len(draft) or row.tokens[-1] != draft[accepted]:
                break
            accepted += 1
        row.cache.trim(len(draft) - accepted)
        drafter.learn(len(draft), accepted)
        self.model.draft_credit.count_draft(self._clock() - began, accepted + 1)
        return True


def _next_span(row: Row) -> Span:
    pending = row.pending_input()
    return Span(row, row.tokens[-1:] if pending is None else [], logit_count=1, pending=pending)
