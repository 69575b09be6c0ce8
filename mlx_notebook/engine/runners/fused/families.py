"""Describing one of mlx-lm's networks as the sublayers of the native pass.

The network was built from the config, and any setting that it would ignore has been refused. So the description reads
the network and not the config, and a key that neither transformers nor mlx-lm reads changes nothing here either.
"""

import ctypes
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.smollm3 import NoPE

from mlx_notebook.engine.runners.building.rope import Rope
from mlx_notebook.engine.runners.fused import structs
from mlx_notebook.engine.runners.fused.network import Network
from mlx_notebook.engine.runners.fused.packing import ALL_ROWS, Packer, Rows, UnsupportedError
from mlx_notebook.engine.runners.fused.structs import Kind, Matrix, Sublayer


@dataclass(frozen=True)
class Family:
    """What its modules do not show. Each pair names the norms before and after a sublayer."""

    mixer_norms: tuple[str, str] = ("input_layernorm", "")
    mlp_norms: tuple[str, str] = ("post_attention_layernorm", "")
    mlp: Kind = Kind.SILU_MLP
    norm_offset: float = 0  # It is added to every norm's weights.
    scales_embeddings: bool = False  # by the square root of the width


GEMMA = Family(
    ("input_layernorm", "post_attention_layernorm"),
    ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    Kind.GELU_MLP,
    norm_offset=1,
    scales_embeddings=True,
)
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3"), Family()),
    **dict.fromkeys(("granite", "granitemoehybrid", "qwen3_5", "qwen3_5_text"), Family()),
    **dict.fromkeys(("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"), Family()),
    **dict.fromkeys(("gemma3", "gemma3_text"), GEMMA),
    "lfm2": Family(("operator_norm", ""), ("ffn_norm", "")),
}


def family_of(config: dict[str, Any]) -> Family:
    if config.get("model_file"):
        raise UnsupportedError("a model's own code")
    if (name := config.get("model_type")) not in FAMILIES:
        raise UnsupportedError(f"the {name} architecture")
    return FAMILIES[name]


def native_network(library: ctypes.CDLL, source: Any, family: Family) -> Network:
    """It leaves `source` without its weights. Raises UnsupportedError before any matrix is read."""
    packer = Packer(library)
    description = _Description(packer, family)
    windows = [getattr(cache, "max_size", 0) for cache in make_prompt_cache(source)]
    model = description.model(source.get("language_model", source), windows)
    if left_over := tree_flatten(source.parameters()):
        raise UnsupportedError(next(iter(left_over))[0])
    packer.pack()
    return Network(library, model, packer.memory, description.ropes, " and ".join(sorted(packer.precisions)))


