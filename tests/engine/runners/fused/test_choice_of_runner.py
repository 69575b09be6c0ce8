import math
from pathlib import Path

import numpy as np
import pytest
from support.by_hand import ByHand, files_of
from support.fused import on_linux_cpus, write_fused_model
from support.tiny import LLAMA, SLIDING, write_model

import mlx_notebook as mn
from mlx_notebook.console.wording import status_report
from mlx_notebook.engine.loading.device import Device
from mlx_notebook.engine.runners.cpu import compiler, kernels
from mlx_notebook.engine.runners.selection import load_runner

pytestmark = on_linux_cpus


def status_of(folder):
    return load_runner(files_of(folder)).status


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"model_type": "granite", "logits_scaling": 2.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0,
          "residual_multiplier": 0.5, "attention_bias": False, "mlp_bias": False, "rope_theta": 1e4}, "the granite architecture"),
        (SLIDING, "layer_types"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1, "sliding_window": 64}, "sliding_window = 64"),
        ({"original_max_position_embeddings": 64, "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 8,
          "long_factor": [2.0] * 8, "original_max_position_embeddings": 64}}, "longrope"),
        ({"a_setting_from_next_year": 3}, "a_setting_from_next_year = 3"),
    ],
)  # fmt: skip
def test_a_setting_that_is_not_implemented_sends_the_model_to_mlx_lm(tmp_path, setting, named):
    status = status_of(write_model(tmp_path, LLAMA | setting))
    assert status.runner == "mlx-lm" and f"does not implement {named}" in status.runner_reason


@pytest.mark.parametrize(
    ("last_layer", "named"),
    [({"bits": 6, "group_size": 64}, "6-bit weights in groups of 64"), ({"mode": "mxfp4"}, "mxfp4 weights")],
)
def test_so_does_one_layer_in_another_format(tmp_path, last_layer, named):
    folder = write_fused_model(tmp_path, quantise=lambda path: last_layer if path.endswith("1.mlp.down_proj") else True)
    assert status_of(folder).runner_reason.endswith(named)
    assert ByHand().ask(folder, "Hi", choice=["ok"]).finished


def test_settings_that_real_configs_carry_and_that_change_nothing_are_accepted(tmp_path):
    harmless = {
        "_name_or_path": "a/b", "architectures": ["LlamaForCausalLM"], "attention_dropout": 0.0, "bos_token_id": 1,
        "hidden_act": "silu", "initializer_range": 0.02, "is_llama_config": True, "pretraining_tp": 1,
        "rope_interleaved": False, "rope_scaling": None, "torch_dtype": "bfloat16", "transformers_version": "4.42.3",
        "transformers.js_config": {}, "use_cache": True, "sliding_window": 64, "use_sliding_window": False,
        "max_window_layers": 1, "layer_types": ["full_attention"] * 2, "unsloth_fixed": True, "use_mrope": False,
    }  # fmt: skip
    assert status_of(write_model(tmp_path, LLAMA | harmless)).runner == "fused"


def test_status_says_which_runner_each_model_has_and_why(tiny, tmp_path):
    for folder in tiny, write_model(tmp_path, LLAMA | {"unheard_of": 3}):
        assert mn.Session(folder).send("Hi", choice=["ok"]).text == "ok"
    report = status_report(mn.status(), "off")
    assert f"on the fused runner: it implements this model; {kernels.best_form().name} on " in report
    assert "on the mlx-lm runner: the fused runner does not implement unheard_of = 3" in report


@pytest.mark.parametrize("precision", ["bfloat16", "8-bit", "4-bit"])
def test_weights_take_about_as_much_as_their_file(tmp_path, precision):
    folder = write_fused_model(tmp_path, "smollm3", precision, hidden_size=192, intermediate_size=128, head_dim=64)
    assert 1 <= status_of(folder).weight_bytes / Path(folder, "model.safetensors").stat().st_size + 0.03 < 1.1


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
