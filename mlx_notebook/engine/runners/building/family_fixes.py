"""Places where mlx-lm's code for one family differs from transformers', whatever the config says."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache, RotatingKVCache

from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.building.refusal import UnimplementedSetting

Fix = Callable[[Any, str, ModelFiles], None]  # It is given each of a network's modules, with its path.
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_ACTIVATION_NAMES = ("hidden_act", "activation_function")
_WITH_WRONG_GELU = ("gemma", "gpt_bigcode", "gpt_neox", "starcoder2")
# mlx-lm takes these settings, but is right only at their defaults.
_MISREAD = {
    "falcon_h1": {"attention_in_multiplier"},
    "gpt_bigcode": {"multi_query"},
    "nemotron": {"hidden_act"},
    "phimoe": {"num_experts_per_tok"},
}


def fix_family(network: nn.Module, files: ModelFiles, names_read: set[str]) -> set[str]:
    """Correct the network. Given the settings that mlx-lm took, return those that the network now implements."""
    family = files.meaning.settings.get("model_type", "")
    if fix := _FIXES.get(family):
        for path, module in network.named_modules():
            fix(module, path, files)
    implemented_here = _ACTIVATION_NAMES if family in _WITH_WRONG_GELU else ()
    return (names_read - _MISREAD.get(family, set())).union(implemented_here)


def override_call(module: Any, call: Callable[..., mx.array]) -> None:
    """Have a module run `call(module, its own call, ...)`. Its weights keep the names by which adapters find them."""
    module.__class__ = _subclass(module.__class__, call)


@functools.cache
def _subclass(base: Any, call: Callable[..., mx.array]) -> Any:
    class Overridden(base):
        def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
            return call(self, super().__call__, *args, **kwargs)

    return Overridden


def _with_scaled_output(module: Any, call: Any, *args: Any, **kwargs: Any) -> mx.array:
    return call(*args, **kwargs) * module.factor


def _with_scaled_input(module: Any, call: Any, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
    return call(x * module.factor, *args, **kwargs)


def _fix_gelu(module: Any, path: str, files: ModelFiles) -> None:
    """mlx-lm has the exact GELU where these families have its tanh form, or the other way round."""
    if path.endswith(".mlp"):
        name, form = next(item for item in files.meaning.settings.items() if item[0] in _ACTIVATION_NAMES)
        if form not in ("gelu", *_TANH_GELUS):
            raise UnimplementedSetting(name, form)
        module.gelu = nn.gelu if form == "gelu" else nn.gelu_approx
        override_call(module, _gelu_mlp)


def _gelu_mlp(mlp: Any, _: Any, x: mx.array) -> mx.array:
    if "gate_proj" in mlp:
        return mlp.down_proj(mlp.gelu(mlp.gate_proj(x)) * mlp.up_proj(x))
    up, down = (mlp.c_fc, mlp.c_proj) if "c_fc" in mlp else (mlp.dense_h_to_4h, mlp.dense_4h_to_h)
    return down(mlp.gelu(up(x)))


def _fix_gemma3(module: Any, path: str, files: ModelFiles) -> None:
    """The embeddings' scale is rounded to the precision of the weights, and mlx-lm takes that to be bfloat16."""
    if "embed_tokens" in module and (stored := module.norm.weight.dtype) != mx.bfloat16:
        scale = files.meaning.settings["hidden_size"] ** 0.5
        # The embeddings themselves would lose the fix when they are dequantised, so the first layer has it.
        module.layers[0].factor = mx.array(scale, stored).item() / mx.array(scale, mx.bfloat16).item()
        override_call(module.layers[0], _with_scaled_input)


def _fix_falcon_h1(module: Any, path: str, files: ModelFiles) -> None:
    """mlx-lm never applies the keys' multiplier."""
    if "k_proj" in module:
        module.scale *= files.meaning.settings["key_multiplier"]


