"""Starting llama-server and mlx_lm.server on loopback, on the same weights, and asking them."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes.util import find_library
from dataclasses import dataclass, field
from pathlib import Path

from support.hub_models import model_folder

from benchmarks.to_gguf import write_gguf
from benchmarks.workloads import Messages

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
OPENBLAS = find_library("openblas") if sys.platform == "linux" else None
WITH_OPENBLAS = {"LD_PRELOAD": OPENBLAS, "OPENBLAS_THREAD_TIMEOUT": "4"} if OPENBLAS else {}


@dataclass
class Setting:
    peer: str
    label: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def llama_settings(scratch: Path) -> list[Setting]:
    """The settings to try for every llama-server on PATH, because builds differ more than flags do."""
    found = (shutil.which("llama-server", path=folder) for folder in os.get_exec_path())
    servers = list(dict.fromkeys(os.path.realpath(path) for path in found if path))
    if not servers:
        print("  Skipping llama-server: put it on PATH.")
        return []
    gguf = scratch / "model.gguf"
    write_gguf(model_folder(), gguf)
    for number, server in enumerate(servers, 1):
        print(f"  llama-server {number} is {server}")
    common = ["-m", str(gguf), "-t", str(os.cpu_count())]
    flags = [f"{slots}{attention}" for slots in ("-np 8 -c 32768", "-np 1") for attention in (" -fa off", "")]
    # conda-forge's build links MKL, which is slow on some processors, so OpenBLAS is tried in its place.
    libraries = {"": {}} | ({", OpenBLAS": WITH_OPENBLAS} if OPENBLAS else {})
    return [
        Setting(f"llama-server {number}", each + library, [server, *common, *each.split()], environment)
        for number, server in enumerate(servers, 1)
        for library, environment in libraries.items()
        for each in flags
    ]


def mlx_lm_settings(scratch: Path) -> list[Setting]:
    import mlx.core as mx

    folder = shutil.copytree(model_folder(), scratch / "model")
    if sys.platform == "linux":
        if not OPENBLAS:
            print("  Skipping mlx_lm.server: install OpenBLAS, or the comparison would be of BLAS libraries.")
            return []
        weights = mx.load(str(model_folder() / "model.safetensors"))
        mx.save_safetensors(str(folder / "model.safetensors"), {k: w.astype(mx.float32) for k, w in weights.items()})
    command = [sys.executable, "-m", "mlx_lm", "server", "--model", str(folder)]
    return [Setting("mlx_lm.server", "OpenBLAS" if OPENBLAS else "defaults", command, WITH_OPENBLAS)]


@contextmanager
def serving(setting: Setting) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command, url = [*setting.command, "--host", "127.0.0.1", "--port", str(port)], f"http://127.0.0.1:{port}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(command, env=os.environ | setting.environment, **quiet)
    try:
        for _ in range(300):
            with suppress(OSError):
                _opener.open(f"{url}/health", timeout=5)
                break
            time.sleep(0.2)
        complete(url, [{"role": "user", "content": "Warm up"}], time.monotonic() + 120, max_tokens=2, temperature=0.7)
        yield url
    finally:
        server.kill()
        server.wait()


def complete(url: str, messages: Messages, deadline: float, **options: float) -> str:
    body = json.dumps({"model": "default_model", "messages": messages, "temperature": 0, **options}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return json.load(_opener.open(request, timeout=left))["choices"][0]["message"].get("content") or ""
