"""Moving the weights of one of mlx-lm's networks into the native pass's panels, in the precision that they have.

mlx-lm has read the config and checked the checkpoint's names and shapes, but has loaded nothing yet. Each array is
read, packed and freed in turn, so that loading needs little more memory than the result.
"""

import ctypes
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.smollm3 import NoPE

from mlx_notebook.engine.runners.building.rope import Rope
from mlx_notebook.engine.runners.fused import structs
from mlx_notebook.engine.runners.fused.network import Network
from mlx_notebook.engine.runners.fused.support import UnsupportedError


def pack(library: ctypes.CDLL, source: Any) -> Network:
    """Raises UnsupportedError before any matrix is read. Otherwise `source` is left without its weights."""
    packer, decoder, sizes = _Packer(library), source.model, source.args
    projections = [_projections(block) for block in decoder.layers]
    # The embeddings are the largest array, so they are read while the rest of the memory is still untouched.
    packer.plan([decoder.embed_tokens, *(each for linears in projections for each in linears), source.get("lm_head")])
    attention = decoder.layers[0].self_attn
    head_size = packer.matrix(attention.q_proj).outputs // attention.n_heads
    rope = _rope(packer, [block.self_attn.rope for block in decoder.layers], head_size)
    packer.pack()
    layers = [
        structs.Layer(
            *map(packer.matrix, linears),
            packer.norm(block.input_layernorm),
            packer.norm(block.post_attention_layernorm),
            packer.norm(block.self_attn.get("q_norm")),
            packer.norm(block.self_attn.get("k_norm")),
            has_rope=not isinstance(block.self_attn.rope, NoPE),
        )
        for block, linears in zip(decoder.layers, projections, strict=True)
    ]
    model = structs.Model(
        layer_count=len(layers),
        width=sizes.hidden_size,
        mlp_width=sizes.intermediate_size,
        heads=attention.n_heads,
        kv_heads=attention.n_kv_heads,
        head_size=head_size,
        norm_epsilon=sizes.rms_norm_eps,
        attention_scale=attention.scale,
        rope=rope,
        embeddings=packer.matrix(decoder.embed_tokens),
        logits=packer.matrix(source.get("lm_head", decoder.embed_tokens)),
        final_norm=packer.norm(decoder.norm),
        layers=(structs.Layer * len(layers))(*layers),
    )
    return Network(library, model, packer.memory)


def precision(source: Any) -> str:
    """How the layers' weights are stored, such as "bfloat16" or "4-bit"."""
    modules = [module for block in source.model.layers for module in _projections(block)]
    names = {f"{module.bits}-bit" if "scales" in module else _type_name(module.weight) for module in modules}
    return " and ".join(sorted(names))


def _projections(block: Any) -> list[Any]:
    """A layer's linear layers, in the order of the fields of `Layer`, which is the order in which they run."""
    attention, mlp = block.self_attn, block.mlp
    return [
        *(attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj),
        *(mlp.gate_proj, mlp.up_proj, mlp.down_proj),
    ]


class _Packer:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.memory: list[np.ndarray] = []
        self._library = library
        self._planned: dict[int, tuple[Any, structs.Matrix]] = {}  # by the id of the module

    def plan(self, modules: list[Any]) -> None:
        """Check that the kernels have the format of each module that is not None."""
        for module in modules:
            if module is not None:
                self._planned[id(module)] = module, self._describe(module)

    def matrix(self, module: Any) -> structs.Matrix:
        return self._planned[id(module)][1]

    def pack(self) -> None:
        """Pack the planned modules into one allocation, which the system can back with huge pages."""
        sizes = [self._library.matrix_bytes(matrix) for _, matrix in self._planned.values()]
        self.memory.append(panels := structs.aligned_zeros(sum(sizes)))
        address = panels.ctypes.data
        for (module, matrix), size in zip(self._planned.values(), sizes, strict=True):
            matrix.panels = address
            address += size
            if "bias" in module:
                matrix.bias = self.floats(module.bias, structs.padded(matrix.outputs))
            self._pack_matrix(module, matrix)
            mx.clear_cache()

    def norm(self, module: Any) -> int | None:
        return None if module is None else self.floats(module.weight, module.weight.size)

    def floats(self, values: Any, size: int) -> int:
        """The address of a float32 copy, padded with zeros to `size`."""
        self.memory.append(copy := np.zeros(size, np.float32))
        copy[: values.size] = values.astype(mx.float32) if isinstance(values, mx.array) else values
        return copy.ctypes.data

    def _describe(self, module: Any) -> structs.Matrix:
        outputs, columns = module.weight.shape
        if type(module) in (nn.Linear, nn.Embedding):
            return structs.Matrix(outputs, columns, _float_type(module.weight))
        if type(module) not in (nn.QuantizedLinear, nn.QuantizedEmbedding):
            raise UnsupportedError(f"layers of type {type(module).__name__}")
        if module.mode != "affine":
            raise UnsupportedError(f"{module.mode} weights")
        if module.scales.dtype != module.biases.dtype:
            raise UnsupportedError("scales and biases of different types")
        inputs = columns * 32 // module.bits
        matrix = structs.Matrix(outputs, inputs, _float_type(module.scales), module.bits, module.group_size)
        if not self._library.matrix_bytes(matrix):
            raise UnsupportedError(f"{module.bits}-bit weights in groups of {module.group_size}")
        return matrix

    def _pack_matrix(self, module: Any, matrix: structs.Matrix) -> None:
        weights, scales, offsets = (_take_bytes(module, name) for name in ("weight", "scales", "biases"))
        if scales.nbytes != offsets.nbytes or not self._library.pack_matrix(
            matrix, weights.ctypes.data, weights.nbytes, scales.ctypes.data, offsets.ctypes.data, scales.nbytes
        ):
            raise ValueError(f"a {matrix.outputs} x {matrix.inputs} matrix has arrays of the wrong size")


def _take_bytes(module: Any, name: str) -> np.ndarray:
    """Read an array and take it out of its module. It is empty if the module has none of that name."""
    if (values := module.pop(name, None)) is None:
        return np.empty(0, np.uint8)
    values = values.view(mx.uint8)
    mx.eval(values)
    return np.ascontiguousarray(values)


def _type_name(values: mx.array) -> str:
    return str(values.dtype).rpartition(".")[2]


def _float_type(values: mx.array) -> int:
    if (name := _type_name(values)) not in structs.FLOAT_TYPES:
        raise UnsupportedError(f"{name} weights")
    return structs.FLOAT_TYPES.index(name)


def _rope(packer: _Packer, ropes: list[Any], head_size: int) -> structs.Rope:
    """The rotation that these families give to every layer that has one."""
    if head_size % 2:
        raise UnsupportedError("heads of an odd size")
    if (rope := next((rope for rope in ropes if not isinstance(rope, NoPE)), None)) is None:
        return structs.Rope(packer.floats(np.zeros(head_size // 2), head_size // 2), 1.0, False)
    if not isinstance(rope, Rope):
        raise UnsupportedError("a config that transformers cannot read")
    return structs.Rope(packer.floats(rope.frequencies, head_size // 2), rope.gain, rope.traditional)
