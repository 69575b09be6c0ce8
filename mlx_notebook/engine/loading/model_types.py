"""Finding mlx-lm's code for a config's `model_type`."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from mlx_lm.utils import MODEL_REMAPPING

from mlx_notebook.protocol.errors import ChatError

OPT_IN = "If you trust it, run mn.configure(trust_remote_code=True) first."
# transformers has other names for these when their language model is saved without the vision encoder.
_TEXT_ONLY = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
# mlx-lm does not know these vision families, but it knows the language model inside them.
WRAPPERS = ("idefics3", "smolvlm")


def mlx_lm_type(model_type: str) -> str:
    return _TEXT_ONLY.get(model_type, model_type)


def check_model_type(name: str, config: Mapping[str, Any], trust_remote_code: bool) -> None:
    """Raise ChatError if there is no code that may run this model. It needs no file but config.json."""
    if config.get("model_file"):
        if not trust_remote_code:
            raise ChatError(f"{name} runs code from its repository. {OPT_IN}")
        return
    if not isinstance(model_type := config.get("model_type"), str):
        raise ChatError(f"The config.json of {name} has no model_type. Give a model in Hugging Face or MLX format.")
    module = MODEL_REMAPPING.get(model_type) or mlx_lm_type(model_type)
    if model_type not in WRAPPERS and ("." in module or not importlib.util.find_spec(f"mlx_lm.models.{module}")):
        raise ChatError(
            f"{name} has the model_type {model_type!r}, which mlx-lm cannot run. "
            "Use another model, or run this one on a server and give --base-url."
        )
