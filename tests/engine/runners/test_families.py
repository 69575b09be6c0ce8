import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from support.by_hand import ByHand, files_of, ids, text
from support.tiny import FAMILIES, LLAMA, SLIDING, assert_matches_cold, reference, write_adapter, write_model

import mlx_notebook as mn
from mlx_notebook.console.wording import status_report

WORDS = {"regex": "[a-z]{40}", "max_tokens": 12}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_reuse_on_a_follow_up_after_undo_and_in_a_fork(family, family_model, each_runner):
    folder = family_model(family)
    session = mn.Session(folder, system="A system prompt that is longer than the window.")
    first = session.send("First question", **WORDS)
    second = session.send("Second question", **WORDS)
    assert second.usage.cached_tokens >= first.usage.prompt_tokens + 11
    session.undo()
    redone = session.send("Another second question", **WORDS)
    assert redone.usage.cached_tokens >= first.usage.prompt_tokens + 12
    forked = session.fork().send("Third question", **WORDS)
    assert forked.usage.cached_tokens >= redone.usage.prompt_tokens + 11
    session.reset()
    again = session.send("First question", **WORDS)
    assert again.usage.cached_tokens == again.usage.prompt_tokens - 1
    for reply in (first, second, redone, forked, again):
        assert_matches_cold(reference(folder), reply.prompt_ids, reply.tokens)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_requests_that_arrive_together_prefill_their_prefix_once(family, family_model, each_runner):
    engine, shared = ByHand(), "A long shared document. " * 8
    feeds = [engine.send(family_model(family), f"{shared}{index}?", max_tokens=6) for index in range(5)]
    engine.step(5)
    assert max(len(batch.rows) for batch in engine.scheduler.batches) == 5
    engine.run()
    assert [feed.cached_tokens > len(shared) for feed in feeds] == [False, True, True, True, True]
    for feed in feeds:
        assert_matches_cold(reference(family_model(family)), feed.prompt_ids, feed.tokens)


def test_a_sliding_cache_is_trimmed_below_its_window(tmp_path, each_runner):
    folder, engine = write_model(tmp_path, SLIDING | {"sliding_window": 200}), ByHand()
    engine.ask(folder, "x" * 50 + "y" * 50, max_tokens=3)
    branch = engine.ask(folder, "x" * 50 + "z" * 170, max_tokens=8)
    assert branch.cached_tokens == 53
    assert_matches_cold(reference(folder), branch.prompt_ids, branch.tokens)


def test_a_model_that_cannot_batch_is_interleaved_and_status_says_so(tmp_path):
    folder = write_model(tmp_path, GEMMA2)
    engine = ByHand()
    feeds = [engine.send(folder, prompt, **WORDS) for prompt in ("one", "two")]
    engine.step(4)
    assert [len(batch.rows) for batch in engine.scheduler.batches] == [1, 1]
    assert all(feed.tokens and not feed.ending for feed in feeds)
    engine.run()
    for feed in feeds:
        assert_matches_cold(reference(folder), feed.prompt_ids, feed.tokens)
    assert mn.Session(folder).send("Hi", **WORDS).text
    assert "cannot batch" in status_report(mn.status(), "off")


def test_quantised_weights_load(tmp_path):
    folder = write_model(tmp_path)
    network = reference(folder)
    nn.quantize(network, group_size=32, bits=4)
    mx.eval(network.parameters())
    mx.save_safetensors(f"{folder}/model.safetensors", dict(tree_flatten(network.parameters())))
    config = json.loads(Path(folder, "config.json").read_text()) | {"quantization": {"group_size": 32, "bits": 4}}
    Path(folder, "config.json").write_text(json.dumps(config))
    reply = mn.Session(folder).send("Hello", **WORDS)
    assert_matches_cold(network, reply.prompt_ids, reply.tokens)


