"""Naming the files of a prompt's KV.

A prompt is cut into chunks of equal length. A chunk's name is a hash of its keys and of the name before it, so it
stands for the whole prompt up to there. Prompts that begin alike thus share files, and no index has to be kept.
"""

import functools
import hashlib
import platform
import re
from array import array
from importlib.metadata import version
from pathlib import Path

from mlx_notebook.engine.kv.disk.entry import FORMAT_VERSION

CHUNK = 64  # tokens

# A file's suffix says what it holds: a chunk of every layer, a chunk of only the layers that can be sliced, the
# state of the other layers at a chunk's end, or an entry that is still being written.
COMPLETE, SLICEABLE, STATE, UNFINISHED = ".kv", ".sliceable", ".state", ".unfinished"
CACHE_FILE_NAME = re.compile(r"[0-9a-f]{32}\.(kv|sliceable|state|unfinished)")

ENGINE_SOURCE = Path(__file__).parents[2]
LIBRARIES = ("mlx", "mlx-lm", "numpy")


@functools.cache
def software_id() -> str:
    """A hash of all that decides the numbers and layout of KV, apart from the model.

    It covers the engine's source and not our version number, which stays the same between commits.
    """
    sources = sorted(path for path in ENGINE_SOURCE.rglob("*") if path.suffix in (".py", ".c", ".h") and path.is_file())
    code = [hashlib.sha256(path.read_bytes()).hexdigest() for path in sources]
    return _hash(repr((FORMAT_VERSION, platform.machine(), list(map(version, LIBRARIES)), code)).encode())


class ChunkNames:
    """The names, without suffixes, of the whole chunks of one key sequence, which may grow."""

    def __init__(self, model_id: str) -> None:
        self._chain = [_hash(f"{software_id()} {model_id}".encode())]

    def up_to(self, keys: list[int], end: int) -> list[str]:
        for start in range((len(self._chain) - 1) * CHUNK, end - CHUNK + 1, CHUNK):
            self._chain.append(_hash(self._chain[-1].encode() + array("q", keys[start : start + CHUNK]).tobytes()))
        return self._chain[1 : 1 + end // CHUNK]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
