"""Writes a SmolLM2 or dense Granite checkpoint as GGUF, so that llama.cpp can run the same weights."""

import json
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np


def write_gguf(folder: Path, destination: Path) -> None:
    """Convert the model in `folder`, with its tokenizer and chat template, to one f16 file."""
    config = _read_json(folder / "config.json")
    writer = gguf.GGUFWriter(destination, "granite" if _is_granite(config) else "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    _add_architecture(writer, config)
    _add_tokenizer(writer, folder, config)
    _add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _is_granite(config: dict[str, Any]) -> bool:
    return config["model_type"] != "llama"


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if _is_granite(config):
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = _read_json(folder / "tokenizer.json")
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    ids |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx" if _is_granite(config) else "smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    template = _read_json(folder / "tokenizer_config.json").get("chat_template")
    writer.add_chat_template(template or (folder / "chat_template.jinja").read_text())


def _add_weights(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _tensors(folder).items():
        weight = np.array(tensor.astype(mx.float32))
        if name.endswith("q_proj.weight"):
            weight = _interleave_rotary_halves(weight, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            weight = _interleave_rotary_halves(weight, config["num_key_value_heads"])
        # llama.cpp needs the norms' vectors in float32 at every precision.
        weight = weight.astype(np.float16) if weight.ndim == 2 else weight
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)


def _tensors(folder: Path) -> dict[str, mx.array]:
    """The weights under Llama's names. Granite keeps an MLP's gate and up matrices as one."""
    tensors = {}
    for name, tensor in mx.load(str(folder / "model.safetensors")).items():
        layer, _, part = name.partition("shared_mlp.")
        if part.startswith("input_linear"):
            tensors[f"{layer}mlp.gate_proj.weight"], tensors[f"{layer}mlp.up_proj.weight"] = mx.split(tensor, 2)
        else:
            tensors[f"{layer}mlp.down_proj.weight" if part else name] = tensor
    return tensors


def _interleave_rotary_halves(weight: np.ndarray, heads: int) -> np.ndarray:
    """Reorder each head's rows: the checkpoint rotates row i with row i + size/2, and llama.cpp with its neighbour."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
