"""Naming local weights by their content, so that the name is the same on every machine."""

import functools
import hashlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from mlx_notebook.protocol.request import ModelSpec
from mlx_notebook.storage.files import write_atomically
from mlx_notebook.storage.model_folders import Signature, signature


def fingerprint(model: ModelSpec) -> str | None:
    """None for a Hub model with no adapter, or a folder that this machine lacks."""
    return _digest(files) if (files := signature(model)) else None


@functools.lru_cache(maxsize=32)
def _digest(files: Signature) -> str:
    # Reading gigabytes takes seconds, so the result is kept across kernels.
    name = hashlib.sha256(repr(files).encode()).hexdigest()
    memo = platformdirs.user_cache_path("mlx_notebook") / "fingerprints" / name
    with suppress(OSError):
        return memo.read_text()
    digest = hashlib.sha256()
    for path, _, _ in files:
        with open(path, "rb") as file:
            digest.update(Path(path).name.encode() + hashlib.file_digest(file, "sha256").digest())
    result = digest.hexdigest()[:32]
    with suppress(OSError):
        write_atomically(memo, result)
    return result
