"""Tiny models of each family and precision that the fused runner takes, with sizes that are no multiple of a vector."""

import importlib
import json
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_map_with_path

from support.tiny import LLAMA, write_tokenizer

on_linux_cpus = pytest.mark.skipif(
    sys.platform != "linux" or mx.default_device() != mx.cpu, reason="the native kernels are for Linux CPUs"
)

ODD = LLAMA | {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 3, "num_key_value_heads": 1}
# MLX quantises only rows that are whole groups.
GROUPED = LLAMA | {"hidden_size": 192, "intermediate_size": 128, "num_attention_heads": 6, "num_key_value_heads": 3}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GRANITE = {"logits_scaling": 0.8, "attention_multiplier": 0.2, "embedding_multiplier": 2.0, "residual_multiplier": 0.5}
GRANITE |= {"attention_bias": True, "mlp_bias": False}
LFM2 = {"norm_eps": 1e-5, "conv_bias": True, "conv_L_cache": 3, "full_attn_idxs": [1], "num_hidden_layers": 3}
LFM2 |= {"block_multiple_of": 1, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": False}
QWEN3_5 = {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 64, "linear_conv_kernel_dim": 4}
QWEN3_5 |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 10}
QWEN3_5 |= {"linear_value_head_dim": 48, "rope_parameters": {"rope_type": "default", "rope_theta": 321.0}}
FAMILIES = {
    "llama": {"rope_scaling": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "mistral": {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_traditional": True, "rms_norm_eps": 0.1},
    "qwen2": {"rope_scaling": YARN_ROPE, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 64, "rope_theta": 1e6},
    "smollm3": {"no_rope_layers": [0, 1], "tie_word_embeddings": True},
    "granite": GRANITE,
    # mlx-lm rounds the root of the width to bfloat16, and that of 576 is exact.
    "gemma3_text": {"hidden_size": 576, "head_dim": 64, "sliding_window": 37, "sliding_window_pattern": 2},
    "phi3": {"num_attention_heads": 3, "num_key_value_heads": 1, "partial_rotary_factor": 0.25},
    "lfm2": LFM2,
    "qwen3_5": QWEN3_5,
}
# Each is the type of its floats, and then how a layer with a given path is quantised.
PRECISIONS = {
    "float32": (mx.float32, None),
    "float16": (mx.float16, None),
    "bfloat16": (mx.bfloat16, None),
    "8-bit": (mx.bfloat16, lambda path: {"bits": 8, "group_size": 64}),
    "4-bit": (mx.float16, lambda path: {"bits": 4, "group_size": 64}),
    "4-bit and 8-bit and float32": (
        mx.float32,
        lambda path: {
            "k_proj": {"bits": 8, "group_size": 32},
            **dict.fromkeys(["up_proj", "gate_up_proj", "w3"], False),
            "down_proj": {"bits": 8, "group_size": 128},
        }.get(path.rpartition(".")[2], {"bits": 4, "group_size": 32}),
    ),
}


def write_fused_model(folder, family="llama", precision="bfloat16", quantise=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    dtype, usual = PRECISIONS[precision]
    quantise = quantise or usual
    config = (GROUPED if quantise else ODD) | FAMILIES[family] | {"model_type": family, "vocab_size": 301} | settings
    if family == "lfm2":
        config |= {"block_dim": config["hidden_size"], "tie_word_embeddings": True}
    module = importlib.import_module(f"mlx_lm.models.{'llama' if family == 'mistral' else family}")
    mx.random.seed(0)
    network = module.Model(module.ModelArgs.from_dict(config))
    network.update(tree_map_with_path(lambda path, array: _livelier(path, array).astype(dtype), network.parameters()))
    if quantise:
        layers = {path: quantise(path) for path, layer in network.named_modules() if hasattr(layer, "to_quantized")}
        nn.quantize(network, class_predicate=lambda path, _: layers.get(path, False))
        config["quantization"] = {"group_size": 64, "bits": 4, **layers}
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(network.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return str(folder)


def _livelier(path, array):
    """As initialised, attention is nearly uniform and every norm's weight is 1, so mistakes would hardly show."""
    if "norm" in path:
        return mx.random.uniform(0.5, 1.5, array.shape)
    return array * 3 if path.endswith(("q_proj.weight", "k_proj.weight", "lm_head.weight")) else array
