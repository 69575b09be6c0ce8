"""Giving images to one of mlx-lm's networks, which were written for text."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_attention_mask

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.runners.building.family_fixes import override_call
from mlx_notebook.engine.runners.building.rope import ropes_of
from mlx_notebook.engine.runners.images import ImageInputs, ImageReader


class Vision:
    """The network's layers and ropes ask this what the present pass holds."""

    def __init__(self, network: Any, reader: ImageReader) -> None:
        self._reader = reader
        self._inputs: ImageInputs | None = None
        self._shifts: mx.array | None = None
        for depth, layer in enumerate(network.layers):
            layer.vision, layer.depth = self, depth
            override_call(layer, Vision._run_layer)
        for rope in ropes_of(network):
            rope.vision = self
            override_call(rope, Vision._run_rope)

    def begin_pass(self, rows: list[Row], count: int) -> None:
        """The pass adds `count` tokens to each row. One that has an image to read is alone in it."""
        self._inputs = self._reader.inputs(rows[0], count) if rows[0].has_image_to_read else None
        shifts = [sum(placed.rope_shift for placed in row.prepared.images) for row in rows]
        self._shifts = mx.array(shifts if len(rows) > 1 else shifts[0]) if any(shifts) else None

    @staticmethod
    def _run_layer(layer: Any, run: Any, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if (inputs := layer.vision._inputs) is None or not len(inputs.places):
            return run(x, mask, cache)
        places, features = mx.array(inputs.places), inputs.features
        if layer.depth == 0:
            # Gemma's first layer corrects the scale of text's embeddings, which an image's do not have.
            x[0, places] = mx.array(features[:, 0] / getattr(layer, "factor", 1), x.dtype)
        if inputs.later_tokens_seen.any():
            mask = _with_later_tokens(x, cache, inputs.later_tokens_seen)
        x = run(x, mask, cache)
        if layer.depth + 1 < features.shape[1]:
            x[0, places] += mx.array(features[:, layer.depth + 1], x.dtype)
        return x

    @staticmethod
    def _run_rope(rope: Any, run: Any, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        inputs, shifts = rope.vision._inputs, rope.vision._shifts
        if inputs is None or inputs.rope_positions is None:
            return run(x, offset if shifts is None else offset + shifts)
        pairs = len(rope.frequencies)
        angles = mx.array(inputs.rope_positions[:, :pairs]) * mx.array(rope.frequencies, mx.float32)
        cos, sin = rope.gain * mx.cos(angles), rope.gain * mx.sin(angles)
        first, second, rest = mx.split(x, [pairs, 2 * pairs], axis=-1)
        return mx.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)


def _with_later_tokens(x: mx.array, cache: Any, later_tokens_seen: np.ndarray) -> mx.array:
    """The layer's causal mask, in which each token also sees so many later ones."""
    mask = create_attention_mask(x, cache, getattr(cache, "max_size", None), return_array=True)
    count = len(later_tokens_seen)
    keys, queries = np.arange(count - mask.shape[-1], count), np.arange(count)[:, None]
    return mask | mx.array((queries < keys) & (keys <= queries + later_tokens_seen[:, None]))
