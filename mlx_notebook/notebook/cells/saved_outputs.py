"""Putting the replies that an earlier kernel left on the page into their cells."""

import itertools
import re
from collections import defaultdict

from mlx_notebook.chat.log.inputs import Input
from mlx_notebook.notebook.cells import cell_source
from mlx_notebook.notebook.cells.cell import Cell
from mlx_notebook.notebook.cells.links import BEFORE_ANY_CELL, read_link
from mlx_notebook.notebook.cells.order import CellOrder
from mlx_notebook.notebook.cells.page import Page


def take_saved_replies(order: CellOrder, page: Page) -> set[Input]:
    """Returns what they read."""
    not_run: list[Cell] = []
    left: dict[Cell, set[Input]] = defaultdict(set)
    read: set[Input] = set()
    for shown in page.cells:
        if (cell := order.get(shown.id)) is None or (cell.last_good_source and cell.calls and not cell.saved):
            continue
        links = [] if cell.magic_calls else [place for place in shown.outputs if "reads" in place]
        if links != [saved.link for saved in cell.saved]:
            cell.saved = tuple(map(read_link, links))
        for source, origin in (each for saved in cell.saved for each in saved.origins.items()):
            read.add(source)
            if origin != BEFORE_ANY_CELL and (setter := order.get(origin or "") or _likely_setter(not_run, source)):
                left[setter].add(source)
        not_run += [cell] if cell.last_good_source is None else []
    for cell in not_run:
        if cell.left_for_saved != left[cell]:
            cell.left_for_saved = frozenset(left[cell])
    return read


def _likely_setter(cells: list[Cell], source: Input) -> Cell | None:
    """The one of these cells that is likeliest to set the source. A headless run does not record which did."""
    binds_it = re.compile(rf"-o(ut)?[ =]{re.escape(source.name)}\b").search
    by_flag = (cell for cell in reversed(cells if source.kind != "default" else []) if binds_it(cell.source or ""))
    in_python = (cell for cell in reversed(cells) if not cell_source.is_chat_cell(cell.source or ""))
    return next(itertools.chain(by_flag, in_python), None)
