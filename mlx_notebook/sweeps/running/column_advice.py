"""Errors about a name that was meant as one of a table's columns."""

import re
from collections.abc import Iterable
from typing import Any

from mlx_notebook.formatting import clip
from mlx_notebook.protocol.errors import ChatError, did_you_mean

_UNKNOWN = re.compile(r"There is no variable '(.*?)'\.|has no attribute '(.*?)'")
_BAD_SYNTAX = re.compile(r"is not valid Jinja|takes a Python expression")


def spelt(column: Any) -> str:
    """How a template or a check names a column."""
    if not isinstance(column, str):
        return f"row[{column!r}]"
    return column if column.isidentifier() else f'row["{column}"]'


def listed(columns: Iterable[Any]) -> str:
    return clip(", ".join(map(repr, columns)), 300)


def advice_for(name: Any, columns: list[Any]) -> str:
    """Sentences on a name that is none of these columns."""
    by_letters = {_letters(column): column for column in columns}
    # `Order` may be all that is left of `Order Text` in an expression.
    likest = by_letters.get(_letters(name)) or next((c for c in columns if name in re.findall(r"\w+", str(c))), None)
    near = f" Write {spelt(likest)}." if likest else did_you_mean(str(name), map(spelt, columns))
    return f"{near} The sweep's columns are {listed(columns)}."


def with_columns(error: ChatError, columns: list[Any], sources: Iterable[str]) -> ChatError:
    """The error, with advice on the columns in place of its own, if it seems to be about one."""
    text = str(error)
    if columns and (unknown := _UNKNOWN.search(text)) and (unknown[1] or "'dict object'" in text):
        advice, before = advice_for(unknown[1] or unknown[2], columns), text[: unknown.start()]
        if unknown[2]:
            return type(error)(f"{text.partition('The template failed')[0]}There is no column {unknown[2]!r}.{advice}")
        # A near variable of the notebook's is worth naming only if no column is near.
        own = text[unknown.end() :] if advice.startswith(" The sweep") and "Did you mean" in text else ""
        return type(error)(f"{before}{unknown[0]}{own}{advice}")
    if _BAD_SYNTAX.search(text):
        for column in (each for each in columns if isinstance(each, str) and not each.isidentifier()):
            if any(re.search(rf"""(?<!["']){re.escape(column)}(?!["'])""", source) for source in sources):
                return ChatError(f"{column!r} is not a Python name.{advice_for(column, columns)}")
    return error


def _letters(name: Any) -> str:
    return re.sub(r"[\W_]", "", str(name)).casefold()