def _fix_minicpm3(module: Any, path: str, files: ModelFiles) -> None:
    """mlx-lm scales the logits only where the output matrix is not the embeddings'."""
    if not path and "lm_head" not in module:
        module.factor = files.meaning.settings["dim_model_base"] / files.meaning.settings["hidden_size"]
        override_call(module, _with_scaled_output)


def _fix_plamo3(module: Any, path: str, files: ModelFiles) -> None:
    """Its mask covers the window and the current token, but mlx-lm's cache keeps one token fewer than that."""
    if not path:
        sizes = [getattr(cache, "max_size", None) for cache in module.make_cache()]
        module.make_cache = lambda: [RotatingKVCache(size + 1) if size else KVCache() for size in sizes]


def _fix_mamba2(module: Any, path: str, files: ModelFiles) -> None:
    """Each group of heads is normalised alone."""
    if "A_log" in module and module.n_groups > 1:
        module.norm.groups = module.n_groups
        override_call(module.norm, _grouped_norm)


def _grouped_norm(norm: Any, _: Any, x: mx.array, gate: mx.array) -> mx.array:
    grouped = mx.unflatten(x * nn.silu(gate), -1, (norm.groups, -1))
    return mx.fast.rms_norm(grouped, None, norm.eps).flatten(-2) * norm.weight


def _fix_deepseek_v2(module: Any, path: str, files: ModelFiles) -> None:
    """Its rope takes any scaling for YaRN. A standard one in its place gets corrected as other families' do."""
    if "rope" in module:
        module.rope = nn.RoPE(module.qk_rope_head_dim, traditional=True)


def _fix_glm(module: Any, path: str, files: ModelFiles) -> None:
    """mlx-lm turns every feature of a head, and not the config's share of them."""
    if type(module) is nn.RoPE:
        module.dims = int(module.dims * files.meaning.rope.get("partial_rotary_factor", 1))


def _fix_jamba(module: Any, path: str, files: ModelFiles) -> None:
    if "router" in module:
        override_call(module, _jamba_experts)


def _jamba_experts(block: Any, normalised: Any, x: mx.array) -> mx.array:
    """Jamba does not scale the chosen experts' shares to add up to 1."""
    shares = mx.softmax(block.router(x), axis=-1, precise=True)
    return normalised(x) * mx.topk(shares, block.num_experts_per_tok, axis=-1).sum(axis=-1, keepdims=True)


def _fix_ernie(module: Any, path: str, files: ModelFiles) -> None:
    """mlx-lm drops the bias that takes part in choosing the experts. A model that it converted no longer has one."""
    for file in files.weight_files if "switch_mlp" in module else ():
        if (bias := mx.load(str(file)).get(f"{path}.moe_statics.e_score_correction_bias")) is not None:
            module._choice_bias = bias.reshape(-1)
            override_call(module, _ernie_experts)


def _ernie_experts(block: Any, _: Any, x: mx.array) -> mx.array:
    shares = block.gate_act(block.gate(x).astype(mx.float32))
    chosen = mx.argpartition(-(shares + block._choice_bias), block.k - 1, axis=-1)[..., : block.k]
    shares = mx.take_along_axis(shares, chosen, axis=-1)
    mixed = (block.switch_mlp(x, chosen) * (shares / shares.sum(axis=-1, keepdims=True))[..., None]).sum(axis=-2)
    return mixed.astype(x.dtype) + (0 if block.shared_experts is None else block.shared_experts(x))


_FIXES: dict[str, Fix] = {
    **dict.fromkeys(_WITH_WRONG_GELU, _fix_gelu),
    **dict.fromkeys(("granitemoehybrid", "mamba2"), _fix_mamba2),
    "deepseek_v2": _fix_deepseek_v2,
    "ernie4_5_moe": _fix_ernie,
    "falcon_h1": _fix_falcon_h1,
    "gemma3_text": _fix_gemma3,
    "glm": _fix_glm,
    "jamba": _fix_jamba,
    "minicpm3": _fix_minicpm3,
    "plamo3": _fix_plamo3,
}
