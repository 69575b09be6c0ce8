"""Tables that lose no text.

GitHub's rule, which markdown-it follows, splits a row at a pipe inside code or maths, and then drops the cells
that the header has no column for.
"""

import re

from markdown_it.rules_block import StateBlock

from mlx_notebook.notebook.views.syntax.formulas import Delimited, spans

_PIPE = re.compile(r"(?<!\\)\|")
_RULER_CELL = re.compile(r":?-+:?")
_BREAK = re.compile(r"(?<=[^\s|])<br ?/?>")
_ALIGNMENTS = {"::": "center", "-:": "right", ":-": "left", "--": ""}


def table(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """The block rule. A cell's opening token has its column's alignment, if any, as `meta["align"]`."""
    if first + 1 >= end or not (header := _row(state, first)) or not (ruler := _row(state, first + 1)):
        return False
    rules = _split(ruler, [])
    if ruler.startswith("- ") or not rules or not all(map(_RULER_CELL.fullmatch, rules)):
        return False
    alignments = [_ALIGNMENTS[rule[0] + rule[-1]] for rule in rules]
    if len(_cells(header, len(rules))) != len(rules) and not header[0] == ruler[0] == "|":
        return False
    if silent:
        return True
    opening = state.push("table_open", "table", 1)
    _push_rows(state, "thead", "th", [header], alignments)
    rows: list[str] = []
    line, interrupters = first + 2, state.md.block.ruler.getRules("blockquote")
    while line < end and (row := _row(state, line)) and not any(rule(state, line, end, True) for rule in interrupters):
        rows.append(row)
        line += 1
    if rows:
        _push_rows(state, "tbody", "td", rows, alignments)
    state.push("table_close", "table", -1)
    opening.map, state.line = [first, line], line
    return True


def _row(state: StateBlock, line: int) -> str:
    """The line's text if it could be a row, or else an empty string."""
    if state.sCount[line] < state.blkIndent or state.is_code_block(line):
        return ""
    text = state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]].strip()
    return text if "|" in text else ""


def _push_rows(state: StateBlock, section: str, tag: str, rows: list[str], alignments: list[str]) -> None:
    state.push(f"{section}_open", section, 1)
    for row in rows:
        state.push("tr_open", "tr", 1)
        for column, cell in enumerate(_cells(row, len(alignments))):
            state.push(f"{tag}_open", tag, 1).meta["align"] = alignments[column] if column < len(alignments) else ""
            inline = state.push("inline", "", 0)
            inline.content, inline.children = _unescape(cell), []
            state.push(f"{tag}_close", tag, -1)
        state.push("tr_close", "tr", -1)
    state.push(f"{section}_close", section, -1)


def _cells(row: str, columns: int) -> list[str]:
    """A pipe inside code or maths stays in its cell, unless only splitting there too fits the columns."""
    careful, at_every_pipe = _split(row, _spans(row)), _split(row, [])
    return at_every_pipe if len(at_every_pipe) == columns else careful


def _split(row: str, protected: list[Delimited]) -> list[str]:
    inside = {at for span in protected for at in range(span.start, span.end)}
    pipes = [pipe.start() for pipe in _PIPE.finditer(row) if pipe.start() not in inside]
    cells = [row[start + 1 : stop].strip() for start, stop in zip([-1, *pipes], [*pipes, len(row)], strict=True)]
    return cells[not cells[0] : len(cells) - (not cells[-1])]


def _unescape(cell: str) -> str:
    r"""Undo what had to be written to fit in a row: `\|` for a pipe, and `<br>` for a new line."""
    pieces, at = [], 0
    for span in _spans(cell):
        source = cell[span.start : span.end]
        # In maths, a pair of `\|` is a norm.
        is_norm = span.latex is not None and source.count("\\|") % 2 == 0
        pieces += [_with_breaks(cell, at, span.start), source if is_norm else source.replace("\\|", "|")]
        at = span.end
    return "".join(pieces) + _with_breaks(cell, at, len(cell))


def _with_breaks(cell: str, start: int, stop: int) -> str:
    before = cell[start - 1 : start]  # The pattern looks at the character before the tag.
    return _BREAK.sub("\n", before + cell[start:stop])[len(before) :]


def _spans(text: str) -> list[Delimited]:
    return list(spans(text, 0, len(text), len(text)))
