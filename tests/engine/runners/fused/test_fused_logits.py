from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import dequantize_model, load_adapters
from support.by_hand import files_of
from support.fused import FAMILIES, PRECISIONS, on_linux_cpus, write_fused_model
from support.tiny import reference, write_adapter

from mlx_notebook.engine.decoding import logits as host_logits
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.cpu.kernels import native_kernels
from mlx_notebook.engine.runners.fused.network import PASS_TOKENS, CacheSpan
from mlx_notebook.engine.runners.selection import load_runner
from mlx_notebook.protocol.request import ModelSpec

pytestmark = on_linux_cpus
TOKENS = np.random.default_rng(0).integers(0, 301, PASS_TOKENS + 11).tolist()


def logits_of(runner, tokens):
    return runner._network.run([CacheSpan(runner.new_cache(), tokens, len(tokens))])[0]


def assert_logits_are_mlx_lms(folder, tolerance, adapter=None):
    runner = load_runner(ModelFiles(ModelSpec(folder, adapter_path=adapter), Path(folder), trust_remote_code=False))
    assert runner.name == "fused", runner.status.runner_reason
    network = dequantize_model(reference(folder))
    expected = np.array((load_adapters(network, adapter) if adapter else network)(mx.array([TOKENS]))[0])
    assert expected.std() > 0.3
    np.testing.assert_allclose(logits_of(runner, TOKENS), expected, atol=tolerance, rtol=0)
    return runner


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_of_mlx_lm_in_float32(tmp_path, family, precision):
    # Quantised weights are multiplied by inputs that are rounded to 16 bits. A delta net normalises results that may be
    # close to zero, which magnifies the rounding.
    tolerance = 2e-4 if "bit" not in precision else 4e-2 if family == "qwen3_5" else 5e-3
    runner = assert_logits_are_mlx_lms(write_fused_model(tmp_path, family, precision), tolerance)
    assert runner.status.precision == precision


@pytest.mark.parametrize(
    ("family", "precision"), [("granite", "4-bit"), ("phi3", "8-bit"), ("lfm2", "float16"), ("qwen3_5", "bfloat16")]
)
def test_an_adapter_is_added_to_the_weights_as_they_are_stored(tmp_path, family, precision):
    folder = write_fused_model(tmp_path / "model", family, precision)
    write_adapter(tmp_path / "lora", folder, seed=1)
    runner = assert_logits_are_mlx_lms(folder, 2e-2 if "bit" in precision else 2e-3, str(tmp_path / "lora"))
    assert runner.status.precision == precision
    assert np.abs(logits_of(runner, TOKENS) - logits_of(load_runner(files_of(folder)), TOKENS)).mean() > 0.1


@pytest.mark.parametrize(
    "sizes",
    [
        {"head_dim": 2},
        {"head_dim": 258},
        {"num_attention_heads": 54, "head_dim": 4},
        {"num_key_value_heads": 3, "num_hidden_layers": 1},
        {"intermediate_size": 20_001},
    ],
)
def test_no_size_is_too_large_or_too_small(tmp_path, sizes):
    assert_logits_are_mlx_lms(write_fused_model(tmp_path, **sizes), 2e-4)


@pytest.mark.parametrize("id", [-1, 301])
def test_a_token_outside_the_vocabulary_is_refused(tmp_path, id):
    runner = load_runner(files_of(write_fused_model(tmp_path)))
    with pytest.raises(ValueError, match="vocabulary of 301"):
        logits_of(runner, [5, id])


@pytest.mark.parametrize("precision", ["bfloat16", "4-bit"])
def test_a_weight_that_is_not_a_number_reaches_the_logits(tmp_path, precision):
    path = f"{write_fused_model(tmp_path, precision=precision)}/model.safetensors"
    weights = mx.load(path)
    weights["model.layers.0.self_attn.k_proj.bias"][3] = np.nan
    mx.eval(weights)
    mx.save_safetensors(path, weights)
    assert np.isnan(logits_of(load_runner(files_of(str(tmp_path))), TOKENS[:3])).all()


@pytest.mark.parametrize("size", [1, 7, 32, 33, 151_936])
def test_log_probabilities_use_the_native_log_sum_exp_and_it_is_right(size, monkeypatch):
    native_kernels()
    values = np.random.default_rng(size).normal(-300, 5, size).astype(np.float32)
    values[1::3] = -np.inf
    exact = np.logaddexp.reduce(values.astype(np.float64))
    monkeypatch.delattr(np, "exp")
    assert host_logits.log_sum_exp(values) == pytest.approx(exact, rel=1e-7)
    for invalid in np.nan, np.inf:
        values[-1] = invalid
        assert not np.isfinite(host_logits.log_sum_exp(values))
