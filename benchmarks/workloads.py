"""The three reference workloads. Without ../shared/peers/workloads.py, stand-ins of about their size."""

import runpy
from pathlib import Path

Messages = list[dict[str, str]]
PEERS = Path(__file__).resolve().parents[2] / "shared" / "peers"


def _under_rules(title: str, count: int, question: str) -> Messages:
    rules = (f"Shelf {n} in aisle {n % 9} holds {n * 13 % 47} crates, counted on day {n % 28}." for n in range(count))
    return [{"role": "system", "content": "\n".join([title, *rules])}, {"role": "user", "content": question}]


def long_chat(title: str) -> Messages:
    return _under_rules(title, 80, "What is on shelf 12?")


def burst() -> list[Messages]:
    return [[{"role": "user", "content": f"Tell a long story set in the year {year}."}] for year in range(1, 9)]


def sweep(title: str) -> list[Messages]:
    return [_under_rules(title, 40, f"Order {row} wants shelf {row}. Which aisle?") for row in range(32)]


if (PEERS / "workloads.py").exists():
    _reference = runpy.run_path(str(PEERS / "workloads.py"))
    long_chat, burst, sweep = (_reference[name] for name in ("long_chat", "burst", "sweep"))  # noqa: F811
else:
    print("  ../shared/peers/workloads.py is missing, so stand-in workloads are used.")


def follow_up(chat: Messages, answer: str) -> Messages:
    return [*chat, {"role": "assistant", "content": answer}, {"role": "user", "content": "And bees?"}]
