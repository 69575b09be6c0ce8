"""Rows of one model that are decoded together, one pass for each token."""

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.runners.protocol import Span
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel


class Batch:
    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self.cache = model.runner.new_batch()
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
        return row.files is self.model.files and self.cache.suits(self.members, row)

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
        results = runner.forward([_next_span(row) for row in rows])
        # The device works on this pass while the previous pass's tokens are read and reported.
        for row in rows:
            row.settle()
        Row.draw(rows, [logits[0] for logits in results])
        for row in rows:
            # A reply's first token should not wait for another pass, and its last one needs no other pass.
            if row.generated + 1 in (1, row.prepared.limit):
                row.settle()

    def _decode_draft(self, row: Row) -> bool:
        """Check several guessed tokens in one pass. Returns False if there is no guess that is worth a pass."""
        drafter, reply_start = row.drafter, len(row.prepared.prompt)
        drafter.follow(row.tokens[reply_start + drafter.followed :])
        # Settling gives up running a pass ahead, so it waits until a draft is likely.
        if not drafter.confident:
            return False
        row.settle()
        drafter.follow(row.tokens[reply_start + drafter.followed :])
        draft = drafter.propose(row.prepared.limit - row.generated - 1)
        if row.ending or not draft or row.cache is None:
            return False
        (logits,) = self.model.runner.forward([Span(row, [row.tokens[-1], *draft], logit_count=len(draft) + 1)])
        accepted = 0
        while True:
            Row.draw([row], [logits[accepted]])
            row.settle()
            if row.ending or accepted == len(draft) or row.tokens[-1] != draft[accepted]:
                break
            accepted += 1
        row.cache.trim(len(draft) - accepted)
        drafter.learn(len(draft), accepted)
        return True


def _next_span(row: Row) -> Span:
    pending = row.pending_input()
    return Span(row, row.tokens[-1:] if pending is None else [], logit_count=1, pending=pending)
