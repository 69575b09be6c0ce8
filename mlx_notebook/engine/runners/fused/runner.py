"""The `Runner` that calls the native pass. Any rows can share a pass, and no result depends on which do."""

from typing import cast

import numpy as np
from mlx_lm.utils import load_adapters

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.row_cache import Arrays, Snapshot
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.building.lazy_network import load_lazily
from mlx_notebook.engine.runners.cpu.kernels import Kernels
from mlx_notebook.engine.runners.fused import families, pages, structs
from mlx_notebook.engine.runners.fused.network import CacheSpan
from mlx_notebook.engine.runners.fused.pages import CacheShape, PagedCache
from mlx_notebook.engine.runners.images import ImageInputs, ImageReader
from mlx_notebook.engine.runners.protocol import MAX_GROUPED_TOKENS, Span
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.backend import ModelStatus


class FusedRunner:
    name = "fused"

    def __init__(self, files: ModelFiles, kernels: Kernels) -> None:
        """Raises UnsupportedError, having read no weights, if the model has anything that is not implemented."""
        family, source = families.family_of(files.config), load_lazily(files)
        if files.adapter:
            load_adapters(source, str(files.adapter))
        self._network = network = families.native_network(structs.declare(kernels.library), source, family)
        self._images = files.sight and ImageReader(files, files.sight)
        self.notices: list[str] = []
        self.vocabulary_size, self.trims = network.vocabulary_size, not network.shape.state_floats
        reason = f"it implements this model; {kernels.form} on {plural(kernels.threads, 'thread')}"
        weights, reuse = (network.weight_bytes, network.precision), "trimming" if self.trims else "checkpoints"
        self.status = ModelStatus(files.spec.name, *weights, True, reuse, self.name, reason)

    def new_cache(self) -> PagedCache:
        return PagedCache(self._network.shape)

    def from_arrays(self, arrays: Arrays) -> Snapshot:
        return pages.from_arrays(arrays, self._network.shape)

    def cache_bytes(self, tokens: int) -> int:
        return self._network.shape.row_bytes(tokens)

    def uncopied_bytes(self, tokens: int) -> int:
        return self._network.shape.bytes_for(tokens - tokens % structs.PAGE_TOKENS)

    def shared_bytes(self, rows: list[Row]) -> int:
        return _shared_bytes(rows, self._network.shape)

    def new_batch(self) -> "PagedBatch":
        return PagedBatch(self._network.shape)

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
        self._network.use_long_rope(spans[0].row.has_long_rope)
        return self._network.run(
            [
                CacheSpan(_cache_of(span.row), span.tokens, span.logit_count, self._image_inputs(span.row, span.tokens))
                for span in spans
            ]
        )

    def forward_branches(self, row: Row, branches: list[list[int]]) -> list[np.ndarray]:
        self._network.use_long_rope(row.has_long_rope)
        return self._network.run(
            [CacheSpan(_cache_of(row).fork(), each, len(each), self._image_inputs(row, each)) for each in branches]
        )

    def _image_inputs(self, row: Row, tokens: list[int]) -> ImageInputs | None:
        return self._images.inputs(row, len(tokens)) if self._images and row.prepared.images else None

    def branch_bytes(self, shared: int, own: int) -> int:
        return self.cache_bytes(shared % structs.PAGE_TOKENS + own)


class PagedBatch:
    """Each row keeps its own pages, so joining and leaving move nothing."""

    def __init__(self, shape: CacheShape) -> None:
        self.rows: list[Row] = []
        self._shape = shape

    def suits(self, members: list[Row], row: Row) -> bool:
        return True

    def reserved_bytes(self, members: list[Row]) -> int:
        return sum(self._shape.row_bytes(len(row.tokens)) for row in members) - _shared_bytes(members, self._shape)

    def add(self, joining: list[Row]) -> None:
        self.rows = self.rows + joining

    def remove(self, leaving: list[Row]) -> None:
        self.rows = [row for row in self.rows if row not in leaving]


def _cache_of(row: Row) -> PagedCache:
    return cast(PagedCache, row.cache)


def _shared_bytes(rows: list[Row], shape: CacheShape) -> int:
    held = [page for row in rows for page in _cache_of(row).pages]
    return (len(held) - len(set(held))) * shape.bytes_for(structs.PAGE_TOKENS)