class _Description:
    def __init__(self, packer: Packer, family: Family) -> None:
        self.ropes: list[Rope] = []  # each different one
        self._packer, self._family = packer, family

    def model(self, source: Any, windows: list[int]) -> structs.Model:
        decoder, packer, width = source.model, self._packer, source.args.hidden_size
        if not (attention := next((layer.self_attn for layer in decoder.layers if "self_attn" in layer), None)):
            raise UnsupportedError("a model with no attention")
        final_norm = _child(decoder, "norm", "embedding_norm")
        # transformers rounds this scale to the precision of the weights.
        scale = mx.array(width**0.5, final_norm.weight.dtype).item() if self._family.scales_embeddings else 1
        # The embeddings are the largest array, so they are read while the rest of the memory is still untouched.
        embeddings = packer.matrix(decoder.embed_tokens)
        logits = packer.matrix(source.lm_head) if "lm_head" in source else embeddings
        packer.precisions.clear()  # Converters often leave those two in another precision than the layers'.
        sublayers = []
        for layer, window in zip(decoder.layers, windows, strict=True):
            sublayers += [self._mixer(layer, window), self._mlp(layer)]
        heads, kv_heads = _head_counts(attention)
        attending = [each for each in sublayers if each.kind == Kind.ATTENTION]
        return structs.Model(
            sublayer_count=len(sublayers),
            attention_count=len(attending),
            rope_count=len(self.ropes),
            width=width,
            heads=heads,
            kv_heads=kv_heads,
            head_size=attending[0].output.inputs // heads,
            norm_epsilon=final_norm.eps,
            attention_scale=attention.scale,
            embedding_scale=scale * _setting(source, "embedding_multiplier"),
            sublayer_scale=_setting(source, "residual_multiplier"),
            logit_scale=1 / _setting(source, "logits_scaling"),
            embeddings=embeddings,
            logits=logits,
            final_norm=self._norm(final_norm),
            ropes=(structs.Rope * len(self.ropes))(),
            sublayers=(Sublayer * len(sublayers))(*sublayers),
        )

    def _mixer(self, layer: Any, window: int) -> Sublayer:
        """The sublayer in which tokens meet."""
        if "self_attn" in layer:
            sublayer = self._attention(layer.self_attn, window)
        elif "conv" in layer:
            sublayer = self._short_convolution(layer.conv)
        elif "linear_attn" in layer:
            sublayer = self._delta_net(layer.linear_attn)
        else:
            raise UnsupportedError("Mamba layers")
        return self._with_norms(sublayer, layer, self._family.mixer_norms)

    def _attention(self, module: Any, window: int) -> Sublayer:
        packer, (heads, kv_heads) = self._packer, _head_counts(module)
        if "qkv_proj" in module:
            sizes = [count * module.head_dim for count in (heads, kv_heads, kv_heads)]
            inputs = packer.matrices(module.qkv_proj, _runs(sizes))
        else:
            parts: list[Rows] = [ALL_ROWS]
            if _outputs(module.q_proj) * kv_heads == 2 * _outputs(module.k_proj) * heads:
                # Each head's queries are followed by its gates.
                rows = mx.arange(_outputs(module.q_proj)).reshape(heads, 2, -1)
                parts = [rows[:, 0].flatten(), rows[:, 1].flatten()]
            queries, *gates = packer.matrices(module.q_proj, parts)
            inputs = [queries, packer.matrix(module.k_proj), packer.matrix(module.v_proj), *gates]
        norms = (self._norm(_child(module, f"{side}_norm", f"{side}_layernorm")) for side in "qk")
        settings = structs.AttentionSettings(*norms, self._rope(module.rope), window)
        return self._sublayer(Kind.ATTENTION, inputs, _child(module, "o_proj", "out_proj"), attention=settings)

    def _short_convolution(self, module: Any) -> Sublayer:
        inputs = self._packer.matrices(module.in_proj, _runs([_outputs(module.in_proj) // 3] * 3))
        return self._sublayer(Kind.SHORT_CONVOLUTION, inputs, module.out_proj, convolution=self._taps(module.conv))

    def _delta_net(self, module: Any) -> Sublayer:
        inputs = [self._packer.matrix(module[f"in_proj_{name}"]) for name in ("qkv", "z", "b", "a")]
        net = structs.DeltaNet(
            *(module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim),
            *(self._packer.floats(module.pop(name)) for name in ("A_log", "dt_bias")),
            self._norm(module.norm),
        )
        convolution = self._taps(module.conv1d)
        return self._sublayer(Kind.DELTA_NET, inputs, module.out_proj, convolution=convolution, delta_net=net)

    def _mlp(self, layer: Any) -> Sublayer:
        module = _child(layer, "mlp", "feed_forward")
        if module is None or "switch_mlp" in module:
            raise UnsupportedError("mixtures of experts")
        if "gate_up_proj" in module:
            inputs = self._packer.matrices(module.gate_up_proj, _runs([_outputs(module.gate_up_proj) // 2] * 2))
        else:
            inputs = [self._packer.matrix(_child(module, *names)) for names in (("gate_proj", "w1"), ("up_proj", "w3"))]
        sublayer = self._sublayer(self._family.mlp, inputs, _child(module, "down_proj", "w2"))
        return self._with_norms(sublayer, layer, self._family.mlp_norms)

    def _sublayer(self, kind: Kind, inputs: list[Matrix], output: Any, **settings: Any) -> Sublayer:
        return Sublayer(kind, len(inputs), tuple(inputs), self._packer.matrix(output), **settings)

    def _with_norms(self, sublayer: Sublayer, layer: Any, names: tuple[str, str]) -> Sublayer:
        sublayer.norm_before, sublayer.norm_after = (self._norm(layer.get(name)) for name in names)
        return sublayer

    def _norm(self, module: Any) -> int | None:
        if module is None:
            return None
        return self._packer.floats(module.pop("weight").astype(mx.float32) + self._family.norm_offset)

    def _taps(self, module: Any) -> structs.Convolution:
        channels, taps, _ = module.weight.shape
        weights, bias = module.pop("weight")[:, :, 0].T, module.pop("bias", mx.zeros(channels))
        return structs.Convolution(channels, taps, self._packer.floats(weights), self._packer.floats(bias))

    def _rope(self, rope: Any) -> int:
        if rope is None or isinstance(rope, NoPE):
            return structs.NO_ROPE
        if not isinstance(rope, Rope):
            raise UnsupportedError("a config that transformers cannot read")
        if not any(map(rope.turns_as, self.ropes)):
            self.ropes.append(rope)
        return list(map(rope.turns_as, self.ropes)).index(True)


def _child(module: Any, *names: str) -> Any:
    """The module's child by whichever name its family uses, or None."""
    return next((module[name] for name in names if name in module), None)


def _setting(source: Any, multiplier: str) -> float:
    return getattr(source.args, multiplier, 1.0)


def _head_counts(attention: Any) -> tuple[int, int]:
    if hasattr(attention, "n_heads"):
        return attention.n_heads, attention.n_kv_heads
    return attention.num_attention_heads, attention.num_key_value_heads


def _outputs(linear: Any) -> int:
    return len(linear.get("linear", linear).weight)


def _runs(sizes: list[int]) -> list[Rows]:
    """Consecutive runs of rows, of these sizes."""
    return [slice(start, end) for start, end in pairwise([0, *accumulate(sizes)])]
