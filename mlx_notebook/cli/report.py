"""`mlx-notebook report`: a short check of the engine on this machine, in words that can go into a bug report."""

import math
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from mlx_notebook.api.functions import configure, status
from mlx_notebook.api.session import Session
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.formatting import size
from mlx_notebook.protocol.errors import ChatError

# Rounding moves a log probability by less than this in 16 bits. A wrong mask or position moves it by far more.
TOLERANCE = 0.25
RULES = "\n".join(f"Rule {n}: a ticket about item {n} goes to desk {n * 7 % 31}." for n in range(50))
TICKETS = [f"A ticket is about item {number}. Which desk?" for number in range(16)]


class WrongResultError(Exception):
    pass


def report(model: str | None) -> int:
    """Print the report, and return the exit status."""
    configure(model=model, disk_cache_bytes=0, runs_bytes=0)
    print(f"{platform.platform()}, Python {platform.python_version()}")
    print(
        ", ".join(f"{name} {version(name)}" for name in ("mlx_notebook", "mlx", "mlx-lm", "transformers")), flush=True
    )
    Session().send("Hello", max_tokens=2).text  # noqa: B018
    for loaded in (now := status()).models:
        print(f"{loaded.name}, {loaded.precision}, {size(loaded.weight_bytes)}, {loaded.runner} runner, {now.backend}")
    checks = {"One stream": _one_stream, "Burst": _burst, "Sweep": _sweep, "Labels": _labels, "Follow-up": _follow_up}
    passed = [_passes(name, check) for name, check in checks.items()]
    return 0 if all(passed) else 1


def _passes(name: str, check: Callable[[], str]) -> bool:
    _forget_prefixes()
    try:
        print(f"{name}: {check()}", flush=True)
    except (ChatError, WrongResultError) as error:
        print(f"{name}: FAILED. {error}", flush=True)
        return False
    return True


def _one_stream() -> str:
    reply = Session().send("Write a long essay about tides.", max_tokens=64)
    return f"{reply.usage.completion_tokens} tokens, {reply.timing.tokens_per_second or 0:.1f} a second"


def _burst() -> str:
    began = time.perf_counter()
    prompts = [f"Write a long essay about the number {number}." for number in range(8)]
    replies = [Session().send(text, max_tokens=32, temp=0.7, top_p=0.9, seed=n) for n, text in enumerate(prompts)]
    count = sum(reply.usage.completion_tokens or 0 for reply in replies)
    return f"8 sampled replies, {count / (time.perf_counter() - began):.1f} tokens a second in all"


def _sweep() -> str:
    def likeliest_first_tokens(reply: Reply) -> dict[Any, float]:
        return {each.id: each.logprob for token in (reply.tokens or [])[:1] for each in token.top}

    return _compare_with_one_row(likeliest_first_tokens, max_tokens=4)


def _labels() -> str:
    def log_probabilities(reply: Reply) -> dict[Any, float]:
        return {label: math.log(share) for label, share in reply.probs.items() if share}

    return _compare_with_one_row(log_probabilities, among=["desk 7", "desk 14", "none"])


def _compare_with_one_row(figures: Callable[[Reply], dict[Any, float]], **options: Any) -> str:
    """Rows that share a prefix must get the figures that one gets alone, from an empty cache."""
    began = time.perf_counter()
    rows = list(Session(system=RULES).sweep("{{ ticket }}", {"ticket": TICKETS}, **options))
    together = [figures(row) for row in rows][-1]
    took = time.perf_counter() - began
    _forget_prefixes()
    alone = figures(Session(system=RULES).send(TICKETS[-1], **options))
    gap = max((abs(alone[key] - together[key]) for key in alone.keys() & together.keys()), default=float("inf"))
    if gap > TOLERANCE:
        raise WrongResultError(f"A row of a sweep differs by {gap:.3f} from the same request alone.")
    return f"{len(rows)} rows of {rows[0].usage.prompt_tokens} tokens in {took:.2f} s, within {gap:.4f} of one alone"


def _follow_up() -> str:
    session = Session(system=RULES)
    session.send(TICKETS[0], max_tokens=16).text  # noqa: B018
    time.sleep(1)
    reply = session.send("And item 2?", max_tokens=1)
    usage, wait = reply.usage, reply.timing.time_to_first_token or 0
    return f"{usage.cached_tokens} of {usage.prompt_tokens} tokens reused, first token in {wait:.3f} s"


def _forget_prefixes() -> None:
    configure(cache_bytes=0)
    configure(cache_bytes=None)
