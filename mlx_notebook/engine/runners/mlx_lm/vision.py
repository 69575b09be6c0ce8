"""A model that can see, from mlx-vlm, in the form of one of mlx-lm's networks."""

from collections import OrderedDict
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.building.lazy_network import conform
from mlx_notebook.engine.text.sight import PlacedImage, Sight
from mlx_notebook.protocol.errors import ChatError

# An image may lie across several passes, and a sweep may show one image after several different texts.
REMEMBERED_IMAGES = 16


class SeeingNetwork(nn.Module):
    def __init__(self, files: ModelFiles) -> None:
        from mlx_vlm.utils import load_model

        if files.adapter:
            raise ChatError(f"{files.spec.name} reads images, and cannot take an adapter. Merge the adapter into it.")
        super().__init__()
        self.model = load_model(files.folder, lazy=True)
        conform(self.model.language_model, files)

    @property
    def layers(self) -> Any:
        return self.model.layers

    def __call__(self, tokens: mx.array, cache: Any, input_embeddings: mx.array | None = None) -> mx.array:
        return self.model.language_model(tokens, inputs_embeds=input_embeddings, cache=cache).logits


class ImageReader:
    """Runs the vision encoder, only for images that a pass has tokens of."""

    def __init__(self, network: SeeingNetwork, files: ModelFiles) -> None:
        self._model, self._sight = network.model, cast(Sight, files.sight)
        self._features: OrderedDict[int, mx.array] = OrderedDict()  # by image, least recently used first

    def embeddings(self, row: Row, tokens: list[int]) -> mx.array | None:
        """The input for the row's next tokens, shaped (1, position, feature), or None if they are all text."""
        start, embedded = row.fed, None
        for placed in row.prepared.images:
            within = [index for index, at in enumerate(placed.positions) if start <= at < start + len(tokens)]
            if within:
                if embedded is None:
                    embedded = self._model.get_input_embeddings(mx.array([tokens])).inputs_embeds
                places = mx.array([placed.positions[index] - start for index in within])
                embedded[0, places] = self._features_of(placed)[within[0] : within[-1] + 1]
        return embedded

    def _features_of(self, placed: PlacedImage) -> mx.array:
        if placed.key not in self._features:
            self._features[placed.key] = self._encode(placed)
            if len(self._features) > REMEMBERED_IMAGES:
                self._features.popitem(last=False)
        self._features.move_to_end(placed.key)
        return self._features[placed.key]

    def _encode(self, placed: PlacedImage) -> mx.array:
        """The embeddings of the image's tokens. Its tiles go one at a time, which bounds the memory that they take."""
        tiles, features = self._sight.pixels(placed), []
        ids = mx.full((1, len(placed.positions) // len(tiles)), self._sight.token_id)
        for tile in tiles:
            features.append(self._model.get_input_embeddings(ids, mx.array(tile)[None, None]).inputs_embeds[0])
            mx.eval(features[-1])
        return mx.concatenate(features)
