"""The store of one sweep: it writes results and rows as they come, and finds the results of earlier runs."""

import functools
import json
import os
import secrets
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary

from mlx_notebook.filesystem.model_folders import signature
from mlx_notebook.interrupts import StateLock
from mlx_notebook.protocol.backend import ModelIdentity
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Finished
from mlx_notebook.protocol.key import stored_key
from mlx_notebook.protocol.request import ModelSpec, Request
from mlx_notebook.protocol.result import Result
from mlx_notebook.store.runs import kept
from mlx_notebook.store.runs.database import Batch, Database, dumps, pack, unpack
from mlx_notebook.store.runs.own_database import OwnDatabase
from mlx_notebook.store.runs.sharing import Sharer, Unsharer
from mlx_notebook.store.store import OnStored
from mlx_notebook.worker import Worker

WRITE_AFTER_SECONDS = 0.05
ROWS_BETWEEN_EVICTIONS = 20_000
_OF_A_SERVER = ModelIdentity("", prints_date=False)  # A request's key names its server and its model.
_begun: WeakValueDictionary[str, "RunStore"] = WeakValueDictionary()  # this process's runs, by token
os.register_at_fork(after_in_child=_begun.clear)


class Keeping(NamedTuple):
    folder: Path
    limit: int  # in bytes


class RunStore:
    """A `Store` that finds only earlier runs' results. Reusing this run's would make equal rows depend on timing.

    If the kept runs cannot be used, it goes on without them, and `problem` says why.
    """

    def __init__(
        self,
        earlier: Sequence[OwnDatabase],
        identify: Callable[[ModelSpec], ModelIdentity | None],
        keeping: Keeping | None,
        is_fresh: bool,
    ) -> None:
        """`earlier` are the last runs of the same cell or session."""
        self.own = OwnDatabase()
        self.problem = ""
        self.number: int | None = None  # of the kept run; None if it is not being kept
        self.token = secrets.token_hex(8)  # by which a notebook's output names it
        self.summary: Callable[[], dict[str, Any]] = dict
        self._earlier = () if is_fresh else earlier
        self._identify, self._keeping, self._is_fresh = identify, keeping, is_fresh
        self._kept: kept.KeptRun | None = None
        self._today: date | None = None
        self._began_at = time.monotonic()
        self._waiting: deque[tuple[str, tuple[Any, ...]]] = deque()  # each with its table
        self._lock = StateLock()  # It keeps batches in order.
        self._writer = Worker("runs", idle_seconds=1)
        self._is_write_due = False
        self._evicted_at = 0
        self.sharer = Sharer(lambda *item: self._add("shared", item))

    def begin(self, sweep: str, today: date, outline: dict[str, Any]) -> None:
        # A reply can be read before its result is written, and this run must find it all the same.
        for other in _begun.copy().values():
            other.flush()
        _begun[self.token] = self
        if self._keeping:
            with self._keeping_if_possible():
                self._kept = run = kept.KeptRun(*self._keeping, sweep, self.token, today, self._is_fresh)
                self.number, self._today = run.number, run.today
                run.describe(outline)
                run.write(Batch(), self.summary())

    def end(self, outline: dict[str, Any], is_whole: bool) -> None:
        with self._lock:
            self.flush()
            with self._keeping_if_possible():
                if run := self._kept:
                    run.describe(outline, is_whole)
                    run.drop_superseded()
                    run.make_room()
            self._stop_keeping()
            self._earlier, self.summary = (), dict

    def prepare(self, request: Request) -> Request:
        """A row is made late, but belongs to the day and the moment at which its run began."""
        return replace(request, today=self._today or request.today, planned_at=self._began_at)

    def weights_of(self, model: ModelSpec) -> ModelIdentity:
        if model.base_url:
            return _OF_A_SERVER
        return self._identify(model) or ModelIdentity(repr(signature(model)), prints_date=True, lasts=False)

    def find(self, request: Request, weights: Hashable) -> Result | None:
        identity = cast(ModelIdentity, weights)
        run, is_remote = self._kept, bool(request.model.base_url)
        # A server may have changed since, so its kept results serve only to finish their own sweep.
        if self._is_fresh or not identity.lasts or (is_remote and run and not run.carried_on):
            run = None
        if not (self._earlier or run):
            return None
        key = stored_key(request, identity)
        result = next(filter(None, (_found(each, key) for each in self._earlier)), None)
        if run and not result:
            among = f"run IN ({','.join(map(str, run.carried_on))})" if is_remote else f"run != {run.number}"
            with suppress(Exception):  # A result that is damaged is simply computed again.
                result = _found(run.database, key, among)
        if result:
            self._add_result(key, result)
        return result and result.coming_from("reused")

    def keep(self, request: Request, weights: Hashable, result: Result, on_stored: OnStored) -> None:
        identity = cast(ModelIdentity, weights)
        identity = identity if identity.lasts else self.weights_of(request.model)  # It may have been downloaded since.
        # The engine may still have had an earlier commit loaded.
        if identity.revision in (None, cast(Finished, result.ending).revision):
            self._add_result(stored_key(request, identity), result)
        on_stored(None)

    def add_row(self, position: int, entry: Any, sort_keys: Any, record: Any) -> None:
        self._add("rows", (position, dumps(entry), dumps(sort_keys), pack(dumps(record).encode())))

    def flush(self) -> None:
        """Write what is waiting. Once this returns, it survives the kernel's death."""
        with self._lock:
            if not self._waiting:
                return
            batch = Batch()
            for _ in range(len(self._waiting)):
                table, item = self._waiting.popleft()
                getattr(batch, table).append(item)
            self.own.add(batch)
            with self._keeping_if_possible():
                if run := self._kept:
                    run.write(batch, self.summary())
                    if self.own.row_count >= self._evicted_at + ROWS_BETWEEN_EVICTIONS:
                        self._evicted_at = self.own.row_count
                        run.make_room()

    def _add_result(self, key: bytes, result: Result) -> None:
        stored = result.to_json(self.sharer.ids)
        self._add("results", (key, pack(dumps(stored).encode())))

    def _add(self, table: str, item: tuple[Any, ...]) -> None:
        self._waiting.append((table, item))
        if not self._is_write_due:
            self._is_write_due = True
            self._writer.post(self._flush_soon)

    def _flush_soon(self) -> None:
        time.sleep(WRITE_AFTER_SECONDS)
        self._is_write_due = False
        self.flush()

    @contextmanager
    def _keeping_if_possible(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, ValueError, ChatError) as error:
            self.problem = f"This run is not being kept, so a restart would lose it. {kept.describe_failure(error)}"
            self.number = None
            self._stop_keeping()

    def _stop_keeping(self) -> None:
        if run := self._kept:
            self._kept = None
            run.close()


def _found(database: Database, key: bytes, condition: str = "1") -> Result | None:
    select = f"SELECT run, result FROM results WHERE key = ? AND {condition} ORDER BY run DESC LIMIT 1"
    for run, packed in database.query(select, key):
        stored = json.loads(unpack(packed))
        ids = Unsharer(functools.partial(database.shared, run)).ids(stored["prompt_ids"])
        return Result.from_json(stored | {"prompt_ids": ids})
    return None
