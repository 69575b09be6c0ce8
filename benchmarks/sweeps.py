"""Sweeps against mlx-lm's batching, at scale, and the costs of a constraint and of --among."""

import functools
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import mlx_lm
from support.hub_models import SMOL
from support.tiny import write_model

import mlx_notebook as mn
from benchmarks import ours
from benchmarks.common import ask, finish, forget_caches, medians, mlx_lm_model, report, require, seconds
from mlx_notebook.engine.runners.cpu.tuning import tuning
from mlx_notebook.engine.runners.selection import FusedRunner, MlxLmRunner

STORY = {"type": "object", "properties": {"story": {"type": "string", "minLength": 600}}, "required": ["story"]}
LABELS = [
    "card arrival",
    "lost or stolen card",
    "exchange rate",
    "top up failed",
    "refund not showing up",
    "change pin",
    "pending transfer",
    "terminate account",
]
MESSAGES = ["Where is the card that I ordered?", "My top-up did not go through.", "How do I close my account?"]


def against_batch_generate() -> None:
    runner = FusedRunner if mn.status().models[0].runner == FusedRunner.name else MlxLmRunner
    with mock.patch.object(runner, "forward", autospec=True, side_effect=runner.forward) as forward:
        began = time.perf_counter()
        sweep = ours.start_sweep()
        finish(sweep)
        took = time.perf_counter() - began
    fed = [span.length for call in forward.call_args_list for span in call.args[1]]
    prompts = [reply.prompt_ids for reply in sweep]
    prefix = len(os.path.commonprefix(prompts))
    rest = sum(reply.usage.prompt_tokens - prefix + reply.usage.completion_tokens for reply in sweep)
    detail = f"{sum(fed):,} tokens went through the model; the prefix has {prefix}, the rows at most {rest}"
    require(sum(fed) >= prefix, f"The count of tokens is too low to be right: {detail}")
    report("Times that the shared prefix is computed", -((rest - sum(fed)) // prefix), detail, at_most=1)
    model = mlx_lm_model()
    with tuning().fast_operations():
        theirs = seconds(lambda: mlx_lm.batch_generate(*model, prompts, max_tokens=8))
    report("The sweep, against mlx_lm.batch_generate", theirs / took, f"{took:.1f} s and {theirs:.1f} s", at_least=5)


def constraint_cost() -> None:
    mn.configure(drafts=False)

    def rate(**options: object) -> float:
        return ask("Write a long story, as JSON.", max_tokens=48, **options).timing.tokens_per_second or 0

    held, free = medians(lambda: rate(schema=STORY), rate, repeats=5)
    report(
        "Decode speed under a schema / free", held / free, f"{held:.1f} and {free:.1f} tokens a second", at_least=0.9
    )


def among_cost() -> None:
    """Processor time, which other programs on the machine disturb less than they do the time on the clock."""
    mn.configure(drafts=None)
    instruction = f"Label a bank customer's message as one of: {', '.join(LABELS)}. Answer with the label only."
    session, numbers = mn.Session(SMOL, system=instruction), itertools.count(1000)

    def new_messages(count: int) -> list[str]:
        return [f"{next(numbers)}: {MESSAGES[index % len(MESSAGES)]}" for index in range(count)]

    def alone(option: str) -> None:
        for message in new_messages(3):
            forget_caches()
            finish([session.send(message, once=True, **{option: LABELS})])

    def after_prefix(option: str) -> None:
        for message in new_messages(3):
            finish([session.send(message, once=True, **{option: LABELS})])

    def in_sweep(option: str) -> None:
        finish(session.sweep("{{ message }}", {"message": new_messages(24)}, **{option: LABELS}))

    def processor_seconds(work: Callable[[str], None], option: str) -> float:
        began = time.process_time()
        work(option)
        return time.process_time() - began

    alone("choice")
    for name, work in (("alone", alone), ("a short row, prefix cached", after_prefix), ("24 rows", in_sweep)):
        among, choice = medians(*(functools.partial(processor_seconds, work, flag) for flag in ("among", "choice")))
        detail = f"{among:.2f} s and {choice:.2f} s of processor time"
        report(f"8 labels, --among / --choice, {name}", among / choice, detail, at_most=3)


def at_scale(model: str) -> None:
    mn.unload()
    session = mn.Session(model, system="A shared instruction. " * 10)
    mn.configure(cache_bytes=None)

    def run(count: int) -> tuple[float, int, int]:
        forget_caches()
        each = {"number": range(10_000, 10_000 + count)}
        began, held = time.perf_counter(), []
        for reply in session.sweep("Row {{ number }}", each, max_tokens=8, regex="[a-z]{9}"):
            finish([reply])
            held.append(mn.status().cache_bytes)
        return time.perf_counter() - began, max(held), mn.status().cache_bytes

    run(20)
    few, many = run(200), run(2000)
    report("2,000 rows / 200 rows, time", many[0] / few[0], f"{many[0]:.1f} s and {few[0]:.2f} s", at_most=11)
    for index, when in ((1, "at its peak"), (2, "afterwards")):
        detail = f"{many[index] / 1e6:.1f} MB and {few[index] / 1e6:.1f} MB"
        report(f"2,000 rows / 200 rows, keys and values {when}", many[index] / few[index], detail, at_most=1.1)


def main() -> None:
    assert ask("Warm up", max_tokens=2, schema=STORY).text
    constraint_cost()
    among_cost()
    against_batch_generate()
    with tempfile.TemporaryDirectory() as folder:
        at_scale(write_model(Path(folder)))
