"""A model whose weights are in memory: its runner, its key in the store, and how fast it runs."""

import time
import uuid
from pathlib import Path

from mlx_notebook.engine.decoding.draft_credit import DraftCredit
from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.identity import WeightsId
from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.protocol import MAX_SPAN, Span
from mlx_notebook.engine.runners.selection import load_runner
from mlx_notebook.filesystem.model_folders import signature
from mlx_notebook.protocol.request import ModelSpec

MIN_PREFILL_TOKENS = 64


class LoadedModel:
    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        before = _sizes_and_dates(files.folder)
        self.runner = load_runner(files)
        # If the files changed after they were hashed, we cannot say which weights these are, so they share with none.
        are_known = not files.have_changed() and _sizes_and_dates(files.folder) == before
        content = files.content_id if are_known else uuid.uuid4().hex
        self.weights = WeightsId(content, self.runner.status.precision, self.runner.name)
        # This names the weights on disk, and is empty if they are unknown. A Hub commit is not enough there, since
        # people edit a downloaded config between two kernels.
        self.disk_key = repr((self.weights, device().name, before if files.revision else None)) if are_known else ""
        files.needs_checkpoints = not self.runner.trims
        self.draft_credit = DraftCredit()
        self._prefill_rate = 0.0  # tokens a second

    def prefill(self, row: Row, tokens: list[int]) -> None:
        """Add a chunk of a prompt to the row's cache, and time it for `chunk_size`."""
        began = time.perf_counter()
        self.runner.forward([Span(row, tokens)])
        if len(tokens) >= MIN_PREFILL_TOKENS:
            self._prefill_rate = len(tokens) / (time.perf_counter() - began)

    def seconds_for(self, tokens: int) -> float:
        """About how long these many prompt tokens take, or 0 if no pass has been timed yet."""
        return tokens / self._prefill_rate if self._prefill_rate else 0.0

    def chunk_size(self, seconds: float) -> int:
        """About as many prompt tokens as take this long. It is a power of two, so that array shapes repeat."""
        size = MIN_PREFILL_TOKENS
        while size < MAX_SPAN and 2 * size <= self._prefill_rate * seconds:
            size *= 2
        return size


def _sizes_and_dates(folder: Path) -> list[tuple[int, int]]:
    return [(size, date) for _, size, date in signature(ModelSpec(str(folder)))]
