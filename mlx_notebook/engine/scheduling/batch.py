"""Rows of one model and of similar length, decoded together."""

import mlx.core as mx

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.runners.mlx_lm import batch_cache as merging
from mlx_notebook.engine.runners.mlx_lm.layer_caches import Cache, evaluate, layers
from mlx_notebook.engine.runners.mlx_lm.runner import Model

# Every row is padded to the longest, so rows share a batch only while that stays cheap.
FREE_PADDING = 512


class Batch:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.rows: list[Row] = []
        self._cache: Cache = []  # one row's own cache, or the merged cache of several
        self._joining: list[Row] = []
        self._shared = 0  # first tokens that the merged cache holds once for all rows

    @property
    def members(self) -> list[Row]:
        return self.rows + self._joining

    def reserved_bytes(self, *newcomers: Row) -> int:
        rows = [*self.members, *newcomers]
        longest, cache_bytes = max((len(row.tokens) for row in rows), default=0), self.model.cache_bytes
        return len(rows) * cache_bytes(longest) - (len(rows) - 1) * (cache_bytes(self._shared) - cache_bytes(0))

    def suits(self, row: Row) -> bool:
        if row.job.source is not self.model.source or not self.model.batches:
            return False
        lengths = [len(member.tokens) for member in (*self.members, row)]
        return max(lengths) <= 2 * min(lengths) + FREE_PADDING and self._keeps_its_prefix_with(row)

    def _keeps_its_prefix_with(self, row: Row) -> bool:
        """A pass of its own costs a stranger less than a copy of the prefix for every row would."""
        first, last = self.members[0], self.members[-1]
        if (shared := merging.shared_length(self.model, [first, row])) or self._shared:
            return shared >= self._shared
        if row.background and not first.background:  # the rest of its wave follows it
            return not merging.shared_length(self.model, [row, row])
        return first is last or not merging.shared_length(self.model, [first, last])

    def add(self, row: Row) -> None:
        """It joins at the next `merge`, as each merge copies the whole cache."""
        self._joining.append(row)

    def merge(self) -> None:
        if not self._joining:
            return
        caches = [row.cache for row in self._joining if row.cache]
        if len(self.rows) == 1:
            caches.insert(0, self._cache)
        if len(self.rows) > 1:
            for layer, more in zip(self._cache, merging.merge(caches, self._shared), strict=True):
                layer.extend(more)
        else:
            self._shared = merging.shared_length(self.model, self.members)
            self._cache = caches[0] if len(caches) == 1 else merging.merge(caches, self._shared)
        for row in self._joining:
            row.cache = None
        self.rows, self._joining = self.members, []

    def remove(self, leaving: list[Row]) -> None:
        """Hand these rows their own caches back."""
        staying = [index for index, row in enumerate(self.rows) if row not in leaving]
        for row in leaving:
            row.cache = self._cache if len(self.rows) == 1 else self._extract(self.rows.index(row))
        if len(staying) > 1:
            for layer in self._cache:
                layer.filter(staying)
        else:
            self._cache, self._shared = self._extract(staying[0]) if staying else [], 0
        evaluate(self._cache)  # or it would hold on to the wider cache that it was cut from
        self.rows = [self.rows[index] for index in staying]  # last, so that a failure above reaches every row

    def decode(self, drafts: bool) -> None:
        if drafts and self.model.trims and len(self.rows) == 1 and self._decode_draft(self.rows[0]):
            return
        if self.rows[0].ending:
            return
        logits = self.model.forward(mx.stack([row.next_input() for row in self.rows])[:, None], self._cache)
        # The device works on this pass while the tokens of the last one are read and reported.
        # A batch's offsets are arrays, which would pile up unevaluated in a layer that never reads them.
        mx.async_eval(logits, [getattr(layer, "offset", None) for layer in layers(self._cache)])
        for index, row in enumerate(self.rows):
            row.fed += 1
            row.settle()
            row.draw(logits[index, -1])
        for row in self.rows:
            if row.generated + 1 in (1, row.job.limit):
                row.settle()  # a first token should not wait for another pass, and a last one needs none

    def _decode_draft(self, row: Row) -> bool:
        """Check several guessed tokens in one pass. False if there is no guess worth one."""
        drafter, reply_start = row.drafter, len(row.job.prompt)
        drafter.follow(row.tokens[reply_start + drafter.followed :])
        if not drafter.confident:
            return False
        row.settle()
        drafter.follow(row.tokens[reply_start + drafter.followed :])
        draft = drafter.propose(row.job.limit - row.generated - 1)
        if row.ending or not draft:
            return False
        logits = self.model.forward(mx.array([[row.tokens[-1], *draft]]), self._cache)[0]
        accepted = 0
        while True:
            row.draw(logits[accepted])
            row.settle()
            if row.ending or accepted == len(draft) or row.tokens[-1] != draft[accepted]:
                break
            accepted += 1
        row.fed += accepted + 1
        for layer in self._cache:
            layer.trim(len(draft) - accepted)
        drafter.learn(len(draft), accepted)
        return True

    def _extract(self, index: int) -> Cache:
        return [layer.extract(index) for layer in self._cache]
