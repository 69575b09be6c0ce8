"""Real servers on loopback, each with a tiny model whose replies are known."""

import json
import os
import signal
import socket
import string
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import pairwise

import numpy as np

from mlx_notebook.protocol.request import ModelSpec
from support import needs

KINDS = ["llama-server", "mlx_lm.server", "mlx-notebook serve", "Ollama"]
OLLAMA_CONTEXT = 512
TEMPLATE = (
    "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
)
# Ollama learns a model's markers from its template. This one ends in "T" to have a call, and in "K" to have reasoning.
OLLAMA_TEMPLATE = (
    "{{ if .Tools }}{{ .Tools }}{{ end }}{{ $role := `` }}{{ range .Messages }}{{ $role = .Role }}<|go|>{{ .Role }}\n"
    "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}"
    "{{ if .ToolCalls }}<tool_call>{{ range .ToolCalls }}{{ .Function }}{{ end }}</tool_call>{{ end }}"
    "{{ if .Content }}<|done|>{{ end }}{{ end }}<|go|>assistant\n"
    "{{ if and .Tools (eq $role `user`) }}T{{ else if .Think }}K{{ end }}"
)
CALL, THOUGHT = '<tool_call>{"name":"add","arguments":{"a":1,"b":2}}</tool_call>', "<think>Hm.</think>"


def write_reciting_model(folder):
    """A model that sees only the last token. It says the alphabet, or under a repetition penalty counts for ever."""
    import mlx.core as mx

    from support.tiny import LLAMA, VOCABULARY, write_model

    write_model(folder, LLAMA | {"rope_theta": 1e4, "bos_token_id": 256, "eos_token_id": 257}, template=TEMPLATE)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    # llama.cpp needs a text for every id, a merge, and the template in the tokenizer's config.
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {"<|go|>": 256, "<|done|>": 257} | {"~" * (id - 256): id for id in range(258, VOCABULARY)}
    vocabulary[CALL], vocabulary[THOUGHT] = vocabulary.pop("~" * 30), vocabulary.pop("~" * 31)
    tokenizer["model"]["merges"] = [["~", "~"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))

    embedding, head = np.zeros((2, VOCABULARY, LLAMA["hidden_size"]), np.float32)
    # The prompt ends in "assistant", so a penalty puts "a" behind "0".
    embedding[:, 0], head[vocabulary["a"], 0], head[vocabulary["0"], 0] = 1, 2, 1.9
    pairs = [*pairwise([*string.ascii_lowercase, "<|done|>"]), *pairwise(string.digits + "0")]
    pairs += [("T", CALL), (CALL, "<|done|>"), ("K", THOUGHT), (THOUGHT, "a")]
    for feature, (token, successor) in enumerate(pairs, 1):
        embedding[vocabulary[token]], head[vocabulary[successor], feature] = np.eye(embedding.shape[1])[feature], 2
    weights = mx.load(str(folder / "model.safetensors"))
    weights = {name: weight if "norm" in name else weight * 0 for name, weight in weights.items()}
    weights |= {"model.embed_tokens.weight": mx.array(embedding), "lm_head.weight": mx.array(head)}
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)


class Servers(ExitStack):
    """Starts each server when it is first asked for, and ends them all on leaving the block."""

    key = "a-key-for-tests"

    def __init__(self, folder):
        super().__init__()
        self._folder, self._model, self._started = folder, folder / "reciter", {}

    def model_on(self, kind):
        if kind not in self._started:
            self._started[kind] = self._start(kind)
        return self._started[kind]

    def _start(self, kind):
        if not self._model.exists():
            write_reciting_model(self._model)
        name, port = str(self._model), free_port()
        if kind == "llama-server":
            from benchmarks.to_gguf import write_gguf

            program, name = needs.program("llama-server"), "reciter"
            write_gguf(self._model, gguf := self._folder / "reciter.gguf")
            command = [program, "-m", gguf, "--alias", name, "--api-key", self.key, "--host", "127.0.0.1"]
            command += ["-t", "1", "-c", "16384", "-np", "4", "--offline"]
        elif kind == "Ollama":
            return self._start_ollama(port)
        elif kind == "mlx_lm.server":
            command = [sys.executable, "-m", "mlx_lm", "server", "--model", name, "--host", "127.0.0.1"]
        else:
            command = [sys.executable, "-c", "from mlx_notebook.cli.main import main; main()", "serve", "-m", name]
        # mlx_lm.server fails to list its models unless the folder of the Hub's cache exists.
        environment = os.environ | {"MLX_NOTEBOOK_API_KEY": self.key, "HF_HUB_CACHE": str(self._folder)}
        self._run(kind, [*command, "--port", str(port)], environment, port)
        return ModelSpec(name, base_url=f"http://127.0.0.1:{port}/v1")

    def _start_ollama(self, port):
        from benchmarks.to_gguf import write_gguf

        program, home = needs.program("ollama"), self._folder / "ollama"
        home.mkdir()
        write_gguf(self._model, home / "reciter.gguf")
        settings = {"HOST": f"127.0.0.1:{port}", "NO_CLOUD": 1, "MODELS": home, "CONTEXT_LENGTH": OLLAMA_CONTEXT}
        settings["NUM_PARALLEL"] = 4
        environment = (
            os.environ | {"HOME": str(home)} | {f"OLLAMA_{key}": str(value) for key, value in settings.items()}
        )
        self._run("Ollama", [program, "serve"], environment, port)
        # Its /v1 takes no repetition penalty, so the counter has one of its own.
        plain = "{{ range .Messages }}<|go|>{{ .Role }}\n{{ .Content }}<|done|>{{ end }}<|go|>assistant\n"
        templates = {"reciter": plain, "counter": plain, "caller": OLLAMA_TEMPLATE, "base": "{{ .Prompt }}"}
        for name, template in templates.items():
            parameters = ["repeat_penalty 1.2", "num_ctx 4096"] if name == "counter" else ["repeat_penalty 1"]
            lines = "FROM ./reciter.gguf", f'TEMPLATE """{template}"""', *(f"PARAMETER {each}" for each in parameters)
            (home / "Modelfile").write_text("\n".join(lines))
            subprocess.run([program, "create", name], cwd=home, env=environment, check=True, capture_output=True)
        return ModelSpec("reciter", base_url=f"http://127.0.0.1:{port}/v1")

    def _run(self, kind, command, environment, port):
        log = self.enter_context((self._folder / f"{kind}.log").open("w+"))
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, process_group=0)
        self.enter_context(process)
        # Ollama runs each model in a child process.
        self.callback(os.killpg, process.pid, signal.SIGKILL)
        deadline = time.monotonic() + 120
        while not _is_listening(port):
            assert process.poll() is None and time.monotonic() < deadline, (log.seek(0), log.read()[-2000:])
            time.sleep(0.1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
