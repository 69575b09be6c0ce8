"""The reference workloads, as chat messages. Published figures depend on their exact text."""

Messages = list[dict[str, str]]
TOPICS = ["tides", "bread", "chess", "glaciers", "violins", "bees", "railways", "volcanoes"]


def _handbook(title: str, rules: int) -> str:
    """A system prompt of about 21 tokens a rule. It starts with the title, so a new title makes a cold prefix."""
    lines = (
        f"Rule {n}: a request about {TOPICS[n % len(TOPICS)]} goes to desk {n * 7 % 31} within {n % 5 + 1} days."
        for n in range(rules)
    )
    return "\n".join([title, *lines])


def long_chat(title: str) -> Messages:
    """One question under a long system prompt: about 1,800 tokens in all."""
    return [
        {"role": "system", "content": _handbook(title, 88)},
        {"role": "user", "content": "Which desk handles bread?"},
    ]


def follow_up(chat: Messages, answer: str) -> Messages:
    """The chat, its answer, and one short question more."""
    return [*chat, {"role": "assistant", "content": answer}, {"role": "user", "content": "And bees?"}]


def burst() -> list[Messages]:
    """Eight unrelated prompts, to be sent at once with temp 0.7, seeds 0 to 7 and 64 tokens each."""
    return [[{"role": "user", "content": f"Write a long essay about {topic}."}] for topic in TOPICS]


def sweep(title: str) -> list[Messages]:
    """32 questions under one system prompt of about 900 tokens, to be answered greedily in 8 tokens each."""
    system = {"role": "system", "content": _handbook(title, 44)}
    questions = (f"Ticket {n} is about {TOPICS[n % len(TOPICS)]}. Which desk?" for n in range(32))
    return [[system, {"role": "user", "content": question}] for question in questions]
