"""A sweep's rows, a page at a time and in any order. js/src/sweep-table.js asks for them."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from mlx_notebook.formatting import encodable
from mlx_notebook.notebook.views.sweep_rows import RowCells
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.store.runs import kept
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.rows import kept_run
from mlx_notebook.sweeps.rows.ledger import RANK_OF_RESULT, RANKS
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows

PAGE_ROWS = 50
shown_runs: WeakValueDictionary[str, SweepRows] = WeakValueDictionary()  # by the token in their outputs


@dataclass(frozen=True)
class Query:
    sort: str = "result"  # a column's heading
    descending: bool = False
    failures: bool = False
    start: int = 0


def answer(token: str, query: Query) -> dict[str, Any]:
    """The page, with the `total` of rows that match. It is empty if this kernel has no such run, kept or not."""
    try:
        if (run := shown_runs.get(token) or _kept(token)) is None:
            return {}
        in_view, total = rows_in_view(run, query)
        return {"table": encodable(table_of(run, in_view)), "total": total}
    except ChatError as error:
        return {"problem": str(error)}


def rows_in_view(run: SweepRows, query: Query) -> tuple[list[int], int]:
    """Their indexes, and the number of rows that have ended and match."""
    last_rank = RANKS["fail" if query.failures else "stopped"]
    wanted = np.flatnonzero(last_rank >= RANK_OF_RESULT)
    results, end = run.ledger.result.copy(), query.start + PAGE_ROWS
    rows = np.flatnonzero(np.isin(results, wanted))
    if query.sort == "result":
        ranks = RANK_OF_RESULT[results[rows]]
        first = rows[np.argsort(~ranks if query.descending else ranks, kind="stable")[:end]]
    elif (key := _cells(run).sort_keys.get(query.sort)) is None:
        first = (rows[::-1] if query.descending else rows)[:end]
    else:
        first = np.array(run.stored.sorted_by(key, query.descending, wanted.tolist(), end), int)
        if len(first) < end:  # Rows that were stopped before they were made are in no store, and come last.
            first = np.concatenate([first, rows[~np.isin(rows, first)][:end]])
    return first[query.start : end].tolist(), len(rows)


def table_of(run: SweepRows, indexes: list[int]) -> str:
    return _cells(run).table(list(map(run.row, indexes))).as_html()


def _cells(run: SweepRows) -> RowCells:
    return RowCells(run, Variants(run.outline.variants))


def _kept(token: str) -> SweepRows | None:
    """Opening a large run is slow, so it is opened again only if it has changed."""
    folder = kept.folder_here()
    listed = next((run for run in kept.list_runs(folder) if run["token"] == token), None)
    return _opened(folder, token, listed["ran"]) if listed else None


@functools.lru_cache(maxsize=2)
def _opened(folder: Path, token: str, rows_that_ran: int) -> SweepRows | None:
    return kept_run.load(folder, token)
