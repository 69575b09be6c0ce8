"""The native pass's structs and functions. The headers in cpu/native/fused/ say what each field holds."""

import ctypes
import enum
from ctypes import POINTER, c_bool, c_float, c_int, c_size_t, c_void_p

import numpy as np

CHUNK = 32  # Rows of activations, biases and logits are padded to a multiple of it.
PAGE_TOKENS = 32
FLOAT_TYPES = ("float32", "float16", "bfloat16")  # in the order of FloatType
CACHE_LINE = 64
MAX_INPUTS, NO_ROPE = 4, -1


class Kind(enum.IntEnum):
    ATTENTION, SHORT_CONVOLUTION, DELTA_NET, SILU_MLP, GELU_MLP = range(5)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = [*_fields(c_int, "outputs inputs type bits group_size"), *_fields(c_void_p, "panels bias adapter")]


class Adapter(ctypes.Structure):
    _fields_ = [*_fields(Matrix, "down up"), ("scale", c_float)]


class AttentionSettings(ctypes.Structure):
    _fields_ = [*_fields(c_void_p, "query_norm key_norm"), *_fields(c_int, "rope window")]


class Convolution(ctypes.Structure):
    _fields_ = [*_fields(c_int, "channels taps"), *_fields(c_void_p, "weights bias")]


class DeltaNet(ctypes.Structure):
    _fields_ = [
        *_fields(c_int, "key_heads value_heads key_size value_size"),
        *_fields(c_void_p, "log_decay_rates step_biases norm"),
    ]


class Sublayer(ctypes.Structure):
    _fields_ = [
        *_fields(c_int, "kind input_count"),
        ("inputs", Matrix * MAX_INPUTS),
        ("output", Matrix),
        *_fields(c_void_p, "norm_before norm_after"),
        ("attention", AttentionSettings),
        ("convolution", Convolution),
        ("delta_net", DeltaNet),
    ]


class Rope(ctypes.Structure):
    _fields_ = [("frequencies", c_void_p), ("pairs", c_int), ("gain", c_float), ("interleaved", c_int)]


class Model(ctypes.Structure):
    _fields_ = [
        *_fields(c_int, "sublayer_count attention_count rope_count width heads kv_heads head_size"),
        *_fields(c_float, "norm_epsilon attention_scale embedding_scale sublayer_scale logit_scale"),
        *_fields(Matrix, "embeddings logits"),
        ("final_norm", c_void_p),
        ("ropes", POINTER(Rope)),
        ("sublayers", POINTER(Sublayer)),
    ]


IMAGE_INPUT = np.dtype([("features", "u8"), ("rope_positions", "u8"), ("depth", "i4"), ("later_tokens_seen", "i4")])


class Span(ctypes.Structure):
    _fields_ = [*_fields(c_int, "past count logit_count page_count"), *_fields(c_void_p, "state image_inputs")]


class PassArguments(ctypes.Structure):
    _fields_ = [
        *_fields(c_int, "span_count token_count page_count logit_count"),
        ("spans", POINTER(Span)),
        *_fields(c_void_p, "token_ids pages"),
        *_fields(c_size_t, "page_floats state_floats"),
        *_fields(c_void_p, "logits workspace"),
        ("workspace_bytes", c_size_t),
    ]


def declare(library: ctypes.CDLL) -> ctypes.CDLL:
    """Give the library's functions their types."""
    signatures: dict[str, tuple[type, list[type]]] = {
        "matrix_bytes": (c_size_t, [POINTER(Matrix)]),
        "pack_matrix": (c_bool, [POINTER(Matrix), c_void_p, c_size_t, c_void_p, c_void_p, c_size_t]),
        "is_consistent": (c_bool, [POINTER(Model)]),
        "state_floats": (c_size_t, [POINTER(Model)]),
        "workspace_bytes": (c_size_t, [POINTER(Model), POINTER(PassArguments)]),
        "forward": (c_bool, [POINTER(Model), POINTER(PassArguments)]),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def padded(size: int, unit: int = CHUNK) -> int:
    return -(-size // unit) * unit


def aligned_zeros(nbytes: int) -> np.ndarray:
    """Bytes that start on a cache line, so that no vector is read from two."""
    memory = np.zeros(nbytes + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + nbytes]
