"""The `BatchCache` of the mlx-lm runner: rows of similar length in one padded cache."""

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.runners.mlx_lm import merging
from mlx_notebook.engine.runners.mlx_lm.cache_traits import CacheTraits
from mlx_notebook.engine.runners.mlx_lm.layer_caches import LayerCaches, evaluate
from mlx_notebook.engine.runners.mlx_lm.row_cache import cache_of

# Every row is padded to the longest, so the longest may have at most twice the shortest's tokens, and this many more.
FREE_PADDING = 512


class PaddedBatch:
    """A row that is alone keeps its own cache, which is faster than a merged one and can be trimmed."""

    def __init__(self, traits: CacheTraits) -> None:
        self.rows: list[Row] = []
        self.shared = 0  # the leading tokens that the merged cache holds once for all rows
        self._traits = traits

    def suits(self, members: list[Row], row: Row) -> bool:
        if not self._traits.batches:
            return False
        lengths = [len(member.tokens) for member in (*members, row)]
        return max(lengths) <= 2 * min(lengths) + FREE_PADDING and self._keeps_its_prefix(members, row)

    def reserved_bytes(self, members: list[Row]) -> int:
        longest = max((len(row.tokens) for row in members), default=0)
        # Until its first rows have been merged, it goes by the prefix that the first and the latest have in common.
        shared = self.shared if len(self.rows) > 1 else self._shared_length(members[:1] + members[1:][-1:])
        return len(members) * self._traits.row_bytes(longest) - (len(members) - 1) * self._traits.token_bytes(shared)

    def add(self, joining: list[Row]) -> None:
        rows = self.rows + joining
        if len(self.rows) > 1:
            merged = cache_of(self.rows[0]).layers
            for layer, more in zip(merged, merging.merge(joining, self.shared), strict=True):
                layer.extend(more)
            _give(joining, merged)
        elif len(rows) > 1:
            self.shared = self._shared_length(rows)
            _give(rows, merging.merge(rows, self.shared))
        self.rows = rows

    def remove(self, leaving: list[Row]) -> None:
        staying = [row for row in self.rows if row not in leaving]
        if len(self.rows) > 1:
            merged = cache_of(self.rows[0]).layers
            for row in leaving if len(staying) > 1 else self.rows:
                _give([row], merging.extract(merged, self.rows.index(row)))
            if len(staying) > 1:
                kept = [self.rows.index(row) for row in staying]
                for layer in merged:
                    layer.filter(kept)
            else:
                self.shared = 0
        if staying:
            # Until it is evaluated, the narrower cache keeps the wider one alive.
            evaluate(cache_of(staying[0]).layers)
        # This comes last so that, after a failure above, the scheduler still finds every row that it must end.
        self.rows = staying

    def _keeps_its_prefix(self, members: list[Row], row: Row) -> bool:
        """Whether a shared prefix, on either side, would still be held once if `row` joined.

        A separate pass for a row that lacks the prefix costs less than a copy of the prefix for every other row.
        """
        first, last = members[0], members[-1]
        if (shared := self._shared_length([first, row])) or self.shared:
            return shared >= self.shared
        if row.background and not first.background:
            # The rest of its sweep will follow, so it starts a new batch if it is long enough to share a prefix.
            return not self._shared_length([row, row])
        return first is last or not self._shared_length([first, last])

    def _shared_length(self, rows: list[Row]) -> int:
        return merging.shared_length(rows) if self._traits.is_plain else 0


def _give(rows: list[Row], layers: LayerCaches) -> None:
    for row in rows:
        cache_of(row).layers, cache_of(row).borrowed = layers, {}
