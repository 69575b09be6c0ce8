"""Reading what a check returned. Whatever is true to Python without meaning "passed" is an error."""

import inspect
import numbers
import re
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any

from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.values.plain_data import as_python, fields_of
from mlx_notebook.protocol.errors import ChatError


def verdict_and_reason(result: Any) -> tuple[Any, str | None]:
    """Take a (verdict, reason) pair apart. Anything else is a verdict with no reason."""
    if isinstance(result, tuple | list) and len(result) == 2:
        begins_with_bool, ends_with_bool = (isinstance(as_python(part), bool) for part in result)
        # A list needs a boolean in front, so that two words found by re.findall are not taken for a pair.
        begins_with_verdict = isinstance(as_python(result[0]), numbers.Number | re.Match | None)
        ends_with_reason = isinstance(result, tuple) and (
            isinstance(result[1], str | None)
            or (begins_with_verdict and isinstance(result[1], list | tuple | set | Mapping | Exception))
        )
        if ends_with_reason or (begins_with_bool and not ends_with_bool):
            return result[0], None if result[1] is None else str(result[1]) or None
    return result, None


def passes(verdict: Any) -> bool:
    """Raises ChatError for a true value that is not a boolean, a count, a match or a list of finds."""
    if not verdict:
        return False
    if mistake := _mistake_in(verdict):
        raise ChatError(f"expect gave {mistake[0]}, not true or false. {mistake[1]}.")
    return True


def _mistake_in(verdict: Any) -> tuple[str, str] | None:
    """What a true value is, and what to write in its place."""
    if isinstance(verdict, Reply) or callable(verdict):
        return f"a {type(verdict).__name__}", "Call it, or compare its .text"
    if inspect.isawaitable(verdict):
        return f"a {type(verdict).__name__} inside its result", "Await it"
    # Any library's array that is true has exactly one item.
    verdict = verdict.item() if hasattr(verdict, "item") and hasattr(verdict, "shape") else verdict
    if isinstance(verdict, str | bytes):
        return f"the text {verdict!r:.40}", 'Compare it with what you expect, as in reply.text == "yes"'
    if isinstance(verdict, Enum):
        return repr(verdict), "Compare it with the member that you expect"
    if isinstance(verdict, Mapping):
        return "a dict", 'Return its verdict, as in result["pass"], or a (verdict, reason) pair'
    if isinstance(verdict, numbers.Number):
        is_count = verdict == 1 or (isinstance(verdict, int) and verdict > 0)
        return None if is_count else (f"the number {verdict}", "Compare it with a threshold, or make it a --score")
    if isinstance(verdict, Collection):
        remedy = "Put all() or any() around them, or len() if they are finds"
        return ("several verdicts", remedy) if any(_is_verdict(as_python(item)) for item in verdict) else None
    if hasattr(verdict, "__bool__") or hasattr(verdict, "__len__") or isinstance(verdict, re.Match):
        return None
    return f"an object of type {type(verdict).__name__}", "Return True or False"


def _is_verdict(item: Any) -> bool:
    """Whether an item of a list is a verdict, a fraction or "not found". The list's own truth would hide it."""
    is_nothing = item is None or (isinstance(item, int | float | list) and not item)
    is_fraction = isinstance(item, float) and 0 < item < 1
    return is_nothing or is_fraction or isinstance(item, Reply) or _holds_boolean(item)


def _holds_boolean(value: Any) -> bool:
    value = fields_of(value) or value
    if isinstance(value, list | tuple | Mapping):
        return any(map(_holds_boolean, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, bool)
