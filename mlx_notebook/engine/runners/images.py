"""What a row's images add to a pass. mlx-vlm encodes them, and the language model is the runner's own."""

import functools
from collections import OrderedDict
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.building.vision_encoder import load_encoder_lazily
from mlx_notebook.engine.runners.cpu.precision import make_fast
from mlx_notebook.engine.runners.cpu.tuning import tuning
from mlx_notebook.engine.text.sight import PlacedImage, Sight
from mlx_notebook.protocol.errors import ChatError, one_line

# An image may lie across several passes, and a sweep may show one image after several different texts.
REMEMBERED_BYTES = 64 * 2**20


class ImageInputs(NamedTuple):
    """For the consecutive tokens of one row."""

    places: np.ndarray  # which of them are an image's
    # Shaped (place, depth, width). The first replaces the embedding, and the n-th after it is added after layer n.
    features: np.ndarray
    later_tokens_seen: np.ndarray  # for each token, how many later ones it attends to
    rope_positions: np.ndarray | None  # shaped (token, pair)


class ImageReader:
    """Runs the vision encoder, only for images that a pass has tokens of."""

    def __init__(self, files: ModelFiles, sight: Sight) -> None:
        self._files, self._sight = files, sight
        self._features: OrderedDict[int, np.ndarray] = OrderedDict()  # by image, least recently used first

    def inputs(self, row: Row, count: int) -> ImageInputs:
        """For the row's next `count` tokens."""
        start, later_tokens_seen, places, features = row.fed, np.zeros(count, np.int32), [], []
        for placed in row.prepared.images:
            if placed.positions[0] < start + count and start <= placed.positions[-1]:
                offsets = np.array(placed.positions) - start
                within = (offsets >= 0) & (offsets < count)
                places += offsets[within].tolist()
                features.append(self._features_of(placed)[within])
                if self._sight.family.sees_whole_image:
                    later_tokens_seen[offsets[within]] = offsets[-1] - offsets[within]
        joined = np.concatenate(features) if features else np.empty((0, 0, 0), np.float32)
        positions = self._sight.rope_positions(row.prepared.images, np.arange(start, start + count))
        return ImageInputs(np.array(places, int), joined, later_tokens_seen, positions)

    def _features_of(self, placed: PlacedImage) -> np.ndarray:
        if placed.key not in self._features:
            while sum(each.nbytes for each in self._features.values()) > REMEMBERED_BYTES:
                self._features.popitem(last=False)
            self._features[placed.key] = self._encode(placed)
        self._features.move_to_end(placed.key)
        return self._features[placed.key]

    def _encode(self, placed: PlacedImage) -> np.ndarray:
        inputs, model = self._sight.encoder_inputs(placed.image.to_pillow(), placed.resolution), self._model
        is_image = np.array(inputs["input_ids"][0]) == self._sight.token_id
        with tuning().fast_operations():
            encoded = model.get_input_embeddings(**inputs)
        first = encoded.inputs_embeds[0, mx.array(np.flatnonzero(is_image))]
        if self._sight.family.scales_embeddings:
            first *= mx.array(first.shape[-1] ** 0.5, mx.bfloat16)
        deeper = () if encoded.deepstack_visual_embeds is None else encoded.deepstack_visual_embeds
        return np.array(mx.stack([first, *deeper], axis=1).astype(mx.float32))

    @functools.cached_property
    def _model(self) -> Any:
        try:
            model = load_encoder_lazily(self._files)
        except Exception as error:
            raise ChatError(
                f"The vision encoder of {self._files.spec.name} cannot be loaded: {one_line(error)}. "
                "If the model was converted for text alone, use the original."
            ) from None
        make_fast(model, self._files.spec.name)
        mx.eval(model.state)
        return model
