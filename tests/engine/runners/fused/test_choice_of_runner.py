import math
from pathlib import Path

import numpy as np
import pytest
from support.by_hand import ByHand, files_of
from support.fused import on_linux_cpus, write_fused_model
from support.tiny import CONFIGS, write_model

import mlx_notebook as mn
from mlx_notebook.console.wording import status_report
from mlx_notebook.engine.loading.device import Device
from mlx_notebook.engine.runners.cpu import compiler, kernels
from mlx_notebook.engine.runners.fused import families
from mlx_notebook.engine.runners.selection import load_runner

pytestmark = on_linux_cpus
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}


def status_of(folder):
    return load_runner(files_of(folder)).status


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (CONFIGS["mamba2"], "the mamba2 architecture"),
        (CONFIGS["qwen3_5"] | EXPERTS, "mixtures of experts"),
    ],
)
def test_what_is_not_implemented_sends_the_model_to_mlx_lm(tmp_path, config, named):
    status = status_of(write_model(tmp_path, config))
    assert status.runner == "mlx-lm" and f"does not implement {named}" in status.runner_reason


def test_so_do_weights_that_the_description_did_not_take(tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "gemma3_text", families.Family())
    status = status_of(write_model(tmp_path, CONFIGS["gemma3_text"]))
    assert status.runner == "mlx-lm" and status.runner_reason.endswith("pre_feedforward_layernorm.weight")


@pytest.mark.parametrize(
    ("last_layer", "named"),
    [({"bits": 6, "group_size": 64}, "6-bit weights in groups of 64"), ({"mode": "mxfp4"}, "mxfp4 weights")],
)
def test_so_does_one_layer_in_another_format(tmp_path, last_layer, named):
    folder = write_fused_model(tmp_path, quantise=lambda path: last_layer if path.endswith("1.mlp.down_proj") else True)
    assert status_of(folder).runner_reason.endswith(named)
    assert ByHand().ask(folder, "Hi", choice=["ok"]).finished


# Published configs have these keys, with these values, beside those that decide a model's sizes.
OF_ANY_FAMILY = {
    "_name_or_path": "a/b", "attention_dropout": 0.0, "bos_token_id": 1, "initializer_range": 0.02, "use_cache": True,
    "torch_dtype": "bfloat16", "transformers_version": "4.42.3", "transformers.js_config": {}, "unsloth_fixed": True,
    "quantization_config": {"group_size": 64, "bits": 4, "mode": "affine"}, "a_key_from_next_year": 3,
}  # fmt: skip
PUBLISHED = {
    "llama": {"hidden_act": "silu", "is_llama_config": True, "pretraining_tp": 1, "rope_interleaved": False},
    "qwen2": {"sliding_window": 64, "use_sliding_window": False, "max_window_layers": 1, "use_mrope": False},
    "mistral": {"sliding_window": 4096, "hidden_act": "silu"},
    "granite": {"hidden_act": "silu", "rope_scaling": None, "pad_token_id": 0},
    "gemma3_text": {
        "attention_bias": False, "attn_logit_softcapping": None, "final_logit_softcapping": None,
        "cache_implementation": "hybrid", "hidden_activation": "gelu_pytorch_tanh", "eos_token_id": [1, 106],
        "use_bidirectional_attention": False, "_sliding_window_pattern": 2, "rope_local_base_freq": 10000,
    },
    "phi3": {
        "attention_bias": False, "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}, "embd_pdrop": 0.0,
        "full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False, "resid_pdrop": 0.0,
        "sliding_window": 262144, "original_max_position_embeddings": 4096, "hidden_act": "silu",
    },
    "lfm2": {
        "block_mlp_init_scale": 1.0, "block_norm_eps": 1e-05, "block_out_init_scale": 1.0, "block_use_swiglu": True,
        "block_use_xavier_init": True, "conv_dim": 192, "conv_dim_out": 192, "conv_use_xavier_init": True,
        "num_heads": 6, "use_pos_enc": True, "tie_embedding": True, "full_attn_idxs": None,
        "layer_types": ["conv", "full_attention", "conv"],
    },
    "qwen3_5": {
        "attn_output_gate": True, "mamba_ssm_dtype": "float32", "mlp_only_layers": [], "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False, "output_gate_type": "swish", "hidden_act": "silu",
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
                            "mrope_interleaved": True, "mrope_section": [3, 3, 2]},
    },
}  # fmt: skip