def test_different_weights_never_share_a_cache(tiny, tmp_path):
    prompt = "The same prompt for every one of them"
    base = mn.Session(tiny).send(prompt, **WORDS)
    assert_matches_cold(reference(tiny), base.prompt_ids, base.tokens)
    for seed in (1, 2):  # the second time, the adapter is trained again in the same folder
        adapted = write_adapter(tmp_path / "lora", tiny, seed)
        reply = mn.Session(tiny, adapter_path=tmp_path / "lora").send(prompt, **WORDS)
        assert reply.usage.cached_tokens == 0
        assert reply.tokens[0].logprob != base.tokens[0].logprob
        assert_matches_cold(adapted, reply.prompt_ids, reply.tokens)
    assert len(mn.status().models) == 2


def test_two_models_decode_in_the_same_steps(tiny, tmp_path):
    other, engine = write_model(tmp_path, SLIDING, seed=1), ByHand()
    alone = [ids(ByHand().ask(folder, "Hello", **WORDS)) for folder in (tiny, other)]
    feeds = [engine.send(folder, "Hello", **WORDS) for folder in (tiny, other)]
    engine.step(4)
    assert all(text(feed) and not feed.ending for feed in feeds)
    engine.run()
    assert [ids(feed) for feed in feeds] == alone


GEMMA2 = LLAMA | {"model_type": "gemma2", "head_dim": 16, "query_pre_attn_scalar": 16}
DEEPSEEK_V41 = {
    "model_type": "deepseek_v41",
    **dict.fromkeys(["hidden_size", "moe_intermediate_size"], 32),
    **dict.fromkeys(["head_dim", "q_lora_rank", "o_lora_rank", "index_head_dim", "sliding_window"], 16),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "o_groups", "index_n_heads", "hc_mult"], 2),
    "qk_rope_head_dim": 8,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "hc_sinkhorn_iters": 2,
    "compress_ratios": [0, 2],
    "kv_source_layer_ids": [1],
    "index_source_layer_ids": [1],
}


def test_a_mask_that_only_happens_to_fit_two_rows_does_not_count_as_batching(tmp_path):
    folder, engine = write_model(tmp_path, GEMMA2), ByHand()
    feeds = [engine.send(folder, prompt, **WORDS) for prompt in ("Short", "A much longer prompt than that")]
    engine.run()
    for feed in feeds:
        assert_matches_cold(reference(folder), feed.prompt_ids, feed.tokens)


@pytest.mark.slow
def test_a_models_own_kind_of_cache_is_reused_and_its_growth_is_counted(tmp_path):
    folder, engine = write_model(tmp_path, DEEPSEEK_V41), ByHand()
    first, *again = (engine.ask(folder, "A prompt that is longer than the window", **WORDS) for _ in range(3))
    for feed in again:
        assert feed.cached_tokens == len(first.prompt_ids) - 1 and ids(feed) == ids(first)
    (model,) = engine.scheduler.models.values()
    runner, layers = model.runner, model.runner.new_cache().layers
    runner.run_network(mx.array([[0] * 2000]), layers)
    assert runner.cache_bytes(10) < sum(layer.nbytes for layer in layers) <= runner.cache_bytes(2000)


def test_a_checkpoint_keeps_only_the_window(tmp_path, on_mlx_lm):
    folder, engine = write_model(tmp_path, SLIDING), ByHand()
    engine.ask(folder, "x" * 200, max_tokens=1)
    again = engine.ask(folder, "x" * 200, **WORDS)
    (model,) = engine.scheduler.models.values()
    checkpoint = engine.scheduler.store.match(model.weights, list(again.prompt_ids[:-1])).checkpoint
    assert {state[0].shape[2] for state in checkpoint.state.by_layer.values()} == {SLIDING["sliding_window"]}
    assert_matches_cold(reference(folder), again.prompt_ids, again.tokens)


def test_a_stretched_context_is_read_from_either_form_of_config(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    for key in ("rope_scaling", "rope_parameters"):
        assert files_of(write_model(tmp_path / key, LLAMA | {key: yarn, "text_config": None})).context == 16384
