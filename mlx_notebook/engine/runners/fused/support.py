"""Which configs the fused runner implements. Whatever is not known here sends a model to the mlx-lm runner."""

import dataclasses
import re
from typing import Any

from mlx_notebook.engine.loading.config_meaning import ASSUMED, LLAMA_SHAPED

# These say how a model was trained, saved or sampled from, and have no part in its forward pass.
INERT = re.compile(
    r"""_.* | .*_token_ids? | .*_version | .*_dropout | unsloth.* | transformers\.js_config | architectures | auto_map
    | (torch_)?dtype | use_cache | initializer_range | pretraining_tp | is_llama_config | gradient_checkpointing
    | (max|min)_length | max_new_tokens | do_sample | temperature | top_[kp] | repetition_penalty | model_name
    | output_attentions | output_hidden_states | return_dict | max_window_layers""",
    re.VERBOSE,
)
# These show in the checkpoint's arrays or in mlx-lm's layers, and both of those are checked when they are packed.
CHECKED_LATER = {"attention_bias", "mlp_bias", "head_dim", "quantization", "quantization_config", "rope_parameters"}
# These are implemented at one value only.
ONLY_VALUES = ASSUMED | {"use_mrope": False}
# The settings of each kind of rope scaling that mlx-lm's tables take into account.
ROPE_SETTINGS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "yarn": {"factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "original_max_position_embeddings"},
}


class UnsupportedError(Exception):
    """The fused runner cannot run this model. The message names what it lacks, to follow "does not implement"."""


def check_family(config: dict[str, Any]) -> None:
    if config.get("model_file"):
        raise UnsupportedError("a model's own code")
    if (family := config.get("model_type")) not in LLAMA_SHAPED:
        raise UnsupportedError(f"the {family} architecture")


def check_settings(config: dict[str, Any], arguments: Any) -> None:
    """Check every key of a config. `arguments` is the dataclass of those that mlx-lm built its network from."""
    built_from = {field.name for field in dataclasses.fields(arguments)}
    for key, value in config.items():
        if value is not None and not _is_implemented(key, value, config, built_from):
            raise UnsupportedError(f"{key} = {str(value):.60}")


def _is_implemented(key: str, value: Any, config: dict[str, Any], built_from: set[str]) -> bool:
    if key == "sliding_window":
        return config.get("use_sliding_window") is False or value >= config.get("max_position_embeddings", float("inf"))
    if key == "layer_types":
        return set(value) == {"full_attention"}
    if key == "rope_scaling":
        known = ROPE_SETTINGS.get(value.get("type") or value.get("rope_type", "default"))
        return known is not None and set(value) <= known | {"type", "rope_type", "rope_theta"}
    if key in ONLY_VALUES:
        return bool(value == ONLY_VALUES[key])
    return key in built_from or key in CHECKED_LATER or bool(INERT.fullmatch(key))
