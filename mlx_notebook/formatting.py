"""Quantities and text as people read them."""

import difflib
import os
import re
from collections.abc import Iterator
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# JSON that was cut inside an emoji leaves one of these behind. UTF-8 cannot encode it, so no front end can be sent it.
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
WORD = re.compile(r"[\u3000-\u9fff\uff00-\uffef]|[^\s\u3000-\u9fff\uff00-\uffef]+\s*|\s+")
COMPARED_WORDS = 4000  # Comparing two texts is quadratic at worst.


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def word_changes(old: str, new: str, context: int = 5) -> Iterator[tuple[str, str, str, str]]:
    """Each change as the words before it, those taken out, those put in, and those after it."""
    a, b = WORD.findall(old), WORD.findall(new)
    start = max(len(os.path.commonprefix([a, b])) - context, 0)
    a, b = a[start : start + COMPARED_WORDS], b[start : start + COMPARED_WORDS]
    for group in difflib.SequenceMatcher(None, a, b, autojunk=False).get_grouped_opcodes(context):
        changed = [code for code in group if code[0] != "equal"]
        (_, i, _, j, _), (_, _, i_end, _, j_end) = changed[0], changed[-1]
        pieces = a[group[0][1] : i], a[i:i_end], b[j:j_end], a[i_end : group[-1][2]]
        before, out, put, after = map("".join, pieces)
        yield before, out, put, after


def inert(text: str) -> str:
    """The text with its control characters spelt out, so that a reply cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", encodable(text))


def encodable(value: Any) -> Any:
    """Text or JSON data, with the replacement character in place of each lone surrogate."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    return list(map(encodable, value)) if isinstance(value, list | tuple) else value


def find_surrogate(value: Any) -> str | None:
    """A lone surrogate in text or in JSON data, with the few characters before it, or None."""
    # A user's data may be too deep for recursion, or may contain itself.
    waiting, seen = [value], {}
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            if not item.isascii() and (found := _SURROGATE.search(item)):
                return item[max(found.start() - 20, 0) : found.end()]
        elif isinstance(item, dict | list | tuple) and id(item) not in seen:
            seen[id(item)] = item
            waiting += [*item, *item.values()] if isinstance(item, dict) else item
    return None
