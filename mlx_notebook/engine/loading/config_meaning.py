"""Where mlx-lm would read a llama-shaped model's config otherwise than transformers, which wrote it, does."""

from collections.abc import Collection
from typing import Any

LLAMA_SHAPED = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
# mlx-lm computes as if these settings had these values, whatever the config says.
ASSUMED = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_sliding_window": False,
    "attention_factor": None,
    "truncate": True,
}


def corrections(config: dict[str, Any], tensor_names: Collection[str]) -> dict[str, Any]:
    """The settings to lay over a config, so that mlx-lm builds the model that it means."""
    if config.get("model_type") not in LLAMA_SHAPED:
        return {}
    settings: dict[str, Any] = {}
    if rope := _rope_settings(config):
        # mlx-lm looks for these only where transformers kept them before its version 5.
        settings["rope_scaling"] = rope
        if rope.get("rope_theta") is not None:
            settings["rope_theta"] = rope["rope_theta"]
        if "yarn" in (rope.get("rope_type"), rope.get("type")) and (length := config.get("max_position_embeddings")):
            rope.setdefault("original_max_position_embeddings", length)
    if "tie_word_embeddings" not in config and "lm_head.weight" in tensor_names:
        # mlx-lm would assume that they are tied, and throw the model's own output matrix away.
        settings["tie_word_embeddings"] = False
    return settings


def window_of_every_layer(config: dict[str, Any]) -> int | None:
    """Mistral's sliding window, if a prompt can outgrow it. mlx-lm uses a window only where `layer_types` says so."""
    window = config.get("sliding_window")
    if config.get("model_type") != "mistral" or config.get("layer_types") or not window:
        return None
    return window if window < config.get("max_position_embeddings", float("inf")) else None


def ignored_settings(config: dict[str, Any]) -> list[str]:
    """Each setting that changes this model's results and that mlx-lm does not implement, as "name = value"."""
    if config.get("model_type") not in LLAMA_SHAPED or config.get("model_file"):
        return []
    settings = config | _rope_settings(config)
    return [f"{key} = {settings[key]}" for key, value in ASSUMED.items() if settings.get(key) not in (None, value)]


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    return dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
