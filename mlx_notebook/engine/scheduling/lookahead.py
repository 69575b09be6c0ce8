"""Computing a conversation's history as its next prompt will spell it, while the engine has nothing else to do.

A model may spell its reply in other tokens than the tokenizer does, and a template may leave its reasoning out. The
next prompt then parts from the stored one within the reply, and would have to compute the rest of that first.
"""

import logging
from collections import deque

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.store import KVStore
from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.scheduling import reuse
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel

logger = logging.getLogger(__name__)

# A request or an exit may have to wait for one pass, so it is about this long, or has this many tokens.
PASS_SECONDS, MIN_PASS_TOKENS = 0.05, 8


class Lookahead:
    """Its rows have no listener, and never reach their last token. Nothing of theirs is written to disk."""

    def __init__(self) -> None:
        self.rows: deque[Row] = deque()
        self.reserved_bytes = 0
        self._model: LoadedModel | None = None  # of the first row, while that has a cache

    def step(self, models: dict[ModelFiles, LoadedModel], store: KVStore, budget: int) -> bool:
        """Run one short pass. Returns False if no row is left."""
        if self.rows:
            row = self.rows[0]
            try:
                has_more = row.files in models and self._advance(row, models[row.files], store, budget)
            except Exception:
                logger.info("A history could not be computed ahead", exc_info=True)
                has_more, self._model = False, None
            if not has_more:
                self.give_way(store)
                self.rows.popleft()
        return bool(self.rows)

    def give_way(self, store: KVStore) -> None:
        """Store what has been computed, and hold no memory. A later step goes on from there."""
        if self.rows and self._model:
            reuse.publish(self.rows[0], self._model, store)
        self._release()

    def drop(self, files: ModelFiles) -> None:
        if self.rows and self.rows[0].files is files:
            self._release()
        self.rows = deque(row for row in self.rows if row.files is not files)

    def _release(self) -> None:
        if self.rows:
            self.rows[0].release()
        self._model, self.reserved_bytes = None, 0

    def _advance(self, row: Row, model: LoadedModel, store: KVStore, budget: int) -> bool:
        goal = len(row.tokens) - 1
        if not row.cache:
            match, needed = reuse.look_up(row, model, store), model.runner.cache_bytes(goal)
            # The budget and free memory must hold both the row and what the store keeps of it.
            if match.usable == goal or 2 * needed > min(budget, device().free_bytes()):
                return False
            if row.has_image_after(match.usable):
                return False  # A request would have to wait for the whole image.
            reuse.begin(row, model, store, match)
            self._model, self.reserved_bytes = model, needed
            store.resize(budget - needed)
        count = max(int(PASS_SECONDS / (model.seconds_for(1) or 1)), MIN_PASS_TOKENS)
        model.prefill(row, row.tokens[row.fed : min(row.fed + count, goal)])
        return row.fed < goal
