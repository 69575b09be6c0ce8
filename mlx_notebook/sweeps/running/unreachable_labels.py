"""Noticing that a check wants a label which none of the --among or --choice texts is."""

import re
from collections.abc import Iterable
from typing import Any

from mlx_notebook.chat.replies.reply import options_of
from mlx_notebook.formatting import clip, plural
from mlx_notebook.sweeps.rows.row import SweepRow


def unreachable_label_warnings(rows: Iterable[SweepRow], texts_in_check: set[str]) -> list[str]:
    by_flag_texts: dict[tuple[str, ...], list[tuple[SweepRow, Any]]] = {}
    for row in rows:
        texts = options_of(row.reply).among or options_of(row.reply).choice
        if texts and row.passed is not None and not row.error:
            wanted = _values_wanted(row, texts_in_check, texts)
            if wanted and not any(isinstance(value, str) and value in texts for value in wanted):
                label = min(wanted, key=lambda value: (not _likest(value, texts), len(str(value))))
                by_flag_texts.setdefault(texts, []).append((row, label))
    # If even one such row passed, the check converts one side before it compares them.
    return [_warning(texts, found) for texts, found in by_flag_texts.items() if not any(row.passed for row, _ in found)]


def _values_wanted(row: SweepRow, texts_in_check: set[str], texts: tuple[str, ...]) -> list[Any]:
    """The row's values that the check reads, and the check's own texts that look like an answer."""
    cells = [cell for column, cell in row.inputs.row.items() if column in row.checked_columns and cell is not None]
    items = [item for cell in cells for item in (cell if isinstance(cell, list | tuple | set) else [cell])]
    return items + sorted(text for text in texts_in_check - row.inputs.row.keys() if _likest(text, texts))


def _likest(value: Any, texts: tuple[str, ...]) -> str | None:
    """The text that differs from the value only in case, spacing or punctuation."""
    return next((text for text in texts if _letters(text) == _letters(value)), None)


def _letters(value: Any) -> str:
    return re.sub(r"[\W_]", "", str(value)).casefold()


def _warning(texts: tuple[str, ...], found: list[tuple[SweepRow, Any]]) -> str:
    row, label = found[0]
    flag = "--among" if options_of(row.reply).among else "--choice"
    likest = _likest(label, texts)
    contrast = f"the text is {likest!r}" if likest else f"the texts are {clip(', '.join(map(repr, texts)), 100)}"
    return (
        f"For {plural(len(found), 'row')}, no {flag} text equals what the check compares the reply with, so no answer "
        f"can pass. Row {row.index} wants {clip(repr(label), 60)}, and {contrast}. Make them the same."
    )
