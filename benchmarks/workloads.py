"""The reference workloads, as chat messages. Published figures depend on their exact text."""

from dataclasses import dataclass

Messages = list[dict[str, str]]
TOPICS = ["tides", "bread", "chess", "glaciers", "violins", "bees", "railways", "volcanoes"]
COLD, FOLLOW_UP, ONE_STREAM, BURST, SWEEP = "Cold first token", "Follow-up", "One stream", "Burst", "Sweep"
BURST_TEMP = 0.7
SWEEP_TOKENS = 8
# Each is one token, as the long chat's own answer is. As they differ, no follow-up can reuse an earlier one.
ANSWERS = ["1", "2", "3", "4", "5"]
# It has a system prompt of its own, so that it leaves nothing in a cache that a workload could reuse.
WARM_UP = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]


@dataclass(frozen=True)
class Sizes:
    """How much work each workload is. The defaults are those of the published figures."""

    chat_rules: int = 88
    stream_tokens: int = 128
    burst_tokens: int = 64
    sweep_rules: int = 44
    sweep_rows: int = 32


FULL = Sizes()
SMALL = Sizes(chat_rules=3, stream_tokens=6, burst_tokens=3, sweep_rules=2, sweep_rows=3)


@dataclass(frozen=True)
class Timed:
    """A workload's time, the tokens of each of its requests, and its first reply's speed after the prompt."""

    seconds: float
    prompt_tokens: list[int]
    completion_tokens: list[int]
    tokens_per_second: float | None = None


def median(runs: list[Timed]) -> Timed:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def _handbook(title: str, rules: int) -> str:
    """A system prompt of about 21 tokens a rule. It starts with the title, so a new title makes a cold prefix."""
    lines = (
        f"Rule {n}: a request about {TOPICS[n % len(TOPICS)]} goes to desk {n * 7 % 31} within {n % 5 + 1} days."
        for n in range(rules)
    )
    return "\n".join([title, *lines])


def long_chat(title: str, sizes: Sizes = FULL) -> Messages:
    """One question under a long system prompt: about 1,800 tokens in all."""
    return [
        {"role": "system", "content": _handbook(title, sizes.chat_rules)},
        {"role": "user", "content": "Which desk handles bread?"},
    ]


def follow_up(chat: Messages, answer: str) -> Messages:
    """The chat, its answer, and one short question more."""
    return [*chat, {"role": "assistant", "content": answer}, {"role": "user", "content": "And bees?"}]


def one_stream() -> Messages:
    """One prompt, to be answered greedily in 128 tokens."""
    return [{"role": "user", "content": "Write a long essay about the history of lighthouses."}]


def burst() -> list[Messages]:
    """Eight unrelated prompts, to be sent at once with temp 0.7, seeds 0 to 7 and 64 tokens each."""
    return [[{"role": "user", "content": f"Write a long essay about {topic}."}] for topic in TOPICS]


def sweep(title: str, sizes: Sizes = FULL) -> list[Messages]:
    """32 questions under one system prompt of about 900 tokens, to be answered greedily in 8 tokens each."""
    system = {"role": "system", "content": _handbook(title, sizes.sweep_rules)}
    questions = (f"Ticket {n} is about {TOPICS[n % len(TOPICS)]}. Which desk?" for n in range(sizes.sweep_rows))
    return [[system, {"role": "user", "content": question}] for question in questions]
