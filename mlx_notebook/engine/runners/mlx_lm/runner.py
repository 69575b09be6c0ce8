"""The `Runner` that calls mlx-lm's networks."""

from contextlib import nullcontext

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_notebook.engine.decoding.logits import Logits, to_host
from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.row_cache import Arrays
from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.building.rope import ropes_of
from mlx_notebook.engine.runners.cpu.tuning import tuning
from mlx_notebook.engine.runners.images import ImageReader
from mlx_notebook.engine.runners.mlx_lm import forking, joint_prefill, numpy_trees
from mlx_notebook.engine.runners.mlx_lm.batch_cache import PaddedBatch
from mlx_notebook.engine.runners.mlx_lm.cache_traits import CacheTraits
from mlx_notebook.engine.runners.mlx_lm.layer_caches import MIN_SHARED_PREFIX, LayerCaches, evaluate, flatten
from mlx_notebook.engine.runners.mlx_lm.prefix_attention import prefixes_read_once
from mlx_notebook.engine.runners.mlx_lm.row_cache import LayerBlock, MlxLmCache, cache_of
from mlx_notebook.engine.runners.mlx_lm.vision import Vision
from mlx_notebook.engine.runners.mlx_lm.weights import load_weights, precision, weight_bytes
from mlx_notebook.engine.runners.protocol import Span
from mlx_notebook.protocol.backend import ModelStatus

# A sweep's row that decodes alone is usually about to end, so it copies its prefix only after this many tokens.
SHORT_REPLY = 16


class MlxLmRunner:
    name = "mlx-lm"

    def __init__(self, files: ModelFiles, reason: str = "") -> None:
        """`reason` says why the model is not on the fused runner."""
        self._network, notice = load_weights(files)
        self._has_long_rope = False
        self._vision = files.sight and Vision(self._network, ImageReader(files, files.sight))
        self._traits = traits = CacheTraits(self._network)
        self.notices = [text for text in (tuning().notice, notice) if text]
        self.vocabulary_size, self.trims = traits.vocabulary_size, traits.trims
        weights = weight_bytes(self._network), precision(self._network)
        self.status = ModelStatus(files.spec.name, *weights, traits.batches, traits.reuse, self.name, reason)

    def new_cache(self) -> MlxLmCache:
        return MlxLmCache(list(make_prompt_cache(self._network)), self._traits.is_plain)

    def from_arrays(self, arrays: Arrays) -> LayerBlock:
        # A state is held just as a block is, and is never cut.
        return LayerBlock(numpy_trees.from_arrays(arrays))

    def cache_bytes(self, tokens: int) -> int:
        return self._traits.row_bytes(tokens)

    def uncopied_bytes(self, tokens: int) -> int:
        return self._traits.token_bytes(tokens) if self._traits.is_plain and tokens >= MIN_SHARED_PREFIX else 0

    def shared_bytes(self, rows: list[Row]) -> int:
        borrowed = [pair for row in rows for pair in cache_of(row).borrowed.items()]
        most_of_each = dict(sorted(borrowed, key=lambda pair: pair[1]))
        return self._traits.token_bytes(sum(count for _, count in borrowed) - sum(most_of_each.values()))

    def new_batch(self) -> PaddedBatch:
        return PaddedBatch(self._traits)

    def prefill_group(self, first: Row, others: list[Row], room: int) -> list[Row]:
        return joint_prefill.choose_group(first, others, room) if self._traits.is_plain else []

    def forward(self, spans: list[Span]) -> list[Logits]:
        self._begin_pass([span.row for span in spans], spans[0].length)
        if len(spans) == 1 and spans[0].row.generated >= (SHORT_REPLY if spans[0].row.background else 1):
            cache_of(spans[0].row).join()
        layers = cache_of(spans[0].row).layers
        if cache_of(spans[-1].row).layers is not layers:
            # Rows that do not share a merged cache can only be a prefill group.
            joint_prefill.run_group(spans, self.run_network)
            mx.clear_cache()
            return []
        logits = self.run_network(_stack(spans), layers)
        for span in spans:
            cache_of(span.row).length += span.length
        if not (count := spans[0].logit_count):
            # MLX is lazy, so the output layer is never computed for a pass that needs no logits.
            evaluate(layers)
            # MLX keeps freed buffers for reuse, but each chunk needs other sizes. They would outgrow the KV itself.
            mx.clear_cache()
            return []
        # A merged cache's offsets are arrays, which would pile up unevaluated in a layer that never reads them.
        wanted = _start(logits[:, -count:], [getattr(layer, "offset", None) for layer in flatten(layers)])
        return [wanted[index] for index in range(len(spans))]

    def forward_branches(self, row: Row, branches: list[list[int]]) -> list[Logits]:
        self._begin_pass([row], 0)
        batches, results = self._traits.batches, []
        for together in [branches] if batches else [[branch] for branch in branches]:
            # Padding on the right changes nothing before it, in any kind of layer, and the forked cache is dropped.
            width = max(map(len, together))
            tokens = mx.array([branch + [0] * (width - len(branch)) for branch in together])
            logits = _start(self.run_network(tokens, forking.fork(cache_of(row).layers, len(together), batches)))
            results += [logits[index, : len(branch)] for index, branch in enumerate(together)]
        return results

    def branch_bytes(self, shared: int, own: int) -> int:
        return self._traits.token_bytes(own) if self._traits.is_plain else self._traits.row_bytes(shared + own)

    def run_network(self, tokens: mx.array, layers: LayerCaches) -> mx.array:
        """Lazy logits, shaped (row, position, vocabulary), for tokens shaped (row, position)."""
        with tuning().fast_operations(), prefixes_read_once() if len(tokens) > 1 else nullcontext():
            return self._network(tokens, cache=layers)

    def _begin_pass(self, rows: list[Row], count: int) -> None:
        if (is_long := rows[0].has_long_rope) != self._has_long_rope:
            self._has_long_rope = is_long
            for rope in ropes_of(self._network):
                rope.use_long_factors(is_long)
        if self._vision:
            self._vision.begin_pass(rows, count)


def _start(logits: mx.array, *also: object) -> Logits:
    """Start computing the logits. A CPU's are finished and go to the host, where NumPy decodes faster than MLX."""
    logits = logits.astype(mx.float32)
    mx.async_eval(logits, *also)
    return to_host(logits) if device().is_cpu else logits


def _stack(spans: list[Span]) -> mx.array:
    """The tokens of spans of equal length, shaped (row, position)."""
    if all(span.pending is None for span in spans):
        return mx.array([span.tokens for span in spans])
    return mx.stack(
        [mx.array(span.tokens, mx.uint32) if span.pending is None else span.pending[None] for span in spans]
    )
