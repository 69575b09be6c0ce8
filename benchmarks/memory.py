"""Memory and time over thousands of turns on a small cache budget, and the memory that shared prefixes take."""

import gc
import random
import statistics
import tempfile
import tracemalloc
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache
from support.tiny import reference, write_model

import mlx_notebook as mn
from benchmarks.common import ask, forget_caches, report, seconds
from mlx_notebook.engine.runners import selection

MODELS: list[str] = []
BUDGET = 4_000_000
AT_ONCE = 4
SAMPLES = 25
WORDS = {"regex": "[a-z ]{8}", "max_tokens": 4}


def array_bytes() -> int:
    """What MLX holds, and what NumPy has allocated since tracing began. The fused runner's caches are NumPy's."""
    numpy_only = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    return mx.get_active_memory() + sum(
        each.size for each in tracemalloc.take_snapshot().filter_traces([numpy_only]).traces
    )


def many_sessions(model: str, count: int, turns: int) -> None:
    mn.unload()
    assert ask("Warm up", model=model, **WORDS).text
    name = f"{mn.status().models[0].runner}, {count:,} sessions"
    forget_caches()
    mn.configure(cache_bytes=BUDGET)
    network = reference(model)

    def bare_pass() -> None:
        mx.eval(network(mx.array([[0] * 32])))

    bare_pass()
    gc.collect()
    weights, choose = mx.get_active_memory(), random.Random(0)
    sessions = [mn.Session(model, system=f"Session {number} " * 8) for number in range(count)]
    for number, session in enumerate(sessions):
        # Sessions start at the lengths that `some_turns` keeps them between.
        for _ in range(2 + number % 2):
            session.add("user", "Question 0.000000")
            session.add("assistant", "abcd")
    tracemalloc.start()
    held, times = [], []

    def some_turns(measures_memory: bool = False) -> None:
        chosen = choose.sample(sessions, AT_ONCE)
        for reply in [session.send(f"Question {choose.random():.6f}", **WORDS) for session in chosen]:
            for _ in reply.stream():
                if measures_memory:
                    held.append(array_bytes() - weights)
                    measures_memory = False
        for session in chosen:
            # Sessions keep a steady length, so that any growth in time is the engine's and not the prompt's.
            session.undo(2 if len(session.messages) > 7 else 0)

    for number in range(turns // AT_ONCE):
        if number % (turns // AT_ONCE // SAMPLES) == 0:
            some_turns(measures_memory=True)
        # The unit is a bare pass timed alongside, as a shared machine's speed drifts by more than the target allows.
        times.append(seconds(some_turns) / AT_ONCE / seconds(bare_pass))
    tracemalloc.stop()
    detail = f"the highest of {len(held)} samples, taken while replies run"
    report(f"{name}: arrays over the weights / budget", max(held) / BUDGET, detail, at_most=1.1)
    quarter = len(times) // 4
    early, late = statistics.median(times[quarter : 2 * quarter]), statistics.median(times[-quarter:])
    detail = f"{late:.1f} and {early:.1f} bare passes, over {turns:,} turns"
    report(f"{name}: time a turn, last quarter / second", late / early, detail, at_most=1.1)


def branches(model: str) -> None:
    forget_caches()
    replies = [ask(f"{'x' * 2000} branch {number}", model=model, **WORDS) for number in range(50)]
    sequences = [reply.prompt_ids + [token.id for token in reply.tokens[:-1]] for reply in replies]
    stored, network, theirs = mn.status().cache_bytes, reference(model), LRUPromptCache(max_size=50)
    for tokens in sequences:
        cache = make_prompt_cache(network)
        network(mx.array([tokens]), cache=cache)
        theirs.insert_cache("model", tokens, cache)
    one_copy = sum(array[:, :, :2000].nbytes for layer in cache for array in (layer.keys, layer.values))
    detail = f"{stored / 1e6:.2f} MB; LRUPromptCache holds {theirs.nbytes / 1e6:.1f} MB"
    report("50 branches of a 2,000-token prefix / one copy", stored / one_copy, detail, at_most=2)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder))
        for count in (200, 2000):
            many_sessions(model, count, 2000)
        branches(model)
        with mock.patch.object(selection, "native_kernels", lambda: selection.NoKernels("it is being measured")):
            for count in (200, 2000):
                many_sessions(model, count, 2000)
