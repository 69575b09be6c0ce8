"""The models of the comparison, converted once for each side and kept in the benchmarks' own cache folder."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs
from support.hub_models import COMMITS, GRANITE, SMOL, SMOL_1_7B, SMOL_360M, model_folder

from benchmarks.common import require

MODELS = {"granite-4.0-350m": GRANITE, "SmolLM2-135M": SMOL, "SmolLM2-360M": SMOL_360M, "SmolLM2-1.7B": SMOL_1_7B}
GGUF_TYPES = {16: "f16", 8: "Q8_0", 4: "Q4_0"}
GROUP_SIZE = 64


def cache_folder() -> Path:
    return platformdirs.user_cache_path("mlx_notebook_benchmarks")


def for_us(model: str, bits: int) -> Path:
    """The checkpoint's folder: as published at 16 bits, and otherwise as mlx-lm quantises it."""
    if bits == 16:
        return model_folder(MODELS[model])

    def quantise(destination: Path) -> None:
        import mlx_lm

        mlx_lm.convert(str(for_us(model, 16)), destination, quantize=True, q_group_size=GROUP_SIZE, q_bits=bits)

    return _cached(model, f"mlx-{bits}-bit", quantise)


def for_llama_cpp(model: str, bits: int, llama_quantize: str) -> Path:
    """The GGUF file. `--pure` gives every matrix the named type, as mlx-lm gives every matrix the named bits."""

    def convert(destination: Path) -> None:
        from benchmarks.to_gguf import write_gguf

        write_gguf(for_us(model, 16), destination)

    def quantise(destination: Path) -> None:
        command = [llama_quantize, "--pure", for_llama_cpp(model, 16, llama_quantize), destination, GGUF_TYPES[bits]]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        require(result.returncode == 0, f"llama-quantize failed:\n{result.stderr[-2000:]}")

    return _cached(model, f"{GGUF_TYPES[bits]}.gguf", convert if bits == 16 else quantise)


def weightless(model: str) -> Path:
    """The model's tokenizer on one narrow layer of random weights, which shows what loading costs besides weights."""

    def write(destination: Path) -> None:
        import mlx.core as mx
        from mlx_lm.models import llama

        shutil.copytree(for_us(model, 16), destination, ignore=shutil.ignore_patterns("*.safetensors"))
        config = json.loads((destination / "config.json").read_bytes())
        config = {key: config[key] for key in ("vocab_size", "eos_token_id", "rms_norm_eps")} | {"model_type": "llama"}
        config |= {"hidden_size": 64, "intermediate_size": 64}
        config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
        (destination / "config.json").write_text(json.dumps(config))
        network = llama.Model(llama.ModelArgs.from_dict(config))
        network.set_dtype(mx.bfloat16)
        network.save_weights(str(destination / "model.safetensors"))

    return _cached(model, "weightless", write)


def file_bytes(folder: Path) -> int:
    """The size of a checkpoint's weights on disk."""
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def _cached(model: str, name: str, write: Callable[[Path], None]) -> Path:
    """The path of a conversion, made by `write` if need be. An interrupted conversion never gets that path."""
    path = cache_folder() / f"{model}-{COMMITS[MODELS[model]][:12]}" / name
    if not path.exists():
        print(f"  Making {path}", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(Path(scratch, name))
            Path(scratch, name).rename(path)
    return path
