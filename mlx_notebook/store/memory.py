"""The results of a cell's or a sweep's earlier runs, so that running it again computes only what is new."""

import functools
from collections.abc import Hashable

from mlx_notebook.filesystem.model_folders import signature
from mlx_notebook.protocol.key import request_key
from mlx_notebook.protocol.request import ModelSpec, Request
from mlx_notebook.protocol.result import Result
from mlx_notebook.store.store import OnStored

# Results are kept beyond those of the last run, so that trying a few rows, or taking back an edit, loses nothing.
SPARE_REPLIES = 10
SPARE_ROWS = 2_000

_Key = tuple[str, Hashable]


class Memory:
    """Belongs to one cell, or to the sweeps that Python runs on one session."""

    def __init__(self) -> None:
        self._results: dict[_Key, Result] = {}  # least recently used first
        self._last_run_size = 0

    def for_run(self, rows: int | None = None) -> "RunMemory":
        """The store for one run: of a cell's turns, or of a sweep with this many rows."""
        limit = self._last_run_size + (SPARE_REPLIES if rows is None else SPARE_ROWS)
        earlier = dict(list(self._results.copy().items())[-limit:])
        self._results, self._last_run_size = earlier.copy(), rows or 0
        return RunMemory(self, earlier)

    def add(self, key: _Key, result: Result, count_in_run: int) -> None:
        self._results.pop(key, None)
        self._results[key] = result
        self._last_run_size = max(self._last_run_size, count_in_run)


class RunMemory:
    """A `Store` that finds only earlier runs' results. Reusing this run's would make equal rows depend on timing."""

    def __init__(self, memory: Memory, earlier: dict[_Key, Result]) -> None:
        self._memory, self._earlier = memory, earlier
        self._signature = functools.cache(signature)  # A sweep looks at a model's files once for all its rows.
        self._count = 0

    def check_files_again(self) -> None:
        self._signature.cache_clear()

    def weights_of(self, model: ModelSpec) -> Hashable:
        return self._signature(model)

    def find(self, request: Request, weights: Hashable) -> Result | None:
        if not self._earlier or (result := self._earlier.get(key := (request_key(request), weights))) is None:
            return None
        self._add(key, result)
        return result.coming_from("reused")

    def keep(self, request: Request, weights: Hashable, result: Result, on_stored: OnStored) -> None:
        self._add((request_key(request), weights), result)
        on_stored(None)

    def _add(self, key: _Key, result: Result) -> None:
        self._count += 1
        self._memory.add(key, result, self._count)
