"""The tables that hold runs. A sweep's own database and the kept one both have them."""

import json
import sqlite3
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mlx_notebook.interrupts import StateLock

TABLES = """
CREATE TABLE runs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    token TEXT NOT NULL,        -- by which a notebook's output names it
    sweep TEXT NOT NULL,        -- equal for runs of the same sweep
    origin TEXT NOT NULL,       -- the token of the first run of those that it carries on, or its own
    began TEXT NOT NULL,
    today TEXT NOT NULL,        -- the date that its chat templates saw
    ended INTEGER NOT NULL,     -- 0 while it is unfinished
    summary TEXT NOT NULL,      -- JSON, for the list of runs
    outline TEXT NOT NULL       -- JSON, as in a saved sweep
);
CREATE INDEX runs_by_sweep ON runs (sweep);
CREATE TABLE results (run INTEGER, key BLOB, result BLOB, UNIQUE (key, run));
CREATE INDEX results_by_run ON results (run);
CREATE TABLE rows (
    run INTEGER, position INTEGER,
    entry TEXT,      -- JSON: what statistics need of it
    sort_keys TEXT,  -- JSON: one for each column of its table
    record BLOB,
    UNIQUE (run, position)
);
CREATE TABLE shared (run INTEGER, digest TEXT, content BLOB, UNIQUE (run, digest));
"""
# Each step of a statement gives up the interpreter's lock and waits to get it back, so one inserts many rows.
ROWS_A_STATEMENT = 150
COMPRESSED_FROM = 2_000
_INSERTS = {"results": "INSERT OR IGNORE", "shared": "INSERT OR IGNORE", "rows": "INSERT OR REPLACE"}


@dataclass
class Batch:
    """What is waiting to be written, without the run's number."""

    results: list[tuple[bytes, bytes]] = field(default_factory=list)
    shared: list[tuple[str, bytes]] = field(default_factory=list)
    rows: list[tuple[int, str, str, bytes]] = field(default_factory=list)

    @property
    def size(self) -> int:
        items: list[tuple[Any, ...]] = [*self.results, *self.shared, *self.rows]
        return sum(len(item[-1]) for item in items)


class Database:
    """Any thread may call it. Every method may raise sqlite3.Error."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection, self.lock = connection, StateLock()

    def query(self, sql: str, *parameters: Any) -> list[Any]:
        with self.lock:
            return self.connection.execute(sql, parameters).fetchall()

    def write(self, batch: Batch, run: int = 0, summary: str | None = None) -> None:
        """Write all of it, or none."""
        with self.lock, self.connection:
            self.connection.execute("BEGIN IMMEDIATE")
            for table, insert in _INSERTS.items():
                items: Sequence[tuple[Any, ...]] = getattr(batch, table)
                for start in range(0, len(items), ROWS_A_STATEMENT):
                    some = items[start : start + ROWS_A_STATEMENT]
                    places = ",".join([f"({run}{',?' * len(some[0])})"] * len(some))
                    values = [value for item in some for value in item]
                    self.connection.execute(f"{insert} INTO {table} VALUES {places}", values)
            if summary:
                self.connection.execute("UPDATE runs SET summary = ? WHERE number = ?", (summary, run))

    def shared(self, run: int, digest: str) -> bytes:
        [(content,)] = self.query("SELECT content FROM shared WHERE run = ? AND digest = ?", run, digest)
        return unpack(content)


def connect(name: str, timeout: float = 0) -> sqlite3.Connection:
    return sqlite3.connect(name, timeout, isolation_level=None, check_same_thread=False)


def pack(content: bytes, compress: bool = True) -> bytes:
    """With a checksum, since SQLite does not notice damage within a value."""
    if compress and len(content) >= COMPRESSED_FROM:
        return b"z" + zlib.compress(content, 1)
    return b"c" + zlib.crc32(content).to_bytes(4) + content


def unpack(packed: bytes) -> bytes:
    """For a damaged value it raises an exception of any kind."""
    if packed[:1] == b"z":
        return zlib.decompress(packed[1:])
    if zlib.crc32(content := packed[5:]).to_bytes(4) != packed[1:5]:
        raise ValueError("its checksum is wrong")
    return content


dumps = json.JSONEncoder(separators=(",", ":")).encode
