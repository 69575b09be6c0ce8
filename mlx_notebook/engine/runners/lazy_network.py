"""Building mlx-lm's network for a model, which is where both runners start."""

from typing import Any

from mlx_lm.utils import load_model

from mlx_notebook.engine.loading.model_files import ModelFiles

# For these, mlx-lm reads only the rope settings that transformers wrote before its version 5.
OLD_ROPE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


def load_lazily(files: ModelFiles) -> tuple[Any, dict[str, Any]]:
    """The network, whose weights are checked but not yet read, and the config that it was built from."""
    return load_model(
        files.folder,
        lazy=True,
        model_config=_old_rope_settings(files.config),
        trust_remote_code=files.trust_remote_code,
    )


def _old_rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """`rope_parameters` under its earlier names. Without them, mlx-lm would use its default base in silence."""
    parameters = config.get("rope_parameters")
    if not parameters or config.get("model_type") not in OLD_ROPE_FAMILIES:
        return {}
    settings = {"rope_theta": parameters.get("rope_theta"), "rope_scaling": parameters}
    return {key: value for key, value in settings.items() if value is not None and config.get(key) is None}
