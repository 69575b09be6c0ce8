"""The reference workloads on our engine, through its public interface, each from an empty cache."""

import time
from collections.abc import Callable, Iterable

from support.hub_models import SMOL

import mlx_notebook as mn
from benchmarks import workloads
from benchmarks.common import ask, finish, forget_caches
from benchmarks.workloads import BURST, COLD, FOLLOW_UP, FULL, ONE_STREAM, SWEEP, Sizes, Timed


def chat(model: str = SMOL, sizes: Sizes = FULL) -> dict[str, Timed]:
    """The first token of a long chat, and the median over several follow-ups to it."""
    forget_caches()
    messages = workloads.long_chat("Handbook A", sizes)

    def first_token(messages: workloads.Messages) -> Timed:
        return _timed(lambda: [ask(messages, model=model, max_tokens=1)])

    cold = first_token(messages)
    follow_ups = [first_token(workloads.follow_up(messages, answer)) for answer in workloads.ANSWERS]
    return {COLD: cold, FOLLOW_UP: workloads.median(follow_ups)}


def one_stream(model: str = SMOL, sizes: Sizes = FULL) -> dict[str, Timed]:
    forget_caches()
    return {ONE_STREAM: _timed(lambda: [ask(workloads.one_stream(), model=model, max_tokens=sizes.stream_tokens)])}


def burst(model: str = SMOL, sizes: Sizes = FULL, together: bool = True) -> dict[str, Timed]:
    forget_caches()

    def send(seed: int, messages: workloads.Messages) -> mn.Reply:
        reply = ask(messages, model=model, max_tokens=sizes.burst_tokens, temp=workloads.BURST_TEMP, seed=seed)
        if not together:
            finish([reply])
        return reply

    return {BURST: _timed(lambda: [send(seed, messages) for seed, messages in enumerate(workloads.burst())])}


def start_sweep(model: str = SMOL, sizes: Sizes = FULL) -> mn.Sweep:
    forget_caches()
    rows = workloads.sweep("Manual B", sizes)
    session, questions = mn.Session(model, system=rows[0][0]["content"]), [row[1]["content"] for row in rows]
    return session.sweep("{{ question }}", {"question": questions}, max_tokens=workloads.SWEEP_TOKENS)


def sweep(model: str = SMOL, sizes: Sizes = FULL) -> dict[str, Timed]:
    # Emptying the cache here keeps the cost of freeing it out of the time.
    forget_caches()
    return {SWEEP: _timed(lambda: start_sweep(model, sizes))}


def _timed(send: Callable[[], Iterable[mn.Reply]]) -> Timed:
    began = time.perf_counter()
    replies = list(send())
    finish(replies)
    took, usages = time.perf_counter() - began, [reply.usage for reply in replies]
    return Timed(
        took,
        [usage.prompt_tokens for usage in usages],
        [usage.completion_tokens for usage in usages],
        replies[0].timing.tokens_per_second,
    )
