"""The margins that verify mode sees for harmless and for real changes, which set its default tolerance."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from support.hub_models import SMOL, SMOL_360M, model_folder

import mlx_notebook as mn
from benchmarks.common import ask, finish
from mlx_notebook.backends.recording.recorder import DEFAULT_TOLERANCE

MODELS = [SMOL, SMOL_360M]
TOKENS = 48
PROMPTS = [
    "Explain how a lighthouse works.",
    "Write a short story about a lost kite.",
    "Write a Python function that reverses a string.",
    "List five uses for a brick.",
    "What is 17 times 23? Show your work.",
    "Draft an email that moves a meeting to Friday.",
    "Compare tea with coffee.",
    "Describe a desert at night.",
]
SETTINGS = [
    {},
    {"temp": 0.7},
    {"temp": 1.0},
    {"temp": 0.8, "top_k": 5},
    {"temp": 1.0, "top_k": 40, "repetition_penalty": 1.1},
    {"temp": 0.7, "top_p": 0.9},
    {"temp": 1.0, "top_p": 0.6, "min_p": 0.05},
]


def send_all() -> list[mn.Reply]:
    requests = [(prompt, options) for prompt in PROMPTS for options in SETTINGS]
    return [
        ask(prompt, model="model", max_tokens=TOKENS, seed=seed, **options)
        for seed, (prompt, options) in enumerate(requests)
    ]


def print_margins() -> None:
    mn.configure(verify_tolerance=1000)
    mn.record("replies.jsonl", "verify")
    replies = send_all()
    finish(replies)
    print(json.dumps([reply._feed.ending.margin for reply in replies]))


def use_model(source: Path, bits: int | None = None) -> None:
    import mlx.core as mx

    shutil.rmtree("model", ignore_errors=True)
    shutil.copytree(source, "model")
    if bits:
        weights = {
            name: mx.dequantize(*mx.quantize(array, bits=bits), bits=bits) if array.ndim == 2 else array
            for name, array in mx.load(str(source / "model.safetensors")).items()
        }
        mx.save_safetensors("model/model.safetensors", weights)


def check(name: str, **environment: str) -> None:
    command = [sys.executable, "-c", f"from {__name__} import print_margins; print_margins()"]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | environment
    margins = json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)
    spread = f"{min(margins):.2f}, median {statistics.median(margins):.2f}, largest {max(margins):.2f}"
    changed, failed = sum(m > 0 for m in margins), sum(m > DEFAULT_TOLERANCE for m in margins)
    print(f"  {name:<18} of {len(margins)}: {changed} would change, {failed} fail; margins from {spread}", flush=True)


def main() -> None:
    small, larger = map(model_folder, MODELS)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        use_model(small)
        mn.record("replies.jsonl", "auto")
        finish(send_all())
        mn.record(None)
        mn.unload()
        check("same weights")
        for bits in (8, 4):
            use_model(small, bits)
            check(f"{bits}-bit weights")
        use_model(larger)
        check("SmolLM2-360M")
        use_model(small)
        # Without the tuned path, a CPU keeps the checkpoint's own precision.
        check("bfloat16", MLX_NOTEBOOK_TUNE_CPU="0")
