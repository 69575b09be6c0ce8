"""Which variables and columns a template uses, read from its source and without rendering it."""

import re
from collections.abc import Mapping
from typing import Any

from mlx_notebook.chat.templating.render import SINGLE_BRACES, names_in

_ROW_CELL = re.compile(r"""\brow\s*(?:(?:\[|\.get\()\s*(?:(["'])(?P<quoted>.*?)\1|(?P<number>\d+))|\.(?P<name>\w+))""")
_WHOLE_ROW = re.compile(r"(?<![\"'])\brow\b(?!\s*[\[.])|\brow\.(items|values)\b")
_COMPUTED_COLUMN = re.compile(r"""\brow\s*(?:\[|\.get\()(?!\s*(?:"[^"]*"|'[^']*'|\d+)\s*[\]),])""")
_BRACED = re.compile(r"\{\{(.*?)\}\}|\{%(.*?)%\}|" + SINGLE_BRACES.pattern)


def in_template(source: str, columns: list[Any]) -> set[Any]:
    """Its variables, and the columns that it reaches through `row`."""
    names: set[Any] = names_in(source)
    if "row" in names:
        names |= {
            int(cell["number"]) if cell["number"] else cell[cell.lastgroup or 0] for cell in _ROW_CELL.finditer(source)
        }
        if uses_whole_row(source):
            names.update(columns)
    return names


def uses_whole_row(source: str) -> bool:
    return any(_WHOLE_ROW.search(tag[1] or tag[2] or "") for tag in _BRACED.finditer(source))


def computes_a_column(source: str) -> bool:
    """Whether it has `row[name]`, where only rendering it can tell which column that is."""
    return _COMPUTED_COLUMN.search(source) is not None


def left_in_braces(text: str, names: Mapping[str, Any]) -> set[str]:
    """Those of `names` that rendered text still holds as `{{ name }}` or `{name}`."""
    words = (word for tag in _BRACED.finditer(text) for word in re.findall(r"(?<![\w.])\w+", tag[tag.lastindex or 0]))
    found = {word for word in words if word in names}
    return found - {"row"} or found  # In row["text"], it is the column that is worth naming.
