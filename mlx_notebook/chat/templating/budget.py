"""How much work one rendering of a template may do. The limits are counts, so every machine agrees on them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import MAX_PROMPT_CHARACTERS

# A step is one pass of a loop, one operation within it, or one item of a collection that is read.
MAX_STEPS = 2_000_000
CHARACTERS_A_STEP = 200
# Text that passes through a macro or a filter is written more than once, so this is above a prompt's limit.
MAX_WRITTEN = 5 * MAX_PROMPT_CHARACTERS


@dataclass(slots=True)
class _Spent:
    steps: int = 0
    written: int = 0


_spent: ContextVar[_Spent | None] = ContextVar("spent", default=None)


@contextmanager
def new_budget() -> Iterator[None]:
    """Count what is spent within this block. Outside one, nothing is counted."""
    marker = _spent.set(_Spent())
    try:
        yield
    finally:
        _spent.reset(marker)


def spend(steps: int) -> None:
    if spent := _spent.get():
        spent.steps += steps
        if spent.steps > MAX_STEPS:
            raise ChatError(
                f"The template takes more than {MAX_STEPS:,} steps, which is the limit. "
                "Shorten its loops, or do that work in Python."
            )


def write(characters: int) -> None:
    """Count text that is bound for the output, though it may first wait in a macro or a list."""
    if spent := _spent.get():
        spent.written += characters
        if spent.written > MAX_WRITTEN:
            raise _too_long()


def check_length(characters: int) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise _too_long()


def counted(items: Any, steps_each: int = 1) -> Iterable[Any]:
    """The items, paid for at once if their number is known, and otherwise as they are read."""
    if isinstance(items, range):
        # `len` overflows on a very long range.
        spend(len(items[: MAX_STEPS + 1]) * steps_each)
    elif type(items) in (list, tuple, str, dict):
        spend(len(items) * steps_each)
    else:
        return _one_by_one(iter(items), steps_each)
    return items


def joined(pieces: Iterable[str], separator: str = "", limit: int = MAX_WRITTEN) -> str:
    """As `separator.join(pieces)`, but it stops reading once the text is longer than the limit."""
    kept, length, gap = [], -len(separator), len(separator)
    for piece in pieces:
        kept.append(piece)
        length += len(piece) + gap
        if length > limit:
            raise _too_long()
    return separator.join(kept)


def _one_by_one(items: Iterator[Any], steps_each: int) -> Iterator[Any]:
    for item in items:
        spend(steps_each)
        yield item


def _too_long() -> ChatError:
    return ChatError(
        f"The template makes too much text for a prompt, where the limit is {MAX_PROMPT_CHARACTERS:,} characters. "
        "Shorten it."
    )
