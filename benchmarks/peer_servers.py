"""Starting llama-server on loopback, and timing the reference workloads on it."""

import json
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.real_servers import free_port

from benchmarks import workloads
from benchmarks.common import require
from benchmarks.workloads import BURST, COLD, FOLLOW_UP, ONE_STREAM, SWEEP, Messages, Sizes, Timed

CLIENTS = 8
# The longest request fits in this many tokens. A larger context would only add to the server's memory.
SLOT_TOKENS = 2048
PATIENCE = 900.0
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class PeerFailedError(Exception):
    """A peer could not run a model. That costs only its place in that model's row."""


@dataclass(frozen=True)
class Peer:
    """A build of llama.cpp, or of one of its forks."""

    name: str
    program: str
    flags: str = ""

    @classmethod
    def at(cls, program: str) -> "Peer":
        usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
        if "--run-time-repack" in usage:
            return cls("ik_llama.cpp", program, "-rtr --jinja")
        return cls("llama.cpp", program, "--spec-type none")


@dataclass(frozen=True)
class Setting:
    slots: int
    flash_attention: str

    def __str__(self) -> str:
        return f"-np {self.slots} -fa {self.flash_attention}"


@dataclass(frozen=True)
class Server:
    url: str
    pid: int

    def complete(self, messages: Messages, deadline: float, **options: float) -> dict[str, Any]:
        """The server's response. Raises TimeoutError at `deadline`, which is on `time.perf_counter`'s clock."""
        body = json.dumps({"messages": messages, "temperature": 0, **options}).encode()
        request = urllib.request.Request(f"{self.url}/v1/chat/completions", body, {"Content-Type": "application/json"})
        if (left := deadline - time.perf_counter()) <= 0:
            raise TimeoutError
        try:
            with _opener.open(request, timeout=left) as response:
                return json.load(response)
        except (urllib.error.URLError, ConnectionError) as error:
            raise PeerFailedError(str(error)) from None

    def timed(self, prompts: list[Messages], ours: Timed, limit: float, temp: float = 0) -> Timed:
        """Time the prompts, each answered in as many tokens as our engine's reply had, for at most `limit` seconds."""
        began = time.perf_counter()

        def usage(seed: int, messages: Messages, tokens: int) -> dict[str, int]:
            options = {"max_tokens": tokens, "ignore_eos": True, "temperature": temp, "seed": seed}
            return self.complete(messages, began + limit, **options)["usage"]

        with ThreadPoolExecutor(CLIENTS) as pool:
            usages = list(pool.map(usage, range(len(prompts)), prompts, ours.completion_tokens))
        took = time.perf_counter() - began
        theirs = Timed(took, [each["prompt_tokens"] for each in usages], [each["completion_tokens"] for each in usages])
        same = (theirs.prompt_tokens, theirs.completion_tokens) == (ours.prompt_tokens, ours.completion_tokens)
        require(same, f"The two sides did DIFFERENT WORK. Ours: {ours}. llama-server's: {theirs}.")
        return theirs


@contextmanager
def serving(peer: Peer, gguf: Path, threads: int, setting: Setting) -> Iterator[Server]:
    """A new server that has given one short reply. It is killed afterwards, with any work that it still has."""
    port = free_port()
    flags = f"{setting} -c {setting.slots * SLOT_TOKENS} -t {threads} {peer.flags} --host 127.0.0.1 --port {port}"
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([peer.program, "-m", gguf, *flags.split()], stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(f"http://127.0.0.1:{port}", process.pid)
            if not _comes_up(server, process):
                raise PeerFailedError(f"it did not start: {Path(log.name).read_text(errors='replace')[-300:]}")
            server.complete(workloads.WARM_UP, time.perf_counter() + PATIENCE, max_tokens=2, temperature=0.7)
            yield server
        finally:
            process.kill()


def _comes_up(server: Server, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.perf_counter() + PATIENCE
    while process.poll() is None and time.perf_counter() < deadline:
        with suppress(OSError), _opener.open(f"{server.url}/health", timeout=5):
            return True
        time.sleep(0.05)
    return False


def chat(server: Server, sizes: Sizes, ours: dict[str, Timed], limit: float) -> dict[str, Timed]:
    messages = workloads.long_chat("Handbook A", sizes)
    cold = server.timed([messages], ours[COLD], limit)
    follow_ups = [workloads.follow_up(messages, answer) for answer in workloads.ANSWERS]
    times = [server.timed([follow_up], ours[FOLLOW_UP], limit) for follow_up in follow_ups]
    return {COLD: cold, FOLLOW_UP: workloads.median(times)}


def one_stream(server: Server, sizes: Sizes, ours: dict[str, Timed], limit: float) -> dict[str, Timed]:
    return {ONE_STREAM: server.timed([workloads.one_stream()], ours[ONE_STREAM], limit)}


def burst(server: Server, sizes: Sizes, ours: dict[str, Timed], limit: float) -> dict[str, Timed]:
    return {BURST: server.timed(workloads.burst(), ours[BURST], limit, workloads.BURST_TEMP)}


def sweep(server: Server, sizes: Sizes, ours: dict[str, Timed], limit: float) -> dict[str, Timed]:
    return {SWEEP: server.timed(workloads.sweep("Manual B", sizes), ours[SWEEP], limit)}
