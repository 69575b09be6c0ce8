"""Weights that follow from their names and shapes, so that a fixture need not store them. It needs only NumPy."""

import zlib

import numpy as np
from safetensors.numpy import save_file

PROMPT = "A-prompt-that-is-far-longer-than-any-window:"
REPLY = "and-its-reply"


def token_ids(text):
    """The ids that the tiny models' tokenizer gives to printable ASCII with no spaces."""
    return [ord(character) - ord("!") for character in text]


def write_seeded_weights(folder, shapes):
    weights = {name: _seeded(name, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def _seeded(name, shape):
    """Large enough that attention is far from uniform, so that a wrong position or mask shows."""
    # Unlike NumPy's newer generators, this one's stream is promised never to change.
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if len(shape) > 1:
        return np.asarray(random.standard_normal(shape)) * min(shape[-1] ** -0.5, 0.25)
    return np.asarray(random.uniform(-0.3, 0.3, shape) if name.endswith(".bias") else random.uniform(0.6, 1.4, shape))
