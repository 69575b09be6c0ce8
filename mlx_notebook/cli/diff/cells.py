"""Finding, for each code cell of a notebook, the one that it was."""

import re
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

from mlx_notebook.formatting import COMPARED_WORDS
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows

LEAST_LIKENESS = 0.5  # Below this share of words in common, a cell is a new one, and not an edit.


@dataclass(eq=False)
class Cell:
    number: int  # among the code cells, from 1
    id: str | None
    source: str
    sweeps: list[SweepRows] = field(default_factory=list)
    replies: list[dict[str, Any]] = field(default_factory=list)


def match_cells(old: list[Cell], new: list[Cell]) -> dict[Cell, Cell]:
    """Cells are matched by their ids, then by their text, then by likeness, since some tools rewrite the ids."""
    candidates = sorted((-_likeness(a, b), abs(a.number - b.number), a.number, b.number) for a in old for b in new)
    matched: dict[Cell, Cell] = {}
    taken = set()
    for unlikeness, _, was, now in candidates:
        if -unlikeness >= LEAST_LIKENESS and was not in taken and new[now - 1] not in matched:
            matched[new[now - 1]] = old[was - 1]
            taken.add(was)
    return {cell: matched[cell] for cell in new if cell in matched}


def moved(matched: dict[Cell, Cell]) -> set[Cell]:
    """Those that are out of their old order. One that only has a new number has not moved."""
    order = [was.number for was in matched.values()]
    blocks = SequenceMatcher(None, sorted(order), order, autojunk=False).get_matching_blocks()
    stayed = {number for _, start, size in blocks for number in order[start : start + size]}
    return {cell for cell, was in matched.items() if was.number not in stayed}


def _likeness(old: Cell, new: Cell) -> float:
    # nbstripout numbers the ids from 0, so such an id says only where a cell stands.
    if old.id and old.id == new.id and not (old.id.isdigit() and len(old.id) < 5):
        return 2
    a, b = (re.findall(r"\w+|\S", cell.source)[:COMPARED_WORDS] for cell in (old, new))
    return SequenceMatcher(None, a, b, autojunk=False).quick_ratio()
