"""Which cell is running, and whether anyone is watching it."""

from dataclasses import dataclass
from typing import Any, Literal

from mlx_notebook.notebook.cells.cell import Cell

Audience = Literal["live", "headless", "terminal"]

# Cell ids exist only in live front ends. They drive re-runs, and never seeds or keys.
# At module level, as the sessions are: both outlast %reload_ext.
_cells: dict[str, Cell] = {}


@dataclass(frozen=True)
class Execution:
    shell: Any
    cell: Cell
    audience: Audience


class Executions:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._running: list[tuple[Any, str | None]] = []  # cells can run cells

    def before_cell(self, info: Any) -> None:
        cell_id = None
        if not self._running:
            metadata = self._request().get("metadata", {})
            cell_id = info.cell_id or metadata.get("colab", {}).get("cell_id")
            for deleted in metadata.get("deletedCells") or ():
                if cell := _cells.pop(deleted, None):
                    cell.delete()
            if cell_id in _cells:
                _cells[cell_id].begin()
        self._running.append((info, cell_id))

    def after_cell(self, result: Any) -> None:
        # IPython also reports the end of blank cells, whose start it does not report.
        if self._running and (result is None or result.info is self._running[-1][0]):
            _, cell_id = self._running.pop()
            if cell_id in _cells:
                _cells[cell_id].end(succeeded=result is not None and result.success)

    def current(self, live: bool | None) -> Execution:
        """`live` overrides what the front end seems to be."""
        cell_id = self._running[0][1] if self._running else None
        cell = _cells.setdefault(cell_id, Cell()) if cell_id else Cell()
        if live is None:
            # nbval, nbclient and papermill send neither of these.
            live = bool(cell_id and self._request().get("content", {}).get("allow_stdin"))
        is_terminal = any(kind.__name__ == "TerminalInteractiveShell" for kind in type(self._shell).__mro__)
        return Execution(self._shell, cell, "terminal" if is_terminal else "live" if live else "headless")

    def _request(self) -> dict[str, Any]:
        kernel = getattr(self._shell, "kernel", None)
        return kernel.get_parent() if kernel else {}
