"""The format of one file: a line with the format's version, a checksum, the time to compute, and safetensors data."""

import struct
import zlib
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from mlx_notebook.engine.kv.row_cache import Arrays

FORMAT_VERSION = 1
FIRST_LINE = f"mlx_notebook KV {FORMAT_VERSION}\n".encode()
CHECKSUM, SECONDS = struct.Struct("<I"), struct.Struct("<d")


@dataclass
class Entry:
    name: str
    arrays: Arrays
    seconds: float  # how long its tokens took to compute, which is how long reading them is worth

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def encode(self) -> bytes:
        # safetensors writes an array's memory as it lies, whatever its strides.
        in_order = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        body = SECONDS.pack(self.seconds) + safetensors.numpy.save(in_order)
        return _head(self.name, body) + body

    @classmethod
    def decode(cls, name: str, data: bytes) -> "Entry | None":
        """None unless the data is whole, is in this version of the format, and was written under this name."""
        size = len(FIRST_LINE) + CHECKSUM.size
        body = memoryview(data)[size:]
        if data[:size] != _head(name, body):
            return None
        return cls(name, safetensors.numpy.load(bytes(body[SECONDS.size :])), SECONDS.unpack_from(body)[0])


def _head(name: str, body: bytes | memoryview) -> bytes:
    return FIRST_LINE + CHECKSUM.pack(zlib.crc32(body, zlib.crc32(name.encode())))
