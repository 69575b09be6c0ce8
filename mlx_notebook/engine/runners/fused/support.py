"""Which configs the fused runner implements. Whatever is not known here sends a model to the mlx-lm runner."""

from typing import Any

from mlx_notebook.engine.loading.config_meaning import ConfigMeaning
from mlx_notebook.engine.runners.building.refusal import INERT, names_read_by
from mlx_notebook.engine.runners.building.windows import windows_meant

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
# These were checked when the network was built, or show in its layers and arrays, which are checked as they are packed.
CHECKED_ELSEWHERE = {
    *("hidden_act", "partial_rotary_factor", "rope_parameters", "use_sliding_window", "max_window_layers"),
    *("sliding_window", "attention_bias", "mlp_bias", "head_dim", "quantization", "quantization_config"),
}
ONLY_VALUES = {"rope_interleaved": False, "use_mrope": False}


class UnsupportedError(Exception):
    """The fused runner cannot run this model. The message names what it lacks, to follow "does not implement"."""


def check_family(config: dict[str, Any]) -> None:
    if config.get("model_file"):
        raise UnsupportedError("a model's own code")
    if (family := config.get("model_type")) not in FAMILIES:
        raise UnsupportedError(f"the {family} architecture")


def check_settings(meaning: ConfigMeaning, network: Any) -> None:
    """Check every key of a config, given the network that was built from it."""
    if any(windows_meant(meaning) or ()):
        raise UnsupportedError(f"sliding_window = {meaning.settings['sliding_window']}")
    if meaning.short_rope_tokens:
        raise UnsupportedError("longrope")
    built_from = names_read_by(network)
    for key, value in meaning.written.items():
        if value is not None and not _is_implemented(key, value, built_from):
            raise UnsupportedError(f"{key} = {str(value):.60}")


def _is_implemented(key: str, value: Any, built_from: set[str]) -> bool:
    if key == "layer_types":
        return set(value) == {"full_attention"}
    if key in ONLY_VALUES:
        return bool(value == ONLY_VALUES[key])
    return key in built_from or key in CHECKED_ELSEWHERE or bool(INERT.fullmatch(key))
