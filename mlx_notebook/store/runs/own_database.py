"""The database that a sweep has to itself, so that nothing which happens to the kept runs can cost it a row."""

import os
import sqlite3
import tempfile
from contextlib import suppress

import platformdirs

from mlx_notebook.store.runs.database import TABLES, Batch, Database, connect

IN_MEMORY_BYTES = 8_000_000


class OwnDatabase(Database):
    """It begins in memory. Once it is large it moves to a file with no name, which goes when the sweep does."""

    def __init__(self) -> None:
        super().__init__(connect(":memory:"))
        self.connection.executescript(TABLES)
        self.row_count = 0
        self._bytes = 0

    def __del__(self) -> None:
        self.connection.close()

    def add(self, batch: Batch) -> None:
        """Write, in memory if the disk fails."""
        with self.lock:
            was_small = self._bytes <= IN_MEMORY_BYTES
            self._bytes += batch.size
            self.row_count += len(batch.rows)
            if was_small and self._bytes > IN_MEMORY_BYTES:
                with suppress(OSError, sqlite3.Error):
                    self._move_to(_nameless_file())
            try:
                self.write(batch)
            except sqlite3.OperationalError:
                self._move_to(connect(":memory:"))
                self.write(batch)

    def _move_to(self, connection: sqlite3.Connection) -> None:
        self.connection.backup(connection)
        self.connection.close()
        self.connection = connection


def _nameless_file() -> sqlite3.Connection:
    # The usual temporary folder is often in memory itself.
    handle, name = tempfile.mkstemp(dir=platformdirs.user_cache_path("mlx_notebook", ensure_exists=True))
    os.close(handle)
    try:
        connection = connect(name)
        for setting in ("journal_mode = MEMORY", "synchronous = OFF", "locking_mode = EXCLUSIVE"):
            connection.execute(f"PRAGMA {setting}")
        return connection
    finally:
        os.unlink(name)
