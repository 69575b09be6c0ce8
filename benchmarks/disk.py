"""What the disk cache saves a new process, and what it costs the process that fills it."""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

from support.hub_models import model_folder
from support.kernels import run_python
from tokenizers import Tokenizer

from benchmarks.common import report, require, warn_if_busy

PREFIX_TOKENS = 1000
# It runs in a new process. Loading the model is not timed.
SCRIPT = """
import json, sys, threading, time
import mlx_notebook as mn
from support.hub_models import SMOL

mn.Session(SMOL).send("Warm up", max_tokens=2).text
began = time.process_time()
reply = mn.Session(SMOL).send(sys.stdin.read(), max_tokens=8)
result = {"text": reply.text, "cached": reply.usage.cached_tokens, "first": reply.timing.time_to_first_token}
for thread in threading.enumerate():
    if thread.name == "mlx_notebook disk writer":
        thread.join()
print(json.dumps(result | {"processor": time.process_time() - began}))
"""


def document() -> str:
    choose, places = random.Random(0), ["Oslo", "Lima", "Cairo", "Perth", "Quito"]
    text = " ".join(f"Ferry {n} sails to {choose.choice(places)} at {choose.randint(1, 12)}." for n in range(200))
    tokenizer = Tokenizer.from_file(str(model_folder() / "tokenizer.json"))
    return tokenizer.decode(tokenizer.encode(text).ids[:PREFIX_TOKENS])


def ask_in_a_new_process(question: str, folder: str) -> dict[str, Any]:
    done = run_python(SCRIPT, stdin=f"{document()}\n\n{question}", MLX_NOTEBOOK_DISK_CACHE=folder)
    require(done.returncode == 0, done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    warn_if_busy()
    with tempfile.TemporaryDirectory() as folder:
        writing = ask_in_a_new_process("When does ferry 3 sail?", folder)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        warm, cold = (ask_in_a_new_process("Where does ferry 7 sail?", each) for each in (folder, "0"))
    require(warm["text"] == cold["text"], f"DIFFERENT TEXT from disk and cold: {warm['text']!r}, {cold['text']!r}")
    # The chat template puts tokens of its own before the document. They are those that the warm-up left in memory.
    reused = warm["cached"] - cold["cached"]
    detail = f"{reused} tokens, {size / 1e6:.0f} MB on disk, same text"
    report("Share of a 1,000-token prefix that a new process reuses", reused / PREFIX_TOKENS, detail, at_least=0.9)
    report(
        "Its first token, against cold", cold["first"] / warm["first"], f"{warm['first']:.2f} s, {cold['first']:.2f} s"
    )
    report("Processor time of the reply that writes it, against none", writing["processor"] / cold["processor"], "")
