"""The reference workloads on our engine, each from an empty cache, in seconds."""

from support.hub_models import SMOL

import mlx_notebook as mn
from benchmarks import workloads
from benchmarks.common import ask, finish, forget_caches, seconds


def cold_and_follow_up() -> tuple[float, float, int]:
    """Time the first token of a long chat and of its follow-up. The third value is the long prompt's tokens."""
    forget_caches()
    chat, replies = workloads.long_chat("Handbook A"), []
    cold = seconds(lambda: replies.append(ask(chat, max_tokens=1)) or finish(replies))
    warm = seconds(lambda: ask(workloads.follow_up(chat, replies[0].text), max_tokens=1).text)
    return cold, warm, replies[0].usage.prompt_tokens


def burst(together: bool = True) -> float:
    forget_caches()
    replies = (ask(messages, max_tokens=64, temp=0.7, seed=seed) for seed, messages in enumerate(workloads.burst()))
    return seconds(lambda: finish(replies) if together else [reply.text for reply in replies])


def start_sweep() -> mn.Sweep:
    forget_caches()
    rows = workloads.sweep("Manual B")
    session = mn.Session(SMOL, system=rows[0][0]["content"])
    return session.sweep("{{ question }}", {"question": [row[1]["content"] for row in rows]}, max_tokens=8)


def sweep() -> float:
    return seconds(lambda: finish(start_sweep()))
