import importlib.util

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.by_hand import write_bfloat16_model
from support.fused import on_linux_cpus
from support.kernels import run_python
from support.tiny import CONFIGS, SLIDING, write_model

import mlx_notebook as mn
from mlx_notebook.engine.loading.device import Device, device
from mlx_notebook.engine.runners.cpu import kernels, operations
from mlx_notebook.engine.runners.cpu import tuning as tuning_module
from mlx_notebook.engine.runners.cpu.kernels import TUNING_SWITCH
from mlx_notebook.engine.runners.cpu.tuning import Tuning, tuning
from mlx_notebook.engine.runners.mlx_lm import runner

pytestmark = [on_linux_cpus, pytest.mark.usefixtures("on_mlx_lm")]
SIZES = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 33, 48, 49, 100])


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


@pytest.fixture(autouse=True)
def patched_mlx():
    tuning().patch_mlx_for(user := np.empty(0))
    yield user


def test_it_is_on_even_though_mlx_was_imported_first():
    assert (kernels.device_name(), tuning().notice) == ("CPU (tuned)", "")


@pytest.mark.slow
def test_mlx_is_patched_only_while_the_mlx_lm_runner_has_a_model(tiny, tmp_path):
    code = f"""
import mlx.core as mx, mlx_notebook as mn
# The tuned product adds in another order, so its last bits differ.
a, b = mx.random.normal((2, 512)), mx.random.normal((300, 512))
def state():
    return mx.sigmoid, mx.fast.scaled_dot_product_attention, (a @ b.T).tolist()
before = state()
for folder in {tiny!r}, {write_model(tmp_path, CONFIGS["gpt_oss"])!r}, None, {str(tmp_path)!r}:
    mn.Session(folder).send("Hi", max_tokens=2).text if folder else mn.unload()
    print(sum(now != then for now, then in zip(state(), before)), end=" ")
"""
    result = run_python(code)
    assert result.stdout == "0 3 0 3 ", result.stderr


@given(
    SIZES, st.sampled_from([1, 2, 25, 301, 1000]), st.sampled_from([1, 7, 64, 256, 260]), st.booleans(), st.booleans()
)
def test_matrix_products_are_right(m, n, k, flip_a, flip_b):
    assert tuning().is_on
    a, b, c = normal(m, k), normal(k, n), normal(m, n)
    left, right = mx.array(a.T.copy()).T if flip_a else mx.array(a), mx.array(b.T.copy()).T if flip_b else mx.array(b)
    np.testing.assert_allclose(left @ right, a @ b, atol=1e-3)
    np.testing.assert_allclose(mx.addmm(mx.array(c), left, right, alpha=2.0), c + 2 * a @ b, atol=1e-3)


@given(
    st.integers(1, 3), st.sampled_from([(4, 4), (6, 2), (3, 1)]), SIZES, SIZES, st.sampled_from([8, 20, 64]), st.data()
)
def test_attention_is_mlxs(batch, heads, length, past, width, data):
    context = length + past
    q = mx.array(normal(batch, length, heads[0], width) * 3).transpose(0, 2, 1, 3)
    k, v = (mx.array(normal(batch, heads[1], context + 9, size))[:, :, 2 : context + 2] for size in (width, 16))
    visible = mx.array(normal(batch, 1, length, context) > 0) | (mx.arange(context) == 0)
    mask = data.draw(st.sampled_from([None, "causal", visible, visible[0, 0], visible[:, :, :1]]))
    expected = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.2, mask=mask)
    with pytest.MonkeyPatch.context() as patch, tuning().fast_operations():
        patch.setattr(operations, "MIN_SCORES", 0)
        patch.setattr(tuning().operations, "_mlx_attention", None)
        native = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.2, mask=mask)
    np.testing.assert_allclose(native, expected, atol=2e-5)


@pytest.mark.parametrize("extra", range(16))
def test_sigmoid_is_right_over_its_whole_range(monkeypatch, extra):
    # The kernel takes up to 16 values at a time, so each number of values that can be left over is tried.
    extremes = [-np.inf, np.inf, -1e30, 1e30, np.nan, 0, -0.0, 1e-30]
    x = np.concatenate([extremes, np.linspace(-110, 110, 16000), np.linspace(-3, 2, extra)]).astype(np.float32)
    monkeypatch.setattr(tuning().operations, "_mlx_sigmoid", lambda *_: pytest.fail("the kernel was not used"))
    with tuning().fast_operations():
        native = mx.sigmoid(mx.array(x))
    with np.errstate(over="ignore"):
        exact = 1 / (1 + np.exp(-x.astype(np.float64)))
    # The kernel gives 0 below -80, where the exact value is under 2e-35.
    np.testing.assert_allclose(native, exact, rtol=1e-6, atol=2e-35)


@pytest.mark.slow
def test_the_switch_turns_it_off_in_silence(tiny):
    code = f"""
import mlx_notebook as mn
print(mn.Session({tiny!r}).send("Hi", choice=["ok"]).text, mn.status().backend, "kernels-" in open("/proc/self/maps").read())
"""
    result = run_python(code, MLX_DISABLE_COMPILE="1", **{TUNING_SWITCH: "0"})
    assert (result.stdout, result.stderr) == ("ok CPU False\n", "")


def test_where_it_cannot_be_done_replies_still_come_and_the_user_is_told_once(tiny, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if "openblas" in name else find_spec(name))
    untuned = Tuning()
    monkeypatch.setattr(runner, "tuning", lambda: untuned)
    with pytest.warns(RuntimeWarning, match="slow.*pip install scipy-openblas32") as warned:
        assert [mn.Session(tiny).send("Hi", choice=["ok"]).text for _ in range(2)] == ["ok", "ok"]
    assert len(warned) == 1 and "slow" in mn.status().notice


def test_weights_that_do_not_fit_in_float32_are_left_as_they_are(tmp_path, monkeypatch):
    folder = write_bfloat16_model(tmp_path)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="in float32.*smaller model"):
        patch.setattr(Device, "free_bytes", lambda self: 500_000)
        assert mn.Session(folder).send("Hi", choice=["ok"]).text == "ok"
    assert mn.status().models[0].precision == "bfloat16"
    mn.unload()
    assert mn.Session(folder).send("Hi", choice=["ok"]).text == "ok"
    assert mn.status().models[0].precision == "float32"


def test_a_gpu_is_left_alone(monkeypatch):
    monkeypatch.setattr(device(), "is_cpu", False)
    monkeypatch.setattr(kernels, "load", lambda *_: pytest.fail("the CPU path was loaded"))
    monkeypatch.setattr(tuning_module, "native_kernels", kernels.native_kernels.__wrapped__)
    assert not Tuning().is_on and not Tuning().notice


@pytest.mark.slow
def test_replies_still_work_after_a_user_turns_compilation_on(tmp_path):
    tiny = write_model(tmp_path, SLIDING)
    code = f"""
import mlx.core as mx, mlx_notebook as mn
ask = lambda letter: mn.Session({tiny!r}).send(letter * 300, max_tokens=2).usage.completion_tokens
ask("x")
mx.enable_compile()
print(ask("y"))
"""
    assert run_python(code).stdout.strip() == "2"
