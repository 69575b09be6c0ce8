"""Moving the weights of mlx-lm's modules into the native pass's panels, in the precision that they have.

mlx-lm has read the config and checked the checkpoint's names and shapes, but has loaded nothing yet. Each matrix is
first only described. Then each array is read, packed and freed in turn, so that loading needs little more memory than
the result.
"""

import ctypes
from typing import Any, TypeAlias

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tuner.lora import LoRALinear

from mlx_notebook.engine.runners.fused import structs

Rows: TypeAlias = slice | mx.array  # some of a matrix's outputs
ALL_ROWS = slice(None)
# Small matrices share allocations, which the system can then back with huge pages. An unused end costs no memory.
SLAB_BYTES = 64 * 2**20
_ARRAY_NAMES = ("weight", "scales", "biases")


class UnsupportedError(Exception):
    """The fused runner cannot run this model. The message names what it lacks, to follow "does not implement"."""


class Packer:
    """It takes each array that it is shown out of its module, so that whatever is left over can be noticed."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.memory: list[Any] = []  # all that the structs point into
        self.precisions: set[str] = set()  # of the matrices, such as "bfloat16" or "4-bit"
        self._library = library
        self._slab = np.empty(0, np.uint8)  # what is left of the latest allocation
        self._unread: list[tuple[structs.Matrix, list[mx.array]]] = []

    def matrix(self, module: Any) -> structs.Matrix:
        return self.matrices(module, [ALL_ROWS])[0]

    def matrices(self, module: Any, parts: list[Rows]) -> list[structs.Matrix]:
        """A matrix for each part of a linear layer's outputs. None may be used until `pack` has run."""
        if type(module) is LoRALinear:
            matrices, down = self.matrices(module.linear, parts), self._unquantised(module.pop("lora_a").T)
            up = module.pop("lora_b").T
            for matrix, rows in zip(matrices, parts, strict=True):
                self.memory.append(adapter := structs.Adapter(down, self._unquantised(up[rows]), module.scale))
                matrix.adapter = ctypes.addressof(adapter)
            return matrices
        bits, group_size = _quantisation(module)
        self.precisions.add(f"{bits}-bit" if bits else _type_name(module.weight))
        arrays, bias = [module.pop(name) for name in _ARRAY_NAMES if name in module], module.pop("bias", None)
        matrices = [self._describe([array[rows] for array in arrays], bits, group_size) for rows in parts]
        for matrix, rows in zip(matrices, parts, strict=True):
            matrix.bias = None if bias is None else self.floats(bias[rows])
        return matrices

    def floats(self, values: Any) -> int:
        """The address of a float32 copy, whose rows are padded with zeros."""
        self.memory.append(copy := np.zeros((*values.shape[:-1], structs.padded(values.shape[-1])), np.float32))
        copy[..., : values.shape[-1]] = values.astype(mx.float32) if isinstance(values, mx.array) else values
        return copy.ctypes.data

    def pack(self) -> None:
        """Read the matrices, in the order in which they were described."""
        self._unread.reverse()
        while self._unread:
            self._pack_matrix(*self._unread.pop())
            mx.clear_cache()

    def _unquantised(self, weight: mx.array) -> structs.Matrix:
        return self._describe([weight], 0, 0)

    def _describe(self, arrays: list[mx.array], bits: int, group_size: int) -> structs.Matrix:
        outputs, columns = arrays[0].shape
        matrix = structs.Matrix(outputs, columns * 32 // (bits or 32), _float_type(arrays[-1]), bits, group_size)
        if not (size := self._library.matrix_bytes(matrix)):
            raise UnsupportedError(f"{bits}-bit weights in groups of {group_size}")
        matrix.panels = self._allocate(size)
        self._unread.append((matrix, arrays))
        return matrix

    def _allocate(self, size: int) -> int:
        if size > self._slab.size:
            self._slab = structs.aligned_zeros(max(size, SLAB_BYTES))
        panels, self._slab = self._slab[:size], self._slab[size:]
        self.memory.append(panels)
        return panels.ctypes.data

    def _pack_matrix(self, matrix: structs.Matrix, arrays: list[mx.array]) -> None:
        weights, *numbers = map(_bytes_of, arrays)
        scales, offsets = numbers or [np.empty(0, np.uint8)] * 2
        if scales.nbytes != offsets.nbytes or not self._library.pack_matrix(
            matrix, weights.ctypes.data, weights.nbytes, scales.ctypes.data, offsets.ctypes.data, scales.nbytes
        ):
            raise ValueError(f"a {matrix.outputs} x {matrix.inputs} matrix has arrays of the wrong size")


def _quantisation(module: Any) -> tuple[int, int]:
    """Its bits and its group size, which are both 0 for floats."""
    if type(module) in (nn.Linear, nn.Embedding):
        return 0, 0
    if type(module) not in (nn.QuantizedLinear, nn.QuantizedEmbedding):
        raise UnsupportedError(f"layers of type {type(module).__name__}")
    if module.mode != "affine":
        raise UnsupportedError(f"{module.mode} weights")
    if module.scales.dtype != module.biases.dtype:
        raise UnsupportedError("scales and biases of different types")
    return module.bits, module.group_size


def _bytes_of(values: mx.array) -> np.ndarray:
    values = mx.contiguous(values).view(mx.uint8)
    mx.eval(values)
    return np.ascontiguousarray(values)


def _type_name(values: mx.array) -> str:
    return str(values.dtype).rpartition(".")[2]


def _float_type(values: mx.array) -> int:
    if (name := _type_name(values)) not in structs.FLOAT_TYPES:
        raise UnsupportedError(f"{name} weights")
    return structs.FLOAT_TYPES.index(name)
