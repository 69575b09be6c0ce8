"""The path that Metal and CUDA take, forced on whatever device this is: its waits, its host time and its memory."""

import gc
import statistics
import time
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
from support.by_hand import ByHand
from support.hub_models import model_folder

from benchmarks import workloads
from benchmarks.common import report, require
from mlx_notebook.engine.runners.mlx_lm import runner
from mlx_notebook.engine.scheduling import loaded_model
from mlx_notebook.engine.scheduling.batch import Batch

STEPS, RUNNING, WAITING = 24, 4, 1000


def cost_of_a_step(model: str, waiting: int) -> tuple[float, float]:
    """The waits for the device in one step, and the seconds that the step spends outside its batch's pass."""
    engine, options = ByHand(drafts=False), {"regex": "[a-z ]{999}", "temp": 0.7, "top_p": 0.9}
    for seed in range(RUNNING):
        engine.send(model, "Go on.", seed=seed, **options)
    engine.step(4)
    engine.scheduler.budget = int(1.2 * engine.scheduler.reserved_bytes())  # So the others wait for room.
    for _ in range(waiting):
        engine.send(model, "Wait.", background=True, max_tokens=1)
    engine.step(2)
    decode, in_pass, outside = Batch.decode, [], []

    def timed_decode(batch: Batch, drafts: bool) -> None:
        began = time.perf_counter()
        decode(batch, drafts)
        in_pass.append(time.perf_counter() - began)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Batch, "decode", timed_decode))
        waits = [stack.enter_context(mock.patch.object(mx, n, wraps=getattr(mx, n))) for n in ("eval", "synchronize")]
        for _ in range(STEPS):
            began = time.perf_counter()
            engine.step()
            outside.append(time.perf_counter() - began - in_pass[-1])
    require(len(engine.scheduler.waiting) == waiting, "The rows that were meant to wait have started.")
    return sum(wait.call_count for wait in waits) / STEPS, statistics.median(outside)


def peak_of_a_sweep(model: str) -> None:
    engine = ByHand(max_batch=33)
    engine.ask(model, workloads.WARM_UP, max_tokens=1)
    gc.collect()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    rows = workloads.sweep("Manual C", workloads.Sizes(sweep_rules=190))
    feeds = [engine.send(model, row, background=True, max_tokens=workloads.SWEEP_TOKENS) for row in rows]
    engine.run()
    require(all(feed.finished for feed in feeds), "A row of the sweep failed.")
    (loaded,), tokens = engine.scheduler.models.values(), len(feeds[0].prompt_ids)
    one_row, peak = loaded.runner.uncopied_bytes(tokens), mx.get_peak_memory() - before
    detail = f"{peak / 1e6:,.0f} MB, working memory included"
    report(f"Peak of 32 rows of {tokens:,} tokens / one's keys and values", peak / one_row, detail, at_most=2)


def main() -> None:
    model = str(model_folder())
    with (
        mock.patch.object(loaded_model, "load_runner", runner.MlxLmRunner),
        mock.patch.object(runner, "device", lambda: SimpleNamespace(is_cpu=False)),
    ):
        # The tuned attention of a CPU waits for its inputs, which a GPU's does not.
        with mock.patch.object(type(runner.tuning()), "fast_operations", lambda self: ExitStack()):
            (few_waits, few_seconds), (waits, seconds) = (cost_of_a_step(model, count) for count in (1, WAITING))
        report(f"Waits in a step, with {WAITING:,} rows waiting", waits, f"{few_waits:g} with one", at_most=few_waits)
        detail = f"{seconds * 1e6:.0f} and {few_seconds * 1e6:.0f} microseconds"
        report("Its host time outside the pass, against with one", seconds / few_seconds, detail, at_most=1.25)
        peak_of_a_sweep(model)
