"""A config means here what it means to transformers, which wrote it, or the model is refused."""

import json
from pathlib import Path

import pytest
from support.by_hand import ByHand
from support.fused import YARN_ROPE, write_fused_model
from support.tiny import LLAMA, assert_matches_cold, reference, write_model

import mlx_notebook as mn
from mlx_notebook.engine.loading.config_meaning import ConfigMeaning
from mlx_notebook.engine.runners.building.windows import windows_meant

LINEAR = {"rope_type": "linear", "factor": 2.0}


def rewrite_config(folder, changes):
    """A value of None removes its key."""
    path = Path(folder, "config.json")
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


@pytest.mark.parametrize(
    ("family", "meant", "written"),
    [
        ("llama", {"rope_scaling": YARN_ROPE}, {"rope_scaling": None, "rope_theta": None, "rope_parameters": YARN_ROPE | {"rope_theta": 500.0}}),
        ("qwen2", {"rope_scaling": YARN_ROPE}, {"rope_scaling": None, "rope_theta": None, "rope_parameters": YARN_ROPE | {"rope_theta": 500.0}}),
        ("llama", {"rope_scaling": LINEAR}, {"rope_theta": None, "rope_scaling": LINEAR | {"rope_theta": 500.0}}),
        ("llama", {"rope_scaling": None}, {"rope_theta": 1e4, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
        ("qwen2", {"rope_scaling": YARN_ROPE}, {"max_position_embeddings": 64, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("llama", {"tie_word_embeddings": False}, {"tie_word_embeddings": None}),
        ("llama", {"tie_word_embeddings": True}, {"tie_word_embeddings": None}),
    ],
    ids=["llama 5", "qwen2 5", "nested base", "two bases", "yarn length", "own head", "no head"],
)  # fmt: skip
def test_another_way_to_write_a_setting_gives_the_same_model(tmp_path, family, meant, written, each_runner):
    plain, other = (write_fused_model(tmp_path / name, family, rope_theta=500.0, **meant) for name in "ab")
    rewrite_config(other, written)
    engine = ByHand()
    feed = engine.ask(other, "A prompt of some length", regex="[a-z]{9}")
    assert_matches_cold(reference(plain), feed.prompt_ids, feed.tokens)
    assert [model.runner for model in engine.scheduler.status().models] == [each_runner.name]


@pytest.mark.parametrize(("family", "sees_the_start"), [("mistral", False), ("llama", True)])
def test_mistrals_sliding_window_applies_to_every_layer(tmp_path, family, sees_the_start):
    folder, engine = write_model(tmp_path), ByHand()
    rewrite_config(folder, {"model_type": family, "sliding_window": 8})
    # Two layers with this window reach 14 tokens back.
    one, other = (engine.ask(folder, start * 20 + "x" * 14, max_tokens=1).tokens[0].logprob for start in "ab")
    assert (abs(one - other) > 1e-3) == sees_the_start


KLEAR = {
    **LLAMA, "model_type": "Klear", "attention_bias": False, "mlp_only_layers": [0, 1], "num_experts": 2,
    "num_experts_per_tok": 1, "decoder_sparse_step": 1, "n_shared_experts": 1, "moe_intermediate_size": 32,
    "norm_topk_prob": True, "rope_theta": 500.0,
}  # fmt: skip
GEMMA3 = LLAMA | {"model_type": "gemma3_text", "head_dim": 16, "sliding_window": 8, "sliding_window_pattern": 2}


@pytest.mark.parametrize(
    ("config", "written", "named"),
    [
        (LLAMA, {"hidden_act": "gelu"}, "hidden_act = gelu"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        (LLAMA, {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        (LLAMA | {"model_type": "starcoder2"}, {"rope_parameters": {"rope_type": "next_years"}}, "rope_type = next_years"),
        (LLAMA | {"model_type": "starcoder2"}, {"hidden_act": "relu"}, "hidden_act = relu"),
        (GEMMA3, {"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30.0"),
        (GEMMA3, {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types = "),
        (KLEAR, {"rope_scaling": LINEAR}, "rope_scaling = .*linear"),
    ],
)  # fmt: skip
def test_a_setting_that_mlx_lm_would_ignore_is_refused_by_name(tmp_path, config, written, named):
    rewrite_config(folder := write_model(tmp_path, config), written)
    with pytest.raises(mn.ChatError, match=f"sets {named}.* which mlx-lm does not implement"):
        _ = mn.Session(folder).send("Hi", choice=["ok"]).text


def test_a_quirk_of_types_loses_no_setting_and_a_config_that_cannot_be_read_is_refused(tmp_path):
    quirks = {"max_position_embeddings": 256.0, "use_cache": None, "pad_token_id": [0]}
    meaning = ConfigMeaning(LLAMA | quirks | {"model_type": "mistral", "sliding_window": 8})
    assert windows_meant(meaning) == [8, 8]
    rewrite_config(folder := write_model(tmp_path), {"rms_norm_eps": "small"})
    assert "rms_norm_eps" in str(mn.Session(folder).send("Hi").error)


def test_a_family_that_transformers_lacks_keeps_its_rope_base(tmp_path):
    old, new = (write_model(tmp_path / name, KLEAR) for name in "ab")
    rewrite_config(new, {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}})
    feed = ByHand().ask(new, "A prompt of some length", regex="[a-z]{9}")
    assert_matches_cold(reference(old), feed.prompt_ids, feed.tokens)


def test_plamo3_gives_the_same_with_a_cache_as_without_past_its_window(tmp_path):
    config = LLAMA | {"model_type": "plamo3", "head_dim": 16, "window_size": 8, "sliding_window_pattern": 2}
    folder = write_model(tmp_path, config)
    feed = ByHand().ask(folder, "A prompt that is longer than the window", regex="[a-z]{9}")
    assert_matches_cold(reference(folder), feed.prompt_ids, feed.tokens)


def test_settings_at_their_defaults_or_for_training_are_accepted(tmp_path):
    ordinary = {"hidden_act": "silu", "use_sliding_window": False, "attention_dropout": 0.1, "initializer_range": 0.5}
    assert mn.Session(write_model(tmp_path, LLAMA | ordinary)).send("Hi", choice=["ok"]).text == "ok"
    assert not mn.status().notice
