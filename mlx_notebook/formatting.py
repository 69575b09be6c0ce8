"""Quantities and text as people read them."""

import re
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# JSON that was cut inside an emoji leaves one of these behind. UTF-8 cannot encode it, so no front end can be sent it.
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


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
