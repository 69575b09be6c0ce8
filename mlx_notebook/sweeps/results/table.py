"""A table of texts, as HTML in which a long cell opens and as plain text that holds the same.

The HTML needs no script and no style sheet, because an untrusted notebook loses both.
"""

import bisect
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from html import escape

from mlx_notebook.formatting import clip, plural

PREVIEW_CHARACTERS = 100
PREVIEW_LINES = 3
SAVED_CHARACTERS = 500_000
LONGEST_REPEATED_TEXT = 1000
_LONG_WORD = re.compile(r"\S{25}")
# An untrusted notebook drops the second value, and the first then applies, which breaks short words too.
_BREAK_WITHIN_WORDS = ";word-break:break-all;word-break:break-word"


@dataclass(frozen=True)
class TableCell:
    preview: str
    whole: str = ""  # empty if the preview is all of it
    colour: str = ""
    thumbnails: tuple[str, ...] = ()  # data URLs, which take the preview's place in HTML

    @property
    def style(self) -> str:
        """Only a cell with a very long word, such as a URL, may break within words, or narrow columns would too."""
        breaks = _LONG_WORD.search(self.preview) or _LONG_WORD.search(self.whole)
        return (
            "text-align:left;vertical-align:top;white-space:pre-wrap"
            + (_BREAK_WITHIN_WORDS if breaks else "")
            + (";min-width:8em" if breaks or self.whole or len(self.preview) > 40 else "")
            + (f";font-weight:600;color:{self.colour}" if self.colour else "")
        )


def cell(text: str) -> TableCell:
    """A cell that shows a short text as it is, and opens to show a long one."""
    if len(text) <= PREVIEW_CHARACTERS and text.count("\n") < PREVIEW_LINES:
        return TableCell(text)
    words = text.split(maxsplit=PREVIEW_CHARACTERS)  # More words cannot fit, and the text may be a whole document.
    return TableCell(clip(" ".join(words), PREVIEW_CHARACTERS) or "(white space)", text)


def saved_length(texts: Iterable[str]) -> int:
    """The greatest length to which the texts can be cut so that together they fit in one saved output."""
    lengths = [len(text) for text in texts]
    limits = range(SAVED_CHARACTERS + 1)
    return bisect.bisect(limits, SAVED_CHARACTERS, key=lambda limit: sum(min(n, limit) for n in lengths)) - 1


def cut(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return f"{text[:length]}\n\n[Not saved here: {plural(len(text) - length, 'more character')}. See to_pandas().]"


def cell_html(shown: TableCell) -> str:
    if shown.thumbnails:
        words = escape(shown.preview)
        return "".join(f'<img src="{url}" alt="{words}" title="{words}">' for url in shown.thumbnails)
    if not shown.whole:
        return escape(shown.preview)
    box = "max-height:20em;overflow:auto;margin-top:4px;padding-left:8px;border-left:2px solid gray"
    return (
        f'<details class="mlxn-cell"><summary style="cursor:pointer">{escape(shown.preview)}</summary>'
        f'<div style="white-space:pre-wrap;font-weight:normal;{box}">{escape(shown.whole)}</div></details>'
    )


class CellTable:
    """A table of bounded size. The first cell of each row names it.

    A very long text is held once, and the cells that repeat it say where. If the texts still exceed
    SAVED_CHARACTERS, the longest are cut to one length and say so.
    """

    def __init__(self, columns: Sequence[str], rows: Iterable[Sequence[TableCell]]) -> None:
        self._columns = columns
        self._first_places: dict[str, str] = {}
        once = [[self._once(each, row, at) for at, each in enumerate(row)] for row in rows]
        length = saved_length(each.whole for row in once for each in row)
        self._rows = [[replace(each, whole=cut(each.whole, length)) for each in row] for row in once]

    def as_html(self) -> str:
        return table_html(self._columns, "".join(map(row_html, self._rows)))

    def as_text(self) -> list[str]:
        """A line for each row, then each text that its line cuts or whose white space it loses."""
        lines, texts = [" | ".join(self._columns)], []
        for row in self._rows:
            squeezed = [" ".join(each.preview.split()) for each in row]
            lines.append(" | ".join(squeezed))
            for at, each in enumerate(row):
                if (text := each.whole or each.preview) != squeezed[at]:
                    texts.append(f"[{self._place(row, at)}]\n{text}")
        return [*lines, *texts]

    def _place(self, row: Sequence[TableCell], at: int) -> str:
        return f"{self._columns[0]} {row[0].preview}, {self._columns[at]}"

    def _once(self, shown: TableCell, row: Sequence[TableCell], at: int) -> TableCell:
        if len(shown.whole) <= LONGEST_REPEATED_TEXT:
            return shown
        if shown.whole in self._first_places:
            return replace(shown, whole=f"[The same as {self._first_places[shown.whole]}.]")
        self._first_places[shown.whole] = self._place(row, at)
        return shown


def table_html(columns: Sequence[str], rows: str) -> str:
    """The markup of every table, saved or live. js/src/sweep-table.js adds sorting, a filter and pages to it."""
    return (
        '<div style="max-height:420px;overflow:auto;overflow-wrap:normal" tabindex="0" role="region" aria-label="Rows">'
        f'<table style="margin:0;table-layout:auto">\n<thead>{row_html(map(cell, columns), "th")}</thead>'
        f"<tbody>\n{rows}</tbody></table></div>\n"
    )


def row_html(cells: Iterable[TableCell], tag: str = "td") -> str:
    elements = (f'<{tag} style="{each.style}">{cell_html(each)}</{tag}>' for each in cells)
    return f"<tr>{''.join(elements)}</tr>\n"
