"""A config means here what it means to transformers, which wrote it, or the user is told that it does not."""

import json
from pathlib import Path

import pytest
from support.by_hand import ByHand
from support.fused import YARN_ROPE, write_fused_model
from support.tiny import LLAMA, assert_matches_cold, reference, write_model

import mlx_notebook as mn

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


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act = gelu"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"rope_scaling": YARN_ROPE | {"attention_factor": 2.0}}, "attention_factor = 2.0"),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 8}, "use_sliding_window = True"),
    ],
)
def test_a_setting_that_no_runner_implements_is_reported(tmp_path, setting, named):
    session = mn.Session(write_model(tmp_path, LLAMA | setting))
    with pytest.warns(RuntimeWarning, match=f"Replies may be wrong: .* sets {named}"):
        assert session.send("Hi", choice=["ok"]).text == "ok"
    assert named in mn.status().notice


def test_ordinary_settings_are_not(tmp_path):
    ordinary = {"hidden_act": "silu", "use_sliding_window": False, "rope_scaling": YARN_ROPE | {"truncate": True}}
    assert mn.Session(write_model(tmp_path, LLAMA | ordinary)).send("Hi", choice=["ok"]).text == "ok"
    assert not mn.status().notice
