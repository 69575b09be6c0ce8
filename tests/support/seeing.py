"""Tiny random vision models, as transformers saves them, and the conversation on which they are compared with it."""

import json

import numpy as np
from PIL import Image

from support.seeded_weights import write_seeded_weights
from support.tiny import write_tokenizer

SPECIAL = [
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
    "<start_of_image>",
    "<end_of_image>",
]
SPECIAL += ["<image_soft_token>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
IDS = {token: id for id, token in enumerate(SPECIAL, 258)}
PICTURES = [
    Image.fromarray(np.random.RandomState(seed).randint(0, 255, (*size, 3)).astype("u1"))
    for seed, size in enumerate([(40, 60), (70, 33), (40, 60)])
]
# The first image lies across the end of the first pass, and the prompt is longer than Gemma's window.
PARTS = ["Look-closely-at-these-two-pictures,-please:", PICTURES[0], "and", PICTURES[1], "What?"]
REPLY = "two-cats"

_TEXT = {"vocab_size": 288, "hidden_size": 72, "intermediate_size": 96, "num_hidden_layers": 4, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096, "pad_token_id": 0}
_TEXT |= {"bos_token_id": 256, "eos_token_id": 257, "rms_norm_eps": 1e-6}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
_SIGLIP |= {"image_size": 48, "patch_size": 4}
_QWEN = {"image_token_id": IDS["<|image_pad|>"], "video_token_id": IDS["<|video_pad|>"]}
_QWEN |= {"vision_start_token_id": IDS["<|vision_start|>"], "vision_end_token_id": IDS["<|vision_end|>"]}
_QWEN_ENCODER = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
_QWEN_PROCESSOR = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
_QWEN_PROCESSOR |= {"temporal_patch_size": 2, "min_pixels": 64, "max_pixels": 4096}
_QWEN_PROCESSOR |= {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.4, 0.3]}


def _idefics(family, processor):
    config = {
        "text_config": _TEXT | {"model_type": "llama", "hidden_size": 64},
        "vision_config": _SIGLIP,
        "scale_factor": 2,
    }
    sizes = {"max_image_size": {"longest_edge": 48}, "size": {"longest_edge": 96}}
    config |= {"model_type": family, "image_token_id": IDS["<image>"], "pad_token_id": 0}
    return config, {"image_processor_type": processor, **sizes}, "<image>"


def _qwen(family, sections, text, vision):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 21.0, "mrope_section": sections}}
    config = {"model_type": family, "text_config": _TEXT | rope | text, "vision_config": vision, **_QWEN}
    return config, _QWEN_PROCESSOR, "<|vision_start|><|image_pad|><|vision_end|>"


_QWEN2 = {"hidden_size": 64}
_QWEN2_ENCODER = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4}
_WINDOWED = {"out_hidden_size": 64, "window_size": 16, "fullatt_block_indexes": [1]}
_QWEN3_ENCODER = _QWEN_ENCODER | {"out_hidden_size": 72, "num_position_embeddings": 36}
_HYBRID = {"head_dim": 64, "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_GEMMA = {"model_type": "gemma3", "mm_tokens_per_image": 36, "image_token_index": IDS["<image_soft_token>"]}
_GEMMA |= {"text_config": _TEXT | {"sliding_window": 20, "sliding_window_pattern": 2, "query_pre_attn_scalar": 12}}
_GEMMA |= {"vision_config": _SIGLIP | {"vision_use_head": False}}
_GEMMA_PROCESSOR = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}}
# Each has its config, its image processor's, and what its template writes for an image.
FAMILIES = {
    "idefics3": _idefics("idefics3", "Idefics3ImageProcessor"),
    "smolvlm": _idefics("smolvlm", "SmolVLMImageProcessor"),
    "gemma3": (_GEMMA, _GEMMA_PROCESSOR, "<start_of_image>"),
    "qwen2_vl": _qwen("qwen2_vl", [2, 3, 3], _QWEN2, _QWEN2_ENCODER),
    "qwen2_5_vl": _qwen("qwen2_5_vl", [2, 3, 3], _QWEN2, _QWEN_ENCODER | _WINDOWED),
    "qwen3_vl": _qwen("qwen3_vl", [4, 2, 2], {}, _QWEN3_ENCODER | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_5": _qwen("qwen3_5", [3, 3, 2], _HYBRID, _QWEN3_ENCODER),
}
CASES = {family: (family, {}) for family in FAMILIES} | {
    "idefics3 in tiles": ("idefics3", {"do_image_splitting": True}),
    "qwen3_vl with fewer pixels": ("qwen3_vl", {"max_pixels": 900}),
}


def write_seeing_model(folder, family, config, shapes):
    """`config` and `shapes` are as transformers saved them."""
    _, processor, placeholder = FAMILIES[family]
    template = (
        "{% for m in messages %}<|go|>{{ m.role[0] }}\n{% for part in m.content %}{{ part if part is string else "
        f"part.text if part.type == 'text' else '{placeholder}' }}}}{{% endfor %}}<|done|>{{% endfor %}}<|go|>a\n\n"
    )
    write_seeded_weights(folder, shapes)
    tokenizer = write_tokenizer(folder, template, SPECIAL)
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | (named if family == "gemma3" else {})
    files = {"config": config, "preprocessor_config": processor, "tokenizer_config": settings}
    files["processor_config"] = {"image_seq_length" if family == "gemma3" else "image_seq_len": 36}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return tokenizer
