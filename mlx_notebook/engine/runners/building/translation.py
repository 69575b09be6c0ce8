"""A config and its weights under the names that mlx-lm looks for, which are mostly those of transformers 4."""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any

import mlx.core as mx

from mlx_notebook.engine.loading.config_meaning import ConfigMeaning
from mlx_notebook.engine.loading.model_types import WRAPPERS, mlx_lm_type
from mlx_notebook.engine.runners.building.refusal import UnimplementedSetting

Settings = dict[str, Any]
# In these, mlx-lm takes every n-th layer for full attention, and has n under this name.
_PERIOD_NAMES = {
    **dict.fromkeys(("cohere2", "gemma3_text"), "sliding_window_pattern"),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), "full_attention_interval"),
}


def config_for_mlx_lm(config: Mapping[str, Any], meaning: ConfigMeaning, tensor_names: Collection[str]) -> Settings:
    """mlx-lm drops the keys that it does not know, so a setting is offered under each name that some family uses."""
    text = meaning.written | _rope_before_version_5(meaning)
    has_own_head = any("lm_head" in name for name in tensor_names)
    if meaning.parsed:
        # With no word on tying, mlx-lm may assume it, and throw the model's own output matrix away.
        tying = {"tie_word_embeddings": not has_own_head}
        text = {"rope_scaling": None} | meaning.settings | tying | text | _head_size(meaning.settings)
        text |= _of_the_family(meaning.settings)
    if config.get("model_type") in WRAPPERS:
        return copy.deepcopy(text) | {"unwrapped_from": config["model_type"], "tie_word_embeddings": not has_own_head}
    whole = text
    if config.get("text_config"):
        # For a model that can see, transformers keeps tying outside the text's config, and mlx-lm the vocabulary.
        text |= {"tie_word_embeddings": True} if config.get("tie_word_embeddings") and not has_own_head else {}
        whole = {key: text[key] for key in ["vocab_size"] if key in text} | {**config, "text_config": text}
    # mlx-lm changes some settings in place.
    return copy.deepcopy(whole) | {"model_type": mlx_lm_type(config.get("model_type", ""))}


def _rope_before_version_5(meaning: ConfigMeaning) -> Settings:
    rope = meaning.rope
    if not rope:
        return {}
    if meaning.has_rope_by_layer_type:
        # Some families insist on these. Any value will do, since their ropes are replaced.
        return dict.fromkeys(("rope_theta", "rope_local_base_freq"), 10_000.0)
    names = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}  # The second are GPT-NeoX's.
    settings = {name: rope[key] for key, other in names.items() if key in rope for name in (key, other)}
    scaling = None if rope["rope_type"] == "default" else rope | {"type": rope["rope_type"]}
    return settings | {"rope_scaling": scaling}


def _head_size(settings: Settings) -> Settings:
    """transformers works this out where it is not written."""
    width, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
    return {"head_dim": settings.get("head_dim") or width // heads} if width and isinstance(heads, int) else {}


def _of_the_family(settings: Settings) -> Settings:
    family, kinds = settings["model_type"], settings.get("layer_types") or []
    if family in _PERIOD_NAMES:
        period = kinds.index("full_attention") + 1 if "full_attention" in kinds else len(kinds) + 1
        if any((kind == "full_attention") != (number % period == 0) for number, kind in enumerate(kinds, 1)):
            raise UnimplementedSetting("layer_types", kinds)
        return {_PERIOD_NAMES[family]: period}
    if family == "exaone4":
        pattern = "".join("L" if kind == "sliding_attention" else "G" for kind in kinds)
        return {"sliding_window_pattern": pattern if settings["sliding_window"] else None}
    if family == "granitemoehybrid":
        return {"layer_types": ["attention" if kind in ("attention", "full_attention") else "mamba" for kind in kinds]}
    if family in ("gemma4_text", "gemma4_unified_text"):
        # Only the layers of full attention have sizes of their own.
        sizes: Settings = next(iter((settings.get("per_layer_config") or {}).values()), {})
        names = {"global_head_dim": "head_dim", "num_global_key_value_heads": "num_key_value_heads"}
        return {old: sizes.get(new, settings[new]) for old, new in names.items()}
    if family == "mimo_v2_flash":
        return {"sliding_window_size": settings["sliding_window"]}
    if family == "lfm2":
        return {"block_dim": settings["hidden_size"]}
    return {}


def weights_for_mlx_lm(model_type: str, weights: dict[str, mx.array]) -> dict[str, mx.array]:
    if model_type in WRAPPERS:
        # Each is stored under transformers' name or mlx-vlm's. The rest are the vision encoder's.
        found = {
            name: re.fullmatch(r"(model\.text_model\.|language_model\.|(?=lm_head))(.*)", name) for name in weights
        }
        inner = {match[2]: weights[name] for name, match in found.items() if match}
        return {name if name.startswith("lm_head") else f"model.{name}": weight for name, weight in inner.items()}
    if model_type != "gpt_oss":
        return weights
    # mlx-lm knows gpt-oss's experts only as they are stored when quantised, which is transposed.
    experts = [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    others = {name: weight for name, weight in weights.items() if name not in experts}
    return others | {f"{name}.weight": weights[name].swapaxes(-1, -2) for name in experts}
