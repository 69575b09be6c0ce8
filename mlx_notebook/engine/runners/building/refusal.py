"""Refusing a model whose config asks for something that its network would not do."""

import dataclasses
import re
from typing import Any

import mlx.nn as nn

from mlx_notebook.engine.loading.config_meaning import ConfigMeaning

# These say how a model was trained, saved or sampled from, and have no part in its forward pass.
INERT = re.compile(
    r"""_.* | .*_token_ids? | .*_version | .*dropout.* | .*pdrop | unsloth.* | transformers\.js_config | architectures
    | auto_map | .*dtype | use_cache | .*init(ializer)?_.* | pretraining_tp | is_llama_config | gradient_checkpointing
    | (max|min)_length | max_new_tokens | do_sample | temperature | top_[kp] | repetition_penalty | model_name
    | output_.* | return_dict | .*loss.* | .*jitter.* | summary_.* | mtp_.* | num_nextn_predict_layers | is_decoder
    | num_logits_to_keep | use_mamba.* | use_associative_scan | (mamba_)?chunk_size | .*_in_fp32 | .*upcast.*
    | time_step_(scale|min|max|floor) | linear_(a_log|dt)_.* | rescale_prenorm_residual | moe_shared_expert_overlap
    | model_max_length""",
    re.VERBOSE,
)
# These decide which weights there are and their shapes, so if one is misread the weights do not load.
_SHOWN_BY_WEIGHTS = re.compile(
    r""".*bias | .*(_dim|_width|_rank|_heads|expand) | (?!.*(chunk|window|block)).*_size | n_inner | num_hidden_layers
    | .*num_(local_)?experts | n_routed_experts | mlp_(layer_types|only_layers) | first_k_dense_replace
    | decoder_sparse_step | qk_layernorm | tie_word_embeddings""",
    re.VERBOSE,
)
# Ropes, windows and the context each have a check of their own.
_CHECKED_ELSEWHERE = re.compile(
    r"""rope_parameters | .*sliding_window.* | max_window_layers | .*layer_types | global_attn_every_n_layers
    | .*max_(position_embeddings|seq_len)""",
    re.VERBOSE,
)


class UnimplementedSetting(Exception):
    """Its message is the setting, as "name = value"."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(f"{name} = {str(value):.100}")


def names_read_by(network: nn.Module) -> set[str]:
    """The settings that a network was built from. mlx-lm's modules keep them in dataclasses."""
    held = (value for module in network.modules() for value in vars(module).values())
    return {field.name for value in held if dataclasses.is_dataclass(value) for field in dataclasses.fields(value)}


def check_unread_settings(meaning: ConfigMeaning, names_read: set[str]) -> None:
    """Where mlx-lm does not read one of a family's settings, it implements the default. Raise for any other value."""
    aliases = meaning.parsed.attribute_map if meaning.parsed else {}
    names_read = names_read | {aliases.get(name, name) for name in names_read}
    for name in meaning.family_settings:
        is_harmless = any(names.fullmatch(name) for names in (INERT, _SHOWN_BY_WEIGHTS, _CHECKED_ELSEWHERE))
        # This value concerns only the tokens of images, which we do not give to the families that have it.
        is_harmless |= (name, meaning.written[name]) == ("use_bidirectional_attention", "vision")
        if not (name in names_read or is_harmless or meaning.is_default(name)):
            raise UnimplementedSetting(name, meaning.written[name])
