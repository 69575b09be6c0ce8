"""A model whose weights are in memory: its runner, its key in the store, and how fast it runs."""

import time
import uuid

from mlx_notebook.engine.decoding.draft_credit import DraftCredit
from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.identity import WeightsId
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.protocol import MAX_SPAN, Span
from mlx_notebook.engine.runners.selection import load_runner

MIN_CHUNK = 64


class LoadedModel:
    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.runner = load_runner(files)
        # If the files changed after they were hashed, we cannot say which weights these are, so they share with none.
        content = uuid.uuid4().hex if files.have_changed() else files.content_id
        self.weights = WeightsId(content, self.runner.status.precision, self.runner.name)
        files.needs_checkpoints = not self.runner.trims
        self.draft_credit = DraftCredit()
        self._prefill_rate = 0.0  # tokens a second

    def prefill(self, row: Row, tokens: list[int]) -> None:
        """Add a chunk of a prompt to the row's cache, and time it for `chunk_size`."""
        began = time.perf_counter()
        self.runner.forward([Span(row, tokens)])
        if len(tokens) >= MIN_CHUNK:
            self._prefill_rate = len(tokens) / (time.perf_counter() - began)

    def chunk_size(self, seconds: float) -> int:
        """About as many prompt tokens as take this long. It is a power of two, so that array shapes repeat."""
        size = MIN_CHUNK
        while size < MAX_SPAN and 2 * size <= self._prefill_rate * seconds:
            size *= 2
        return size
