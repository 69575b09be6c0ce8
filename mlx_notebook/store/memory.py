"""The results of a cell's or a session's earlier runs, so that running it again computes only what is new."""

import itertools
from collections.abc import Hashable

from mlx_notebook.filesystem.model_folders import signature
from mlx_notebook.protocol.key import request_key
from mlx_notebook.protocol.request import ModelSpec, Request
from mlx_notebook.protocol.result import Result
from mlx_notebook.store.runs.own_database import OwnDatabase
from mlx_notebook.store.store import OnStored

# Results are kept beyond those of the last run, so that trying a few rows, or taking back an edit, loses nothing.
SPARE_REPLIES = 10
SPARE_ROWS, SPARE_SWEEPS = 2_000, 20

_Key = tuple[str, Hashable]


class Memory:
    """Belongs to one cell, or to the sweeps that Python runs on one session."""

    def __init__(self) -> None:
        self.sweeps: list[OwnDatabase] = []  # the latest first
        self._results: dict[_Key, Result] = {}  # of turns, least recently used first
        self._last_run_size = 0

    def for_turns(self) -> "TurnMemory":
        """The store for the turns of one run of a cell."""
        earlier = dict(list(self._results.copy().items())[-(self._last_run_size + SPARE_REPLIES) :])
        self._results, self._last_run_size = earlier.copy(), 0
        return TurnMemory(self, earlier)

    def add(self, key: _Key, result: Result, count_in_run: int) -> None:
        self._results.pop(key, None)
        self._results[key] = result
        self._last_run_size = max(self._last_run_size, count_in_run)

    def add_sweep(self, sweep: OwnDatabase, is_fresh: bool) -> None:
        """The one before it and the largest always stay, since this one may only try a few rows."""
        if is_fresh:  # If it is stopped, what it has yet to ask must not come from the runs that it replaces.
            self.sweeps = []
        largest = max(self.sweeps, key=lambda each: each.row_count, default=None)
        totals = itertools.accumulate(0 if each is largest else each.row_count for each in self.sweeps[1:])
        older = enumerate(zip(self.sweeps[1:], totals, strict=True))
        spare = [each for at, (each, total) in older if each is largest or (total <= SPARE_ROWS and at < SPARE_SWEEPS)]
        self.sweeps = [sweep, *self.sweeps[:1], *spare]


class TurnMemory:
    """A `Store` that finds only earlier runs' results."""

    def __init__(self, memory: Memory, earlier: dict[_Key, Result]) -> None:
        self._memory, self._earlier = memory, earlier
        self._count = 0

    def prepare(self, request: Request) -> Request:
        return request

    def weights_of(self, model: ModelSpec) -> Hashable:
        return signature(model)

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