@pytest.mark.parametrize("family", PUBLISHED)
def test_keys_that_published_configs_carry_and_that_change_nothing_are_accepted(tmp_path, family):
    assert (
        status_of(write_fused_model(tmp_path, family, "4-bit", **OF_ANY_FAMILY | PUBLISHED[family])).runner == "fused"
    )


@pytest.mark.parametrize("setting", [{"hidden_activation": "relu"}, {"final_logit_softcapping": 30.0}])
def test_a_key_that_would_change_something_is_refused(tmp_path, setting):
    with pytest.raises(mn.ChatError, match=next(iter(setting))):
        status_of(write_fused_model(tmp_path, "gemma3_text", **setting))


def test_status_says_which_runner_each_model_has_and_why(tiny, tmp_path):
    for folder in tiny, write_model(tmp_path, CONFIGS["mamba2"]):
        assert mn.Session(folder).send("Hi", choice=["ok"]).text == "ok"
    report = status_report(mn.status(), "off")
    assert f"on the fused runner: it implements this model; {kernels.best_form().name} on " in report
    assert "on the mlx-lm runner: the fused runner does not implement the mamba2 architecture" in report


@pytest.mark.parametrize("precision", ["bfloat16", "8-bit", "4-bit"])
@pytest.mark.parametrize("family", ["smollm3", "phi3", "lfm2"])
def test_weights_take_about_as_much_as_their_file(tmp_path, family, precision):
    folder = write_fused_model(tmp_path, family, precision, hidden_size=192, intermediate_size=128, head_dim=64)
    assert 1 <= status_of(folder).weight_bytes / Path(folder, "model.safetensors").stat().st_size + 0.03 < 1.15


def test_rows_of_a_batch_hold_their_shared_prefix_once(tiny):
    engine, document = ByHand(), "A long shared document. " * 40
    feeds = [engine.send(tiny, f"{document}{n}", regex="[a-z]{200}") for n in range(8)]
    while not all(feed.tokens for feed in feeds):
        engine.step()
    (batch,) = engine.scheduler.batches
    held = sum(2 * page.keys.nbytes for page in {page for row in batch.rows for page in row.cache.pages})
    assert len(batch.rows) == 8 and held <= batch.reserved_bytes() < 2 * batch.model.runner.cache_bytes(len(document))


def test_rows_start_together_on_a_prefix_that_the_budget_holds_only_twice(tiny, passes):
    document = "A long shared document. " * 80
    engine = ByHand(cache_bytes=int(2.7 * load_runner(files_of(tiny)).cache_bytes(len(document))))
    feeds = [engine.send(tiny, f"{document}{n}", regex="[a-z]{4}", background=True) for n in range(8)]
    engine.run()
    assert all(feed.finished for feed in feeds) and max(rows for rows, _ in passes) >= 7
    assert sum(rows * length for rows, length in passes) < 1.2 * len(document)


def test_a_follow_up_needs_no_free_memory_for_the_prefix_that_it_shares(tiny, monkeypatch):
    engine, document = ByHand(), "A long shared document. " * 80
    engine.ask(tiny, document, max_tokens=1)
    monkeypatch.setattr(Device, "free_bytes", lambda self: engine.scheduler.store.nbytes // 4)
    assert engine.ask(tiny, f"{document}More", max_tokens=1).cached_tokens > len(document)


@pytest.mark.parametrize(
    ("features", "forms"),
    [
        ("avx2 fma f16c avx512f avx512bw avx512_vnni", ["AVX-512-VNNI", "AVX-512", "AVX2"]),
        ("avx2 fma f16c avx512f avx512bw", ["AVX-512", "AVX2"]),
        ("avx2 fma f16c avx512f", ["AVX2"]),
        ("avx", []),
    ],
)
def test_the_form_follows_the_processors_features(monkeypatch, features, forms):
    monkeypatch.setattr(compiler.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(Path, "read_text", lambda self: f"flags : {features}\n")
    assert [form.name for form in kernels.usable_forms()] == forms


@pytest.mark.parametrize(("quota", "asked", "threads"), [(math.inf, "", 16), (2.5, "", 3), (1, "40", 40)])
def test_threads_follow_the_cores_a_containers_quota_and_the_users_wish(monkeypatch, quota, asked, threads):
    monkeypatch.setattr(kernels, "core_quota", lambda: quota)
    monkeypatch.setattr(kernels.os, "sched_getaffinity", lambda pid: np.arange(64))
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert kernels.thread_count() == threads
