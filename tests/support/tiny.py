"""Tiny random models with a byte-level tokenizer, written as real model folders."""

import importlib
import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_adapters, load_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

# Between them, these families have each kind of cache: plain, sliding-window, recurrent and hybrid.
CONFIGS = json.loads((Path(__file__).parents[1] / "fixtures" / "tiny-models.json").read_text())
FAMILIES = list(CONFIGS)
VOCABULARY = 288
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}
SLIDING = LLAMA | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
TEMPLATE = (
    "{% for m in messages %}<|go|>{{ m.role[0] }}\n{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|go|>a\n{% endif %}"
)


def write_tokenizer(folder, template=TEMPLATE, special=(), added=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: id for id, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<|go|>", eos_token="<|done|>")
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(added))
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_model(folder, config=LLAMA, seed=0, **tokenizer_options):
    folder.mkdir(parents=True, exist_ok=True)
    config = config | {"vocab_size": VOCABULARY}
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(seed)
    network = module.Model(module.ModelArgs.from_dict(config))
    weights = dict(tree_flatten(network.parameters()))
    for name, weight in weights.items():
        # As initialised, attention is nearly uniform and a wrong cache would hardly show.
        if name.endswith(("q_proj.weight", "k_proj.weight", "lm_head.weight")):
            weights[name] = weight * 3
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, **tokenizer_options)
    return str(folder)


def cold_logprobs(network, prompt_ids, token_ids):
    """Each token's log probability after the prompt, from one pass with no cache through MLX's own operations."""
    logits = network(mx.array([[*prompt_ids, *token_ids[:-1]]]))[0, len(prompt_ids) - 1 :].astype(mx.float32)
    table = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    return table[np.arange(len(token_ids)), token_ids]


def assert_matches_cold(network, prompt_ids, tokens):
    expected = cold_logprobs(network, prompt_ids, [token.id for token in tokens])
    np.testing.assert_allclose([token.logprob for token in tokens], expected, atol=1e-3)


def reference(folder):
    """The model as mlx-lm loads it, in float32."""
    network, _ = load_model(Path(folder))
    network.set_dtype(mx.float32)
    return network


def write_adapter(folder, model, seed):
    folder.mkdir(exist_ok=True)
    network, lora = reference(model), {"rank": 4, "scale": 4.0, "dropout": 0.0}
    linear_to_lora_layers(network, 2, lora)
    mx.random.seed(seed)
    trained = {
        name: mx.random.normal(w.shape) * 0.1 for name, w in tree_flatten(network.parameters()) if "lora" in name
    }
    mx.save_safetensors(str(folder / "adapters.safetensors"), trained)
    (folder / "adapter_config.json").write_text(json.dumps({"num_layers": 2, "lora_parameters": lora}))
    return load_adapters(reference(model), str(folder))
