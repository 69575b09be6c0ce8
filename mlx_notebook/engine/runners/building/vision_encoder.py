"""Building mlx-vlm's model for its vision encoder alone."""

import copy
import re
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.loading.model_types import WRAPPERS
from mlx_notebook.engine.runners.building.family_fixes import override_call


def load_encoder_lazily(files: ModelFiles) -> Any:
    """A model whose `get_input_embeddings` gives an image's features, and zeros for text. It raises as mlx-vlm does."""
    from mlx_vlm import utils

    config = _config_for_mlx_vlm(files)
    family, _ = utils.get_model_and_args(config)
    settings = utils.update_module_configs(family.ModelConfig.from_dict(config), family, config, ["text", "vision"])
    model = family.Model(settings)
    weights = {
        _as_in_version_4(name): weight for path in files.weight_files for name, weight in mx.load(str(path)).items()
    }
    weights = utils.sanitize_weights(family.VisionModel, utils.sanitize_weights(model, weights), settings.vision_config)
    weights = {name: weight for name, weight in weights.items() if not name.startswith("language_model.")}
    model.language_model.pop("lm_head", None)
    decoder = model.language_model.get("model", model.language_model)
    decoder.layers, decoder.norm = [], None
    decoder.embed_tokens = lambda ids: mx.zeros((*ids.shape, settings.text_config.hidden_size), _float_type(model))
    utils.load_model_weights(model, config, weights, files.folder, lazy=True)
    if "vision_model" in model:
        # Given a mask, Idefics3's encoder rounds some patches into their neighbours' places. Our tiles need none.
        override_call(model.vision_model.embeddings, _without_mask)
    return model


def _config_for_mlx_vlm(files: ModelFiles) -> dict[str, Any]:
    """Its language model is built and never run, so any rope will do. Some families look for it at the top level."""
    text = files.meaning.settings | {"rope_theta": 1.0, "rope_scaling": None}
    text |= {key: files.config[key] for key in ["mm_tokens_per_image"] if key in files.config}
    # It does not know the names that transformers 5 gives to the encoders.
    kind = "idefics3" if files.config["model_type"] in WRAPPERS else files.config["model_type"]
    parts = {"text_config": text, "vision_config": files.config["vision_config"] | {"model_type": kind}}
    return copy.deepcopy(text | files.config | {"rope_scaling": None} | parts)


def _as_in_version_4(name: str) -> str:
    """transformers 5 saves Gemma's encoder one level higher."""
    return re.sub(r"^vision_tower\.(?=embeddings|encoder|post_layernorm)", "vision_tower.vision_model.", name)


def _float_type(model: Any) -> mx.Dtype:
    """Some encoders give the pixels the type of the text's embeddings."""
    return next(array.dtype for _, array in tree_flatten(model.parameters()) if mx.issubdtype(array.dtype, mx.floating))


def _without_mask(_: Any, embed: Any, pixels: mx.array, mask: Any = None) -> mx.array:
    return embed(pixels)
