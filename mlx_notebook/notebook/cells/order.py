"""The order of a notebook's cells: as the page reports it, or else as their runs suggest."""

import itertools
import time
from collections.abc import Iterator
from operator import attrgetter

from mlx_notebook.chat.log.operations import Call, Read, Removed
from mlx_notebook.notebook.cells.cell import Cell
from mlx_notebook.notebook.cells.page import Page

# A person takes longer than this to pick another cell, and Run All does not.
RUN_ALL_GAP_SECONDS = 1.0
_shown_as = attrgetter("id", "number", "source", "document", "deleted", "skipped")


class CellOrder:
    def __init__(self) -> None:
        self.top = Cell("")  # stands above every cell, for what was done before any of them ran
        self._cells: dict[str, Cell] = {}
        self._run_all: list[Cell] = []  # the cells so far of what looks like a Run All
        self._last_ended = 0.0

    def __iter__(self) -> Iterator[Cell]:
        return iter([self.top, *self._cells.values()])

    @property
    def in_run_all(self) -> bool:
        return bool(self._run_all)

    def get(self, cell_id: str) -> Cell | None:
        return self._cells.get(cell_id)

    def follow(self, page: Page) -> None:
        """Take the page's order. A cell that the page lacks stays behind the cell that it followed."""
        self._run_all = []
        if self._is_as_shown(page):
            return
        shown = {each.id: self._cells.get(each.id) or Cell(each.id) for each in page.cells}
        # A notebook that has been renamed is recognised by its cells.
        names = {page.document, *(cell.document for cell in shown.values() if cell.document)}
        for each in page.cells:
            cell = shown[each.id]
            if _shown_as(cell) != (each.id, each.number, each.source, page.document, False, ()):
                cell.source, cell.number, cell.document = each.source, each.number, page.document
                cell.deleted, cell.skipped = False, ()
        behind: dict[str | None, list[Cell]] = {}
        previous = None
        for cell in self._cells.values():
            if cell.id in shown:
                previous = cell.id
                continue
            # A cell of a console, or of another notebook on this kernel, has not been deleted.
            cell.deleted = cell.deleted or cell.document in names
            if not cell.deleted or cell.all_calls or cell.left:
                behind.setdefault(previous, []).append(cell)
        groups = [behind.get(None, []), *([cell, *behind.get(cell.id, [])] for cell in shown.values())]
        self._cells = {cell.id: cell for group in groups for cell in group}

    def infer(self, cell_id: str) -> Cell:
        """Place a cell that is about to run, with no page to say where it is.

        Cells that run back to back from the first cell are a Run All, and take the order in which they run.
        Otherwise a cell keeps its place if it has turns or sets what a reply reads, and else goes to the end.
        """
        cell = self._cells.setdefault(cell_id, Cell(cell_id))
        cell.deleted = False
        is_next = time.monotonic() - self._last_ended < RUN_ALL_GAP_SECONDS and cell not in self._run_all
        if self._run_all and is_next:
            cells = list(self._cells.values())
            jumped = cells[cells.index(self._run_all[-1]) + 1 : cells.index(cell)]
            cell.skipped += tuple(
                each for each in jumped if not each.deleted and any(call.entry_even_if_cut for call in each)
            )
            self._move(cell, after=self._run_all[-1])
            self._run_all.append(cell)
        elif cell is next(each for each in self._cells.values() if not each.deleted):
            self._run_all = [cell]
        else:
            self._run_all = []
            self._undo_jump_over(cell)
            if cell.document is None:
                self._guess_place(cell)
        for each in self._cells.values():
            if cell in each.skipped:
                each.skipped = tuple(other for other in each.skipped if other is not cell)
        return cell

    def put_above(self, cell: Cell, reader: Cell) -> None:
        """Correct a guess: a reply has read what only this cell sets, so the cell must stand above it."""
        cells = list(self._cells.values())
        if cell in cells and cells.index(cell) > cells.index(reader):
            self._move(cell, after=reader)
            self._move(reader, after=cell)

    def append(self, cell_id: str) -> Cell:
        """A new cell below all the others."""
        return self._cells.setdefault(cell_id, Cell(cell_id))

    def ended(self) -> None:
        """Note that the running cell has ended."""
        self._last_ended = time.monotonic()

    def forget(self, cell: Cell) -> None:
        self._cells.pop(cell.id, None)

    def _is_as_shown(self, page: Page) -> bool:
        reported = [(each.id, each.number, each.source, page.document, False, ()) for each in page.cells]
        return reported == list(map(_shown_as, self._cells.values()))

    def _undo_jump_over(self, cell: Cell) -> None:
        """A Run All would have reached this cell by now, so whichever cell jumped over it was only run early."""
        for jumper in [each for each in reversed(self._cells.values()) if cell in each.skipped]:
            self._move(jumper, after=jumper.skipped[-1])
            jumper.skipped = ()

    def _guess_place(self, cell: Cell) -> None:
        cells = list(self._cells.values())
        below = cells[cells.index(cell) + 1 :]
        if cell.left_and_read and not cell.all_calls:
            return
        if all(isinstance(call.operation, Removed) or _has_lost_its_parent(call) for call in cell):
            # A fork takes the later cells of its session along, since they must stay below it.
            forks = {call.session for call in cell if call.fork}
            for each in [cell, *(later for later in below if any(call.session in forks for call in later))]:
                self._cells[each.id] = self._cells.pop(each.id)
        elif all(map(_reads_nothing, cell)):
            # It asked about an empty session, so it ran too early. The messages written since were meant for it.
            written = list(
                itertools.takewhile(lambda later: not any(call.entry and call.turn for call in later), below)
            )
            self._move(cell, after=written[-1] if written else cell)

    def _move(self, cell: Cell, after: Cell) -> None:
        if cell is not after:
            cells = [each for each in self._cells.values() if each is not cell]
            cells.insert(cells.index(after) + 1, cell)
            self._cells = {each.id: each for each in cells}


def _reads_nothing(call: Call) -> bool:
    return isinstance(call.operation, Read) and not any(branch.conversation.last for branch in call.branches)


def _has_lost_its_parent(call: Call) -> bool:
    """Whether it branched from turns that have since been undone or reset."""
    return bool(call.work or call.entry) and bool(call.branches) and not any(each.follows for each in call.branches)
