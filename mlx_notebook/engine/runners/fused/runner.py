"""The `Runner` that calls the native pass. Any rows can share a pass, and no result depends on which do."""

from typing import cast

import numpy as np

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.row_cache import Arrays
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.building.lazy_network import load_lazily
from mlx_notebook.engine.runners.cpu.kernels import Kernels
from mlx_notebook.engine.runners.fused import packing, structs, support
from mlx_notebook.engine.runners.fused.network import CacheSpan
from mlx_notebook.engine.runners.fused.pages import PagedBlock, PagedCache, PageShape
from mlx_notebook.engine.runners.protocol import MAX_GROUPED_TOKENS, Span
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.backend import ModelStatus


class FusedRunner:
    name = "fused"
    trims = True

    def __init__(self, files: ModelFiles, kernels: Kernels) -> None:
        """Raises UnsupportedError, having read no weights, if the model has anything that is not implemented."""
        if files.adapter:
            raise support.UnsupportedError("adapters")
        support.check_family(files.config)
        source = load_lazily(files)
        support.check_settings(files.meaning, source)
        precision = packing.precision(source)
        self._network = packing.pack(structs.declare(kernels.library), source)
        self.notices: list[str] = []
        self.vocabulary_size = self._network.vocabulary_size
        reason = f"it implements this model; {kernels.form} on {plural(kernels.threads, 'thread')}"
        weight_bytes = self._network.weight_bytes
        self.status = ModelStatus(files.spec.name, weight_bytes, precision, True, "trimming", self.name, reason)

    def new_cache(self) -> PagedCache:
        return PagedCache(self._network.page_shape)

    def from_arrays(self, arrays: Arrays) -> PagedBlock:
        return PagedBlock.from_arrays(arrays, self._network.page_shape)

    def cache_bytes(self, tokens: int) -> int:
        return self._network.page_shape.bytes_for(tokens)

    def uncopied_bytes(self, tokens: int) -> int:
        return self.cache_bytes(tokens - tokens % structs.PAGE_TOKENS)

    def shared_bytes(self, rows: list[Row]) -> int:
        return _shared_bytes(rows, self._network.page_shape)

    def new_batch(self) -> "PagedBatch":
        return PagedBatch(self._network.page_shape)

    def prefill_group(self, first: Row, others: list[Row], room: int) -> list[Row]:
        if first.unfed > MAX_GROUPED_TOKENS:
            return []
        chosen, room = [first], room - first.unfed
        for row in others:
            if row.unfed <= min(MAX_GROUPED_TOKENS, room):
                chosen.append(row)
                room -= row.unfed
        return chosen if len(chosen) > 1 else []

    def forward(self, spans: list[Span]) -> list[np.ndarray]:
        inputs = [CacheSpan(_cache_of(span.row), span.tokens, span.logit_count) for span in spans]
        return self._network.run(inputs)

    def forward_branches(self, row: Row, branches: list[list[int]]) -> list[np.ndarray]:
        return self._network.run([CacheSpan(_cache_of(row).fork(), branch, len(branch)) for branch in branches])

    def branch_bytes(self, shared: int, own: int) -> int:
        return self.cache_bytes(shared % structs.PAGE_TOKENS + own)


class PagedBatch:
    """Each row keeps its own pages, so joining and leaving move nothing."""

    def __init__(self, shape: PageShape) -> None:
        self.rows: list[Row] = []
        self._shape = shape

    def suits(self, members: list[Row], row: Row) -> bool:
        return True

    def reserved_bytes(self, members: list[Row]) -> int:
        return sum(self._shape.bytes_for(len(row.tokens)) for row in members) - _shared_bytes(members, self._shape)

    def add(self, joining: list[Row]) -> None:
        self.rows = self.rows + joining

    def remove(self, leaving: list[Row]) -> None:
        self.rows = [row for row in self.rows if row not in leaving]


def _cache_of(row: Row) -> PagedCache:
    return cast(PagedCache, row.cache)


def _shared_bytes(rows: list[Row], shape: PageShape) -> int:
    pages = [page for row in rows for page in _cache_of(row).pages]
    return (len(pages) - len(set(pages))) * shape.bytes_for(structs.PAGE_TOKENS)
