"""Noticing that a check wants a label which none of the --among or --choice texts is."""

import re
from collections import defaultdict
from typing import Any

from mlx_notebook.chat.replies.reply import options_of
from mlx_notebook.formatting import clip, plural
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.running.findings import Tally

Texts = tuple[str, ...]
MOST_LISTS = 100  # Each row may have texts of its own.


class UnreachableLabels:
    def __init__(self, texts_in_check: set[str]) -> None:
        self._texts_in_check = texts_in_check
        self._found: dict[Texts, Tally[tuple[str, Any]]] = defaultdict(Tally)  # the flag and the label
        self._converted: set[Texts] = set()

    def add(self, row: SweepRow) -> None:
        """Note a row that its check has graded."""
        options = options_of(row.reply)
        texts = options.among or options.choice
        wanted = _values_wanted(row, self._texts_in_check, texts) if texts else []
        if not wanted or any(isinstance(value, str) and value in texts for value in wanted):
            return
        if texts in self._found or len(self._found) < MOST_LISTS:
            label = min(wanted, key=lambda value: (not _likest(value, texts), len(str(value))))
            self._found[texts].add(row.index, ("--among" if options.among else "--choice", label))
            # If even one such row passed, the check converts one side before it compares them.
            self._converted |= {texts} if row.passed else set()

    def warnings(self) -> list[str]:
        found = sorted(self._found.copy().items(), key=lambda item: item[1].index)
        return [_warning(texts, tally) for texts, tally in found if texts not in self._converted]


def _values_wanted(row: SweepRow, texts_in_check: set[str], texts: Texts) -> list[Any]:
    """The row's values that the check reads, and the check's own texts that look like an answer."""
    cells = [cell for column, cell in row.inputs.row.items() if column in row.checked_columns and cell is not None]
    items = [item for cell in cells for item in (cell if isinstance(cell, list | tuple | set) else [cell])]
    return items + sorted(text for text in texts_in_check - row.inputs.row.keys() if _likest(text, texts))


def _likest(value: Any, texts: Texts) -> str | None:
    """The text that differs from the value only in case, spacing or punctuation."""
    return next((text for text in texts if _letters(text) == _letters(value)), None)


def _letters(value: Any) -> str:
    return re.sub(r"[\W_]", "", str(value)).casefold()


def _warning(texts: Texts, rows: Tally[tuple[str, Any]]) -> str:
    flag, label = rows.first or ("", None)
    likest = _likest(label, texts)
    contrast = f"the text is {likest!r}" if likest else f"the texts are {clip(', '.join(map(repr, texts)), 100)}"
    return (
        f"For {plural(rows.count, 'row')}, no {flag} text equals what the check compares the reply with, so no answer "
        f"can pass. Row {rows.index} wants {clip(repr(label), 60)}, and {contrast}. Make them the same."
    )
