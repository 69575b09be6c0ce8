"""A model as the native pass runs it: packed weights, and the call that adds tokens to caches."""

import ctypes
import math
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mlx_notebook.engine.runners.building.rope import Rope
from mlx_notebook.engine.runners.fused import structs
from mlx_notebook.engine.runners.fused.pages import CacheShape, PagedCache
from mlx_notebook.engine.runners.images import ImageInputs

# Longer passes are no faster, since their activations no longer fit the processor's caches.
PASS_TOKENS = 192


class CacheSpan(NamedTuple):
    cache: PagedCache
    tokens: list[int]
    logit_count: int  # how many of the last tokens need logits
    images: ImageInputs | None = None


class _SpanInPass(NamedTuple):
    """The part of a span that is in one pass."""

    cache: PagedCache
    tokens: list[int]
    logit_count: int
    image_inputs: np.ndarray | None  # an IMAGE_INPUT for each token


class Network:
    def __init__(
        self, library: ctypes.CDLL, model: structs.Model, memory: list[Any], ropes: list[Rope], precision: str
    ) -> None:
        """`memory` holds all that `model` points into, apart from its ropes."""
        self._library, self._model, self._memory, self._ropes = library, model, memory, ropes
        self._set_ropes(is_long=False)
        if not library.is_consistent(model):
            raise ValueError("the sizes of its layers do not agree")
        self.vocabulary_size: int = model.logits.outputs
        self.weight_bytes = sum(part.nbytes for part in memory if isinstance(part, np.ndarray))
        self.precision = precision
        self.shape = CacheShape(model.attention_count * model.kv_heads, model.head_size, library.state_floats(model))
        self._workspace = np.empty(0, np.uint8)

    def use_long_rope(self, is_long: bool) -> None:
        """Choose between longrope's two sets of frequencies, for the passes that follow."""
        if is_long != self._has_long_rope:
            self._set_ropes(is_long)

    def _set_ropes(self, is_long: bool) -> None:
        self._has_long_rope, self._frequencies = is_long, []
        for index, rope in enumerate(self._ropes):
            rope.use_long_factors(is_long)
            self._frequencies.append(table := rope.frequencies.astype(np.float32))
            self._model.ropes[index] = structs.Rope(table.ctypes.data, len(table), rope.gain, rope.traditional)

    def run(self, inputs: list[CacheSpan]) -> list[np.ndarray]:
        """Add each span's tokens to its cache, and return its float32 logits, shaped (logit_count, vocabulary)."""
        wanted = sum(each.logit_count for each in inputs)
        logits = np.empty((wanted, structs.padded(self.vocabulary_size)), np.float32)
        done = 0
        for together in _passes(
            [_SpanInPass(*each[:3], each.images and self._pointers(each.images)) for each in inputs]
        ):
            done += self._run_pass(together, logits[done:])
        results, first = [], 0
        for each in inputs:
            results.append(logits[first : first + each.logit_count, : self.vocabulary_size])
            first += each.logit_count
        return results

    def _pointers(self, images: ImageInputs) -> np.ndarray:
        """An IMAGE_INPUT for each token. They point into `images`, whose sizes the native pass cannot check."""
        features, positions = images.features, images.rope_positions
        table = np.zeros_like(images.later_tokens_seen, structs.IMAGE_INPUT)
        if len(features) and features.shape[2] != self._model.width:
            raise ValueError("the vision encoder's width is not the language model's")
        table["later_tokens_seen"], table["depth"][images.places] = images.later_tokens_seen, features.shape[1]
        table["features"][images.places] = _addresses_of_rows(features)
        if positions is not None:
            if any(len(each) > positions.shape[1] for each in self._frequencies):
                raise ValueError("the config's mrope_section does not cover the rope")
            table["rope_positions"] = _addresses_of_rows(positions)
        return table

    def _run_pass(self, inputs: list[_SpanInPass], logits: np.ndarray) -> int:
        """Write the logits to the first rows of `logits`, and return how many those are."""
        spans, tokens, pages = (structs.Span * len(inputs))(), array("i"), array("Q")
        for index, (cache, ids, logit_count, image_inputs) in enumerate(inputs):
            cache.make_room(len(ids))
            pointers = cache.state_address, None if image_inputs is None else image_inputs.ctypes.data
            spans[index] = structs.Span(cache.length, len(ids), logit_count, len(cache.pages), *pointers)
            tokens.extend(ids)
            pages.extend([page.address for page in cache.pages])
        arguments = structs.PassArguments(
            span_count=len(inputs),
            token_count=len(tokens),
            page_count=len(pages),
            logit_count=sum(each.logit_count for each in inputs),
            spans=spans,
            token_ids=tokens.buffer_info()[0],
            pages=pages.buffer_info()[0],
            page_floats=self.shape.page_floats,
            state_floats=self.shape.state_floats,
            logits=logits.ctypes.data,
        )
        if (needed := self._library.workspace_bytes(self._model, arguments)) > self._workspace.nbytes:
            self._workspace = np.empty(needed, np.uint8)
        arguments.workspace, arguments.workspace_bytes = self._workspace.ctypes.data, self._workspace.nbytes
        if not self._library.forward(self._model, arguments):
            if not all(0 <= id < self.vocabulary_size for id in tokens):
                raise ValueError(f"a token id is outside the model's vocabulary of {self.vocabulary_size:,}")
            raise RuntimeError("the native pass refused the sizes that it was given")
        for each in inputs:
            each.cache.length += len(each.tokens)
        return arguments.logit_count


def _addresses_of_rows(table: np.ndarray) -> np.ndarray:
    return table.ctypes.data + np.arange(len(table)) * table.strides[0]


def _passes(inputs: list[_SpanInPass]) -> Iterator[list[_SpanInPass]]:
    """Cut the inputs, in order, into passes of about equal size. Only an image takes one past PASS_TOKENS tokens."""
    if not (total := sum(len(each.tokens) for each in inputs)):
        return
    pass_count = math.ceil(total / PASS_TOKENS)
    size = math.ceil(total / pass_count)
    together, room = [], size
    for cache, tokens, logit_count, images in inputs:
        start = 0
        while start < len(tokens):
            end = min(start + room, len(tokens))
            end += 0 if images is None else int(images["later_tokens_seen"][end - 1])
            wanted = min(max(logit_count - (len(tokens) - end), 0), end - start)
            together.append(
                _SpanInPass(cache, tokens[start:end], wanted, None if images is None else images[start:end])
            )
            room, start = room - (end - start), end
            if room <= 0:
                yield together
                together, room = [], size
    if together:
        yield together
